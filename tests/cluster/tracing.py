"""The addresses that a command uses, as strace sees them."""

import ipaddress
import re
import subprocess
import sys

from tests.support import require, require_tool

RAISE_LOOPBACK_AND_RUN = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def traced_addresses(command, folder):
    """Every (call, address, port) of a command and its children, in a namespace that has loopback alone."""
    isolate = [require_tool("unshare"), "--net", "--map-root-user"]
    require(subprocess.run([*isolate, "true"]).returncode == 0, "network namespaces are not allowed here")
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    trace = [
        require_tool("strace"),
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-s",
        "0",
        "-e",
        calls,
        "-o",
        folder / "trace",
    ]
    subprocess.run(
        [*isolate, sys.executable, "-c", RAISE_LOOPBACK_AND_RUN, *trace, *command], cwd=folder, check=True
    )
    pattern = r'(\w+)\(.*?sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]*)"'
    return {
        (call, address, int(port))
        for call, port, address in re.findall(pattern, (folder / "trace").read_text())
    }


def outside(calls):
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    # A name lookup leaves the machine even when the resolver listens on loopback.
    return {(call, address, port) for call, address, port in calls if not is_loopback(address) or port == 53}


def forget_the_tests_settings(monkeypatch, home):
    """MLflow, for one, sends no telemetry where it finds itself under test."""
    for name in (
        "MLFLOW_DISABLE_TELEMETRY",
        "MLFLOW_TRACKING_URI",
        "PYTEST_CURRENT_TEST",
        "CI",
        "HF_HUB_OFFLINE",
    ):
        monkeypatch.delenv(name, raising=False)
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
