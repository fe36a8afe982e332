"""The compose stack's own commands, environments and health checks, on hosts in the place of containers."""

import json
import re
import subprocess
import time
from graphlib import TopologicalSorter

import pytest

from tests.deploy.files import compose_stack, docker_folder, image_environment, image_home_commands
from tests.programs import program
from tests.service.hosts import HOME, LAPTOP, Hosts
from tests.service.site import COPY, SHARED_CORES
from tests.support import FROZEN, sets, wait_until

pytestmark = pytest.mark.slow

# Ray learns its own address by pointing a UDP socket at one of these. It sends nothing.
ROUTE_PROBES = {"8.8.8.8", "2001:4860:4860::8888"}
# PostgreSQL's image does this much with its variables.
POSTGRES = """
echo "$POSTGRES_PASSWORD" >password
"$1" -D data --no-sync --username="$POSTGRES_USER" --pwfile=password
echo 'host all all all scram-sha-256' >>data/pg_hba.conf
echo "CREATE DATABASE $POSTGRES_DB" | "$2" --single -D data postgres
exec "$2" -D data -F -h '*' -k "$PWD"
"""
# Writes down each name that is not in /etc/hosts, and answers that there is no such name.
NAME_SERVER = """
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 53))
while True:
    query, client = server.recvfrom(512)
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode())
        at += 1 + length
    print(".".join(labels), flush=True)
    server.sendto(query[:2] + bytes.fromhex("81830001000000000000") + query[12 : at + 5], client)
"""
STATUS = """
import sys, requests
print(requests.get(sys.argv[1]).status_code)
"""
LISTING = """
import pyarrow.fs
storage, bucket = pyarrow.fs.FileSystem.from_uri("s3://fairray")
print(*(file.path for file in storage.get_file_info(pyarrow.fs.FileSelector(bucket, recursive=True))))
"""


class Stack(Hosts):
    def __init__(self, folder):
        self.docker = docker_folder(folder)
        with (self.docker / ".env").open("a") as settings:
            print("STACK_WORKERS=1", file=settings)
        self.config = compose_stack(self.docker)
        self.services = self.config["services"]
        super().__init__(folder / "hosts", [host for name in self.services for host in self._replicas(name)])

    def start(self):
        super().start()
        with (self.folder / "names").open("w") as names:
            self.popen(LAPTOP, ["python", "-c", NAME_SERVER], stdout=names)
        for host in self.addresses:
            (self.storage(host) / "resolv.conf").write_text(f"nameserver {self.addresses[LAPTOP]}\n")
            self.check(host, ["mount", "--bind", "resolv.conf", "/etc/resolv.conf"])
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        for name in TopologicalSorter(needs).static_order():
            for host in self._replicas(name):
                self._up(host, self.services[name])

    def client(self, *command):
        """Runs in a shell that has read docker/.env, with each published port at its service."""
        settings = (self.docker / ".env").read_text()
        for name, service in self.services.items():
            for port in service.get("ports", []):
                settings = settings.replace(f"127.0.0.1:{port['published']}", f"{name}:{port['target']}")
        (self.storage(LAPTOP) / ".env").write_text(settings)
        quiet = {name: value for name, value in image_environment().items() if name != "HOME"}
        return self.check(LAPTOP, ["bash", "-c", '. ./.env && exec "$@"', "client", *command], env=quiet)

    def _replicas(self, name):
        count = self.services[name].get("deploy", {}).get("replicas")
        return [f"{name}{number}" for number in range(count)] if count else [name]

    def _command(self, host, service):
        if service["image"].startswith("postgres"):
            as_nobody = [program("unshare"), "--user", "--map-user=65534", "--map-group=65534"]
            return [*as_nobody, "bash", "-ec", POSTGRES, "-", program("initdb"), program("postgres")]
        if "seaweedfs" in service["image"]:
            return [program("weed"), *service["command"]]
        for command in image_home_commands():
            self.check(host, ["sh", "-c", command])
        for mount in service.get("configs", []):
            self.check(
                host, ["tee", mount["target"]], input=self.config["configs"][mount["source"]]["content"]
            )
        trace = [program("strace"), "-fqq", "--seccomp-bpf", "-e", "trace=connect", "-e", "signal=none"]
        return [*trace, "-A", "-o", HOME / "trace", *service["command"]]

    def _up(self, host, service):
        ours = image_environment() if service["image"].startswith("fairray") else {}
        environment = SHARED_CORES | ours | service["environment"] | {"HOME": HOME}
        command, log = self._command(host, service), self.folder / f"{host}.log"
        for _ in range(1 if service["restart"] == "no" else 3):
            with log.open("a") as output:
                process = self.popen(host, command, env=environment, stdout=output, stderr=subprocess.STDOUT)
            wait_until(lambda started=process: started.poll() is not None or self._is_up(host, service))
            if process.poll() in (None, 0):
                return
            self.kill(host)
        pytest.fail(f"{host} did not start:\n{log.read_text()[-4000:]}")

    def _is_up(self, host, service):
        time.sleep(1)
        if "healthcheck" not in service:
            return "Ray runtime started" in (self.folder / f"{host}.log").read_text()
        _, name, *arguments = service["healthcheck"]["test"]
        return self.run(host, [name if name == "python" else program(name), *arguments]).returncode == 0


@pytest.fixture(scope="module")
def stack(tmp_path_factory, job_file):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        stack.client("python", "-c", COPY, job_file.parent, "s3://fairray/data")
        data = ("data.manifest=s3://fairray/data/manifest.csv", "data.images=s3://fairray/data")
        stack.client("fairray", "submit", "train", job_file, *sets(*data, *FROZEN))
        yield stack


def test_a_job_leaves_its_run_in_the_bucket_and_in_mlflow(stack):
    stored = stack.client("python", "-c", LISTING)
    assert re.search(r"fairray/runs/\S+/predictions\.parquet", stored)
    assert re.search(r"fairray/mlflow/\S+/report\.html", stored)
    (run,) = json.loads(stack.client("fairray", "runs", "list", "--json"))
    assert run["status"] == "finished"


@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("http://head:8265/api/jobs/", 401),
        ("http://mlflow:5000/api/2.0/mlflow/experiments/get?experiment_id=0", 401),
        ("http://storage:8333/fairray", 403),
    ],
)
def test_each_published_port_asks_for_its_secret(stack, url, status):
    assert int(stack.check(LAPTOP, ["python", "-c", STATUS, url])) == status


def test_nothing_looks_up_an_outside_name(stack):
    stack.run("head", ["getent", "hosts", "control.invalid"])
    names = set((stack.folder / "names").read_text().split())
    inside = {"arpa", "localhost", *stack.addresses}
    assert {name for name in names if name.rpartition(".")[2] not in inside} == {"control.invalid"}


def test_nothing_tries_an_outside_address(stack):
    traces = "".join(trace.read_text() for trace in stack.folder.glob(f"*/{HOME.name}/trace"))
    reached = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(?:::ffff:)?([^"]*)"', traces))
    assert stack.addresses["head"] in reached
    assert reached - {"127.0.0.1", "::1", "0.0.0.0", *stack.addresses.values(), *ROUTE_PROBES} == set()
