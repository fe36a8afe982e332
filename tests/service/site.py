"""A private site of real parts: Ray on three hosts, MLflow on PostgreSQL, and S3-compatible storage."""

import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests.programs import program
from tests.service.hosts import HOME, LAPTOP, Hosts
from tests.support import wait_until

HEAD, NODES, RECORDS, STORAGE = "head", ("node1", "node2"), "records", "storage"
BUCKET = "fairray"
NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray posts one report even so; this address is no URL, so it goes nowhere.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Six hosts share this machine's cores: Ray gets longer to start, and measures itself less often.
SHARED_CORES = {
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "300",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "METRICS_RECORD_INTERVAL_S": "600",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "5",
    "RAY_enable_metrics_collection": "0",
}
COPY = "import sys, pyarrow.fs; pyarrow.fs.copy_files(*sys.argv[1:])"
# Arrow would upload even a small file in parts, with three requests.
IN_ONE_REQUEST = "?allow_delayed_open=true"
WRITE_AND_READ = f"""
import pyarrow.fs
storage, bucket = pyarrow.fs.FileSystem.from_uri("s3://{BUCKET}?allow_bucket_creation=true")
storage.create_dir(bucket)
with storage.open_output_stream(bucket + "/ready") as file:
    file.write(b"yes")
assert storage.open_input_stream(bucket + "/ready").read() == b"yes"
"""


class Site(Hosts):
    """`with Site(folder) as site: site.run("laptop", [...])`. The servers' logs are `folder/HOST.log`.

    The head has no CPU of Ray's, and each node has one. MLflow and the storage have hosts of their own.
    """

    bucket = BUCKET
    runs = f"s3://{BUCKET}/runs"

    def __init__(self, folder):
        super().__init__(folder, [HEAD, *NODES, RECORDS, STORAGE])
        self.jobs_address = f"http://{self.addresses[HEAD]}:8265"
        self.tracking_uri = f"http://{self.addresses[RECORDS]}:5000"
        self.token = secrets.token_hex(32)
        self.storage_key, self.storage_secret = secrets.token_hex(10), secrets.token_hex(20)

    def start(self):
        super().start()
        with ThreadPoolExecutor() as pool:
            starts = (self._start_ray, self._start_records, self.start_storage)
            for started in [pool.submit(start) for start in starts]:
                started.result()

    def environment(self, host):
        everywhere = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "MLFLOW_TRACKING_URI": self.tracking_uri,
            "AWS_ENDPOINT_URL": f"http://{self.addresses[STORAGE]}:8333",
            "AWS_ACCESS_KEY_ID": self.storage_key,
            "AWS_SECRET_ACCESS_KEY": self.storage_secret,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        if host == LAPTOP:
            own = {"RAY_ADDRESS": self.jobs_address}
        else:
            own = SHARED_CORES | {"FAIRRAY_RUNS": self.runs, "RAY_TMPDIR": str(HOME)}
        return super().environment(host) | NO_REPORTS | everywhere | own

    def upload(self, local_path, key):
        """Copies a file or a folder into the bucket, and returns its URI."""
        uri = f"s3://{BUCKET}/{key}"
        self.check(LAPTOP, [sys.executable, "-c", COPY, Path(local_path).resolve(), uri + IN_ONE_REQUEST])
        return uri

    def download(self, uri, local_path):
        """Copies one object out of the bucket."""
        self.check(LAPTOP, [sys.executable, "-c", COPY, uri, Path(local_path).resolve()])
        return Path(local_path)

    def start_node(self, host):
        """Returns once the node has joined. A new head is a new cluster: start the nodes again too."""
        # Without this file in its home, Ray's head asks cloud-metadata addresses where it runs.
        (self.storage(host) / "ray_bootstrap_config.yaml").write_text("{}\n")
        if host == HEAD:
            role = ["--head", "--port=6379", "--num-cpus=0", f"--dashboard-host={self.addresses[HEAD]}"]
        else:
            role = [f"--address={self.addresses[HEAD]}:6379", "--num-cpus=1"]
        size = ["--num-gpus=0", f"--object-store-memory={200 * 2**20}"]
        start = ["ray", "start", *role, *size, f"--node-ip-address={self.addresses[host]}"]
        # A node dies unless its agents are up in 15 s. No setting extends that, and a busy machine misses it.
        for _ in range(4):
            with suppress(subprocess.TimeoutExpired):
                if self._serve(host, start).wait(180) == 0:
                    return self._wait_for(host, 8265 if host == HEAD else 52365)
            self.kill(host)
        raise AssertionError(f"Ray did not start on {host}:\n{self._log(host).read_text()[-4000:]}")

    def kill_node(self, host):
        self.kill(host)

    def start_storage(self):
        """Returns once it takes writes. The gateway reads its one key from the AWS variables."""
        server = self._serve(
            STORAGE,
            [
                *(program("weed"), "server", f"-dir={HOME}", "-ip=127.0.0.1", "-master.peers=none"),
                *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=64"),
                *("-s3", f"-s3.ip.bind={self.addresses[STORAGE]}", "-s3.port.iceberg=0"),
            ],
        )
        self._wait_for(STORAGE, 8333, server)
        self.check(LAPTOP, [sys.executable, "-c", WRITE_AND_READ])

    def stop_storage(self):
        """An outage: connections are refused, and what was stored is kept."""
        self.kill(STORAGE)

    def _start_ray(self):
        self.start_node(HEAD)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.start_node, NODES))

    def _start_records(self):
        # PostgreSQL refuses to run as root.
        as_nobody = [program("unshare"), "--user", "--map-user=65534", "--map-group=65534"]
        database = ["-D", HOME / "database"]
        self.check(RECORDS, [*as_nobody, program("initdb"), *database, "--no-sync", "-U", "mlflow"])
        server = self._serve(RECORDS, [*as_nobody, program("postgres"), *database, "-F", "-k", HOME])
        ready = [program("pg_isready"), "--host=127.0.0.1", "--username=mlflow", "--dbname=postgres"]
        self._until(RECORDS, ready, server)
        server = self._serve(
            RECORDS,
            [
                *("mlflow", "server", "--host", self.addresses[RECORDS], "--workers", "1"),
                *("--backend-store-uri", "postgresql+psycopg2://mlflow@127.0.0.1/postgres"),
                *("--artifacts-destination", f"s3://{BUCKET}/mlflow"),
            ],
            env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        )
        self._wait_for(RECORDS, 5000, server)

    def _log(self, host):
        return self.folder / f"{host}.log"

    def _serve(self, host, command, env=None):
        with self._log(host).open("a") as log:
            return self.popen(host, command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _wait_for(self, host, port, server=None):
        self._until(host, ["bash", "-c", f": </dev/tcp/{self.addresses[host]}/{port}"], server)

    def _until(self, host, probe, server):
        patient = ["bash", "-c", '"$@" || { sleep 0.5; false; }', "probe", *probe]
        try:
            wait_until(lambda: self.run(host, patient).returncode == 0, server)
        except AssertionError as error:
            raise AssertionError(f"{host}: {error}\n{self._log(host).read_text()[-4000:]}") from None
