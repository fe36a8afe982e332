"""A submitted study with folds, on made-up images with 14 findings in an S3 store, at each of some sizes.

    python -m benchmarks.archive runs/archive --images 20000 200000

The cluster is the tests' three simulated hosts, so it needs root and `make tools`. One worker is killed while
it encodes. The driver's figures include the actor that serves the head's cache. The model is the tiny one,
which makes the workers' share as small as it can be. CPU times are sampled, so they miss a process's last
second or two.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import yaml
from PIL import Image

from tests.service.site import HEAD, LAPTOP, NODES, Site
from tests.support import FAIRRAY, titled

FINDINGS = [f"finding {number}" for number in range(14)]
SIDE, GRID = 32, 4


def write_archive(folder: Path, images: int) -> dict:
    """Two images a patient. A finding brightens a square of its own. Returns a job for them."""
    random = np.random.default_rng(images)
    (folder / "scans").mkdir(parents=True)
    patients = np.arange(images) // 2
    present = random.random((images, len(FINDINGS))) < np.linspace(0.4, 0.1, len(FINDINGS))
    for row, findings in enumerate(present):
        squares = random.normal(110, 20, (GRID**2, 3))
        squares[: len(FINDINGS)] += 40 * findings[:, None]
        pixels = squares.reshape(GRID, GRID, 3).repeat(SIDE // GRID, 0).repeat(SIDE // GRID, 1)
        pixels += random.normal(0, 8, pixels.shape)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / f"scans/{row}.png", compress_level=0
        )
    table = pd.DataFrame(present.astype(int), columns=FINDINGS).assign(
        image=[f"scans/{row}.png" for row in range(images)],
        patient=patients,
        sex=random.choice(["female", "male"], images)[patients],
    )
    table.to_csv(folder / "manifest.csv", index=False)
    data = {"manifest": "manifest.csv", "text": None, "subject": "patient", "attributes": ["sex"]}
    return {
        "name": f"archive-{images}",
        "data": data | {"findings": FINDINGS},
        "model": {"name": "tiny", "pretrained": "random"},
        "fairness": {"attributes": ["sex"], "method": "refit", "lambda": 1, "epsilon": 1},
        "train": {"epochs": 0},
        "comparison": {"seeds": 1, "findings": FINDINGS[0]},
    }


class Meter:
    """What the processes of one job take."""

    def __init__(self, site: Site) -> None:
        self._site, self._seconds, self.driver_bytes = site, {}, np.zeros(2)

    def sample(self) -> None:
        head = self._site.processes(HEAD)
        driver = [*titled("fairray study", head), *titled("_Lender", head)]
        workers = [each for node in NODES for each in titled("ray::", self._site.processes(node))]
        held = np.zeros(2)
        for role, processes in {"driver": driver, "workers": workers}.items():
            for process in processes:
                with suppress(psutil.Error):
                    self._seconds[role, process] = sum(process.cpu_times()[:2])
                    if role == "driver":
                        memory = process.memory_info()
                        held += memory.rss, memory.rss - memory.shared
        self.driver_bytes = np.maximum(self.driver_bytes, held)

    def seconds(self) -> Counter:
        return sum((Counter({role: spent}) for (role, _), spent in self._seconds.items()), Counter())


def measure(site: Site, folder: Path, images: int, folds: int) -> dict:
    job = write_archive(folder / "data", images) | {"cluster": {"workers": len(NODES)}}
    job["data"]["manifest"] = f"{site.upload(folder / 'data', f'archive-{images}')}/manifest.csv"
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    caches = [site.storage(host) / "cache" for host in (HEAD, *NODES)]
    for cache in caches:
        shutil.rmtree(cache, ignore_errors=True)

    def shards() -> dict[Path, int]:
        return {path: path.stat().st_ino for path in caches[0].glob("features/*/[!.]*.arrow")}

    command = [*FAIRRAY, "submit", "study", folder / "job.yaml", "--folds", folds, "--follow"]
    meter, began, before_the_kill = Meter(site), time.perf_counter(), {}
    with (folder / "log").open("w") as log:
        study = site.popen(LAPTOP, command, stdout=log, stderr=subprocess.STDOUT)
        while study.poll() is None:
            meter.sample()
            if not before_the_kill and len(shards()) >= 2:
                for worker in titled("ray::fill", site.processes(NODES[0])):
                    before_the_kill = shards()
                    worker.kill()
            time.sleep(2)
    if study.returncode:
        sys.exit(f"The study failed; see {folder / 'log'}")
    seconds, after = meter.seconds(), shards()
    return {
        "seconds": time.perf_counter() - began,
        "cpu_seconds": seconds.total(),
        "drivers_share": seconds["driver"] / seconds.total(),
        "drivers_memory_gb": meter.driver_bytes[0] / 1e9,
        "without_libraries_and_object_store_gb": meter.driver_bytes[1] / 1e9,
        "disk_gb": sum(file.stat().st_size for cache in caches for file in cache.rglob("*")) / 1e9,
        "shards_finished_at_the_kill": len(before_the_kill),
        "of_those_computed_again": sum(after[path] != inode for path, inode in before_the_kill.items()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="A new folder.")
    parser.add_argument("--images", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--folds", type=int, default=2)
    given, found = parser.parse_args(), {}
    with Site(given.out / "hosts") as site:
        for images in given.images:
            found[images] = measure(site, given.out.resolve() / str(images), images, given.folds)
            print(json.dumps({images: found[images]}, indent=2), flush=True)
    first, last = found[given.images[0]], found[given.images[-1]]
    print(
        json.dumps({"growth": {key: last[key] / first[key] for key in ("seconds", "cpu_seconds", "disk_gb")}})
    )


if __name__ == "__main__":
    main()
