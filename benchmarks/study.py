"""Time and memory of a study of two arms, five folds and three seeds, on two cores and on one.

    python -m benchmarks.study jobs/odir-fairclip.yaml runs/timed

Linux only. Train the job once beforehand, so that its features are in the cache.
"""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def measure(job: Path, out: Path, cores: int) -> dict[str, float]:
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    command = ["study", job, "--folds", "5", "--set", "comparison.seeds=3", "--set", "cluster.workers=1"]
    began, peak = time.perf_counter(), 0
    study = psutil.Popen(
        [sys.executable, "-m", "fairray", *command, "--out", out],
        stdout=sys.stderr,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    while study.poll() is None:
        with suppress(psutil.NoSuchProcess):
            # Proportional sizes count a shared library once.
            peak = max(peak, sum(each.memory_full_info().pss for each in [study, *study.children(True)]))
        time.sleep(3)
    if study.returncode:
        sys.exit(study.returncode)
    return {"seconds": time.perf_counter() - began, "peak_memory_gb": peak / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", type=Path)
    parser.add_argument("out", type=Path, help="A new folder, for the two studies.")
    given = parser.parse_args()
    given.out.mkdir(parents=True)
    two, one = (measure(given.job, given.out / f"{cores}-cores", cores) for cores in (2, 1))
    print(json.dumps({"two_cores": two, "one_core": one, "ratio": one["seconds"] / two["seconds"]}, indent=2))


if __name__ == "__main__":
    main()
