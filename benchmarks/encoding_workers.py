"""Two Ray workers against one, each with one core, as they encode made-up images with ViT-B/32.

    python -m benchmarks.encoding_workers --images 1024

The ratio of seconds needs two idle cores. On a busy machine, read that of the CPU seconds of the driver and
the busiest worker, which leaves out how two cores slow each other.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import yaml

import fairray
from benchmarks.archive import write_archive
from fairray.cluster.connection import local_cluster
from fairray.cluster.executor import ray_executor
from fairray.experiments.stages import prepare
from fairray.experiments.workspace import Workspace


class EncodingTimer(fairray.Listener):
    @contextmanager
    def stage(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        before, began = _cpu_seconds(), time.perf_counter()
        yield lambda units: None
        if name == "Encoding images":
            driver, *others = (spent - before.get(pid, 0) for pid, spent in _cpu_seconds().items())
            self.found = {"seconds": time.perf_counter() - began, "cpu_seconds": driver + max(others)}


def _cpu_seconds() -> dict[int, float]:
    me = psutil.Process()
    return {each.pid: sum(each.cpu_times()[:2]) for each in (me, *me.children(recursive=True))}


def measure(path: Path, workers: int, *settings: str) -> dict[str, float]:
    job = fairray.load_job(path, [*settings, f"cluster={{workers: {workers}, cores: 1, device: cpu}}"])
    fairray.clear_cache(["features"])
    with ray_executor(None) as executor:
        workspace = Workspace(executor, timer := EncodingTimer())
        prepare(job, workspace.dataset(job), workspace)
    return timer.found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=int, default=1024)
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FAIRRAY_CACHE"], path = f"{scratch}/cache", Path(scratch, "job.yaml")
        job = write_archive(Path(scratch), images)
        # Two texts in all, so that the text tower has next to nothing to do.
        job["data"] |= {"text": "sex"}
        path.write_text(yaml.safe_dump(job))
        with local_cluster(Path(scratch, "ray.log")):
            # So that both workers have imported torch.
            measure(path, 2)
            one, two = (measure(path, workers, "model.name=ViT-B-32") for workers in (1, 2))
    print(json.dumps({"one": one, "two": two, "ratio": {key: one[key] / two[key] for key in one}}, indent=2))


if __name__ == "__main__":
    main()
