"""What the tests on several hosts take for granted."""

import subprocess
import sys

import psutil
import pytest

from tests.service.hosts import HOME, Hosts
from tests.support import ROOT, in_background, wait_until

pytestmark = pytest.mark.slow


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_host_sees_its_own_files_and_the_checkout_and_no_others(tmp_path):
    (tmp_path / "job.yaml").touch()
    with Hosts(tmp_path / "site", ["one", "two"]) as hosts:
        hosts.check("one", ["touch", "mine"])

        def seen_by(path):
            return [host for host in hosts.addresses if hosts.run(host, ["test", "-e", path]).returncode == 0]

        assert seen_by(HOME / "mine") == ["one"]
        assert seen_by(hosts.storage("one") / "mine") == ["laptop"]
        assert seen_by(tmp_path / "job.yaml") == ["laptop"]
        assert seen_by(ROOT / "pyproject.toml") == ["laptop", "one", "two"]


def test_the_only_route_leads_to_the_other_hosts(tmp_path):
    with Hosts(tmp_path, ["one"]) as hosts:
        for host in hosts.addresses:
            routes = hosts.check(host, ["cat", "/proc/net/route"]).splitlines()[1:]
            assert [route.split()[1] for route in routes] == ["00004D0A"]  # 10.77.0.0


def test_a_failure_ends_even_a_detached_process(tmp_path):
    with pytest.raises(ZeroDivisionError), Hosts(tmp_path, ["one"]) as hosts:
        hosts.run("one", ["setsid", "--fork", "sleep", "600"], stdout=subprocess.DEVNULL)
        (sleeper,) = hosts.processes("one")
        raise ZeroDivisionError
    assert ended(sleeper)


def test_a_killed_test_leaves_no_process(tmp_path):
    script = f"""
import pathlib, sys, time
sys.path.insert(0, {str(ROOT)!r})
from tests.service.hosts import Hosts
with Hosts("site", ["one"]) as hosts:
    pathlib.Path(f"{{hosts.popen('one', ['sleep', '600']).pid}}.pid").touch()
    time.sleep(600)
"""
    with Hosts(tmp_path / "possible", []):
        pass
    with in_background([sys.executable, "-c", script], tmp_path / "log") as test:
        wait_until(lambda: list(tmp_path.glob("*.pid")), test)
        sleeper = psutil.Process(int(next(tmp_path.glob("*.pid")).stem))
        wait_until(lambda: sleeper.name() == "sleep", seconds=60)
        test.kill()
        wait_until(lambda: ended(sleeper), seconds=60)
