"""Ends a local Ray whose driver was killed. Ray's agents would wait a minute or more for their dead head.

It is a small process beside Ray's, and knows them by descent, which it must note while their parents live.
"""

import os
import select
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Shorter than an agent takes to start, after which it no longer shows its command line.
STARTING_SECONDS, RUNNING_SECONDS = 0.2, 1.0


def end(processes: Iterable[psutil.Process]) -> None:
    """Kill these processes. psutil spares one that has only inherited the id of one of them."""
    processes = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)


@contextmanager
def reaped(scratch: Path) -> Iterator[Callable[[], None]]:
    """Should this process be killed, the children that it starts end, with theirs, and `scratch` is removed.

    It yields a function to call once they are all there: later children are the caller's own.
    """
    earlier = [child.pid for child in psutil.Process().children()]
    # In a group of its own, so that a signal to the command's group leaves it to do its work.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, *map(str, (scratch, os.getpid(), *earlier))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        process_group=0,
    ) as reaper:

        def started() -> None:
            assert reaper.stdin and reaper.stdout
            with suppress(BrokenPipeError):
                reaper.stdin.write(b"\n")
                reaper.stdout.read(1)

        try:
            yield started
        finally:
            reaper.kill()


def _children(earlier: Collection[int], driver: int) -> set[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return {child for child in psutil.Process(driver).children() if child.pid not in earlier}
    return set()


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    """The living ones and their descendants. A search is slow, so only the topmost are searched."""
    living = {process for process in processes if process.is_running()}
    ids = {process.pid for process in living}
    for process in list(living):
        with suppress(psutil.NoSuchProcess):
            if process.ppid() not in ids:
                living.update(process.children(recursive=True))
    return living


def _newborn(scratch: str, seen: Collection[int]) -> Iterator[psutil.Process]:
    """Ray's processes that were orphaned between two looks: new, in this session, and naming `scratch`."""
    for pid in set(psutil.pids()).difference(seen):
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if os.getsid(pid) == os.getsid(0) and any(scratch in word for word in process.cmdline()):
                yield process


def _watch(scratch: str, driver: int, earlier: list[int]) -> None:
    ours: set[psutil.Process] = set()
    # The last look may itself have come too late.
    starting, looks = True, deque([psutil.pids()], maxlen=2)
    while os.getppid() == driver:
        looks.append(psutil.pids())
        ours = _with_descendants(ours | (_children(earlier, driver) if starting else set()))
        if select.select([sys.stdin], [], [], STARTING_SECONDS if starting else RUNNING_SECONDS)[0]:
            if not sys.stdin.readline():
                break
            starting, ours = False, _with_descendants(ours | _children(earlier, driver))
            with suppress(BrokenPipeError):
                os.write(sys.stdout.fileno(), b"\n")
    end(_with_descendants(ours | set(_newborn(scratch, looks[0]))))
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _watch(sys.argv[1], int(sys.argv[2]), [os.getpid(), *map(int, sys.argv[3:])])
