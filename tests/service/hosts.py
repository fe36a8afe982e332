"""Several hosts on one machine: each has its own network, name and disk, and none has a route out."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.programs import TOOLS, program
from tests.support import ROOT, require

LAPTOP = "laptop"
# Every host's private folder, as that host sees it. Short, since Ray puts sockets in it.
HOME = Path("/tmp/host")
MODELS = Path(os.environ.get("HF_HOME") or Path.home() / ".cache" / "huggingface")
PASSED_ON = ("PYTHONPATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH")
# The namespaces have no names, so they end with their last process. This one keeps them open, and
# ends the host's other processes if the test dies without doing so.
KEEPER = """
echo ready
read -r _ || true
for process in /proc/[0-9]*; do
  if [ "$process" != /proc/$$ ] && [ "$process/ns/uts" -ef /proc/$$/ns/uts ]; then
    kill -9 "${process#/proc/}" || true
  fi
done
"""


class Hosts:
    """A laptop, which sees the test's files, and the named hosts, which do not. One bridge joins them.

    The checkout, Python, the tools and the model cache are visible everywhere, as if installed there.
    So are the folders in `shared`, as if on a network file system.
    """

    def __init__(self, folder, names, shared=()):
        self.shared = shared
        self.folder = Path(folder).resolve()
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate([LAPTOP, *names], 1)}
        self._keepers = {}
        self._children = []

    def __enter__(self):
        probe = subprocess.run([program("unshare"), "--net", "--mount", "true"], capture_output=True)
        require(probe.returncode == 0, "making network namespaces needs root")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host, keeper in reversed(self._keepers.items()):
            self.kill(host)
            keeper.communicate()
        self._keepers.clear()
        for child in self._children:
            child.wait()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        names = {"localhost": "127.0.0.1"} | self.addresses
        (self.folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
        for host in self.addresses:
            self._create(host)
            self._connect(host)

    def storage(self, host):
        """The host's private folder, as the test sees it."""
        return self.folder / LAPTOP if host == LAPTOP else self.folder / host / HOME.name

    def home(self, host):
        """The same folder, as the host sees it."""
        return self.storage(host) if host == LAPTOP else HOME

    def environment(self, host):
        home = self.home(host)
        return {name: os.environ[name] for name in PASSED_ON if name in os.environ} | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(home),
            "TMPDIR": str(home),
            "FAIRRAY_CACHE": str(home / "cache"),
            "HF_HOME": str(MODELS),
            "HF_HUB_OFFLINE": "1",
        }

    def run(self, host, command, *, cwd=None, env=None, **options):
        """`subprocess.run`, capturing text by default. `env` adds to the host's own; None unsets a name."""
        if not {"stdout", "stderr"} & options.keys():
            options.setdefault("capture_output", True)
        options = {"text": True, "timeout": 900} | options
        return subprocess.run(self._on(host, command, cwd), env=self._with(host, env), **options)

    def popen(self, host, command, *, cwd=None, env=None, **options):
        """`subprocess.Popen`. The process is the command itself, so signals reach it."""
        child = subprocess.Popen(self._on(host, command, cwd), env=self._with(host, env), **options)
        self._children.append(child)
        return child

    def check(self, host, command, **options):
        """The standard output of a command that must succeed."""
        done = self.run(host, command, **options)
        assert done.returncode == 0, f"{command} on {host}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def processes(self, host):
        keeper = self._keepers[host].pid
        namespace = Path(f"/proc/{keeper}/ns/uts").readlink()
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                process = psutil.Process(pid)
                if pid != keeper and Path(f"/proc/{pid}/ns/uts").readlink() == namespace:
                    found.append(process)
        return found

    def kill(self, host):
        """kill -9 of everything on the host. Its disk and its address remain."""
        while processes := self.processes(host):
            # Stopped first, so that none lives to report another's death.
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        action(process)
            time.sleep(0.05)

    def _on(self, host, command, cwd):
        enter = [program("nsenter"), "--target", self._keepers[host].pid, "--net", "--mount", "--uts"]
        return list(map(str, [*enter, "env", "--chdir", cwd or self.home(host), *command]))

    def _with(self, host, changes):
        environment = self.environment(host) | (changes or {})
        return {name: str(value) for name, value in environment.items() if value is not None}

    def _create(self, host):
        self.storage(host).mkdir(parents=True)
        steps = [["hostname", host], ["mount", "--bind", self.folder / "hosts", "/etc/hosts"]]
        if host != LAPTOP:
            steps += self._private_disk(self.folder / host)
        script = "\n".join(shlex.join(map(str, step)) for step in steps) + KEEPER
        keeper = subprocess.Popen(
            [program("unshare"), "--net", "--mount", "--uts", "bash", "-ec", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert keeper.stdout.readline() == b"ready\n", f"{host} could not be made"
        self._keepers[host] = keeper

    def _private_disk(self, disk):
        """Puts `disk` in the place of /tmp, and covers the other folders that hold a test's data."""
        search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        visible = (ROOT, TOOLS, MODELS, sys.prefix, sys.base_prefix, *search_path, *self.shared)
        private = (self.folder, tempfile.gettempdir(), ROOT.parent / "shared" / "data", "/dev/shm")
        steps = []
        for path in _folders(visible):
            if path.is_relative_to("/tmp"):
                inside = disk / path.relative_to("/tmp")
                steps += [["mkdir", "-p", inside], ["mount", "--bind", path, inside]]
        steps.append(["mount", "--rbind", disk, "/tmp"])
        for path in reversed(_folders(private)):
            holds_more = any(kept.is_relative_to(path) for kept in _folders(visible))
            if not path.is_relative_to("/tmp") and not holds_more:
                steps.append(["mount", "-t", "tmpfs", "tmpfs", path])
        return steps

    def _connect(self, host):
        if host == LAPTOP:
            self._ip(host, "link add eth0 type bridge")
        else:
            peer = f"peer name eth0 netns {self._keepers[host].pid}"
            self._ip(LAPTOP, f"link add to-{host} type veth {peer}", f"link set to-{host} master eth0 up")
        self._ip(
            host, f"address add {self.addresses[host]}/24 dev eth0", "link set eth0 up", "link set lo up"
        )

    def _ip(self, host, *commands):
        self.check(host, [program("ip"), "-batch", "-"], input="\n".join(commands) + "\n")


def _folders(paths):
    """Those that exist, each before the ones inside it."""
    return sorted({Path(path).resolve() for path in paths if Path(path).is_dir()})
