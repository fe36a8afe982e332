"""The Slurm script, on a real Slurm of two nodes that share one folder."""

import secrets
import shutil
import subprocess
import sys

import pytest

from fairray.storage.folder import RunFolder
from tests.deploy.files import SLURM
from tests.programs import program
from tests.service.hosts import HOME, Hosts
from tests.service.site import SHARED_CORES
from tests.support import FROZEN, ROOT, predictions, sets, titled, wait_until

pytestmark = pytest.mark.slow

CONTROLLER, NODES = "login", ("node1", "node2")
SETTINGS = f"""
ClusterName=test
SlurmctldHost={CONTROLLER}
SlurmUser=root
AuthInfo=socket={HOME}/munge
StateSaveLocation={HOME}
SlurmdSpoolDir={HOME}
SlurmctldPidFile={HOME}/pid
SlurmdPidFile={HOME}/pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName={",".join(NODES)} CPUs=1 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
"""
# `sbatch --wait` looks only every 32 seconds.
SUBMIT_AND_WAIT = r"""
job=$(sbatch --parsable "$@")
while [ "$(squeue --noheader --states=pending,running,completing --jobs="$job")" ]; do sleep 1; done
exit "$(scontrol show job "$job" | sed -n 's/.* ExitCode=\([0-9]*\):0.*/\1/p')"
"""


class Slurm(Hosts):
    def __init__(self, folder):
        self.work = folder / "work"
        self.work.mkdir()
        super().__init__(folder / "hosts", [CONTROLLER, *NODES], shared=[self.work])

    def environment(self, host):
        return super().environment(host) | SHARED_CORES | {"SLURM_CONF": self.work / "slurm.conf"}

    def start(self):
        super().start()
        (self.work / "slurm.conf").write_text(SETTINGS)
        key = secrets.token_bytes(64)
        for host in (CONTROLLER, *NODES):
            (self.storage(host) / "key").write_bytes(key)
            files = [f"--{name}-file={HOME}/{name}" for name in ("key", "log", "seed")]
            munge = [program("munged"), "--force", f"--socket={HOME}/munge", f"--pid-file={HOME}/munge.pid"]
            self.check(host, [*munge, *files])
            with (self.folder / f"{host}.log").open("w") as log:
                daemon = program("slurmctld" if host == CONTROLLER else "slurmd")
                self.popen(host, [daemon, "-D"], stdout=log, stderr=subprocess.STDOUT)
        wait_until(
            lambda: self.ask("sinfo", "--noheader", "--format=%D %T").stdout == "2 idle\n", seconds=120
        )

    def ask(self, name, *arguments):
        return self.run(CONTROLLER, [program(name), *arguments], cwd=self.work)

    def submit(self, name, *arguments, env=None):
        """A process that ends with the job, and with its exit status."""
        command = ["bash", "-ec", SUBMIT_AND_WAIT, "-", f"--job-name={name}", f"--output={name}.log", SLURM]
        return self.popen(CONTROLLER, [*command, *arguments], cwd=self.work, env=env)

    def log(self, name):
        return (self.work / f"{name}.log").read_text()

    def workers(self, node):
        return titled("RayTrainWorker", self.processes(node))

    def leftovers(self):
        processes = [process.name() for node in NODES for process in self.processes(node)]
        folders = [folder.name for node in NODES for folder in (self.folder / node).glob("fairray-*")]
        return [name for name in processes + folders if name not in ("munged", "slurmd", "slurmstepd")]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


def test_shellcheck_passes_every_script_and_would_find_a_mistake():
    scripts = [SLURM, ROOT / "docker" / "make-env", *(ROOT / ".ci").iterdir()]
    done = subprocess.run([program("shellcheck"), *scripts], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    unquoted = SLURM.read_text().replace('rm -rf "$RAY_TMPDIR"', "rm -rf $RAY_TMPDIR")
    done = subprocess.run([program("shellcheck"), "-"], input=unquoted, capture_output=True, text=True)
    assert "SC2086" in done.stdout


def test_slurm_accepts_the_directives_and_would_refuse_a_wrong_one(slurm):
    (slurm.work / "wrong").write_text(SLURM.read_text().replace("B:TERM@", "B:TREM@"))
    assert slurm.ask("sbatch", "--test-only", SLURM).returncode == 0
    assert "--signal" in slurm.ask("sbatch", "--test-only", "wrong").stderr


def test_a_head_whose_name_is_a_loopback_address_takes_the_one_that_others_reach(slurm):
    script = SLURM.read_text().split("<<'END'\n")[1].partition("END\n")[0]

    def address(host, *names):
        return slurm.run(host, [sys.executable, "-c", script, *names]).stdout.strip()

    as_others_see_it = address(CONTROLLER, NODES[0], *NODES)
    assert as_others_see_it[0].isdigit() and not as_others_see_it.startswith("127.")
    assert address(NODES[0], "127.0.1.1", "127.0.1.1", NODES[1]) == as_others_see_it


def test_a_wrong_command_fails_before_ray_starts(slurm):
    assert slurm.submit("wrong", "trian", "job.yaml").wait(300) == 2
    assert slurm.log("wrong").startswith("usage:")


def test_a_node_where_ray_cannot_start_fails_the_job(slurm):
    broken = slurm.work / "broken"
    broken.mkdir()
    (broken / "ray").symlink_to("/bin/false")
    path = f"{broken}:{slurm.environment(CONTROLLER)['PATH']}"
    assert slurm.submit("broken", "train", "job.yaml", env={"PATH": path}).wait(300) == 1
    assert "Ray did not start on every node" in slurm.log("broken")
    assert slurm.leftovers() == []


def test_a_job_trains_on_both_nodes_stops_at_the_warning_and_resumes(slurm, job_file):
    shutil.copytree(job_file.parent, slurm.work / "data")
    out = RunFolder(slurm.work / "runs" / "small")
    command = ["train", "data/job.yaml", *sets(*FROZEN, "train.epochs=15", "cluster.workers=2")]

    first = slurm.submit("first", *command)
    wait_until(lambda: any(out.checkpoint_folder.glob("step-*")) or first.poll() is not None)
    assert [len(slurm.workers(node)) for node in NODES] == [1, 1], slurm.log("first")
    # So that the run cannot end before the signal comes.
    slurm.workers(NODES[1])[0].suspend()
    slurm.ask("scancel", "--batch", "--signal=TERM", "--name=first")
    assert first.wait(600) == 130, slurm.log("first")
    assert out.summary().status == "interrupted"
    assert slurm.leftovers() == []

    assert slurm.submit("second", *command).wait(900) == 0, slurm.log("second")
    assert "Resuming at step" in slurm.log("second")
    assert len(predictions(out)) > 0
    assert slurm.leftovers() == []
