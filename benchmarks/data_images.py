"""How the time and memory of checking images and filling the pixel cache grow with their number.

    python benchmarks/data_images.py [--images 5000 50000] [--side 64]

The images are smooth random JPEGs in a folder, and the cache starts empty. Each count has a new process.
Times leave out imports and the model; memory is the whole process's peak, torch included.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

JOB = """
data: {{manifest: rows-{count}.csv, attributes: [site]}}
model: {{name: tiny, pretrained: random, image_size: {side}}}
"""


def write(folder: Path, counts: list[int], side: int) -> None:
    random = np.random.default_rng(0)
    for number in range(max(counts)):
        coarse = Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8))
        coarse.resize((side, side)).save(folder / f"{number}.jpg")
    for count in counts:
        rows = (f"{number}.jpg,note {number % 100},site {number % 3}\n" for number in range(count))
        (folder / f"rows-{count}.csv").write_text("image,text,site\n" + "".join(rows))
        (folder / f"job-{count}.yaml").write_text(JOB.format(count=count, side=side))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def measure(job_file: Path) -> None:
    from fairray import Listener, load_job
    from fairray.data.manifest import load_dataset
    from fairray.data.row_cache import fill
    from fairray.experiments.stages.inputs import InputMaker
    from fairray.model.loading import load_backend
    from fairray.model.trainable import TrainableModel

    job = load_job(job_file)
    model = TrainableModel(load_backend(job.model, 0), job.model)
    before, began, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    dataset = load_dataset(job)
    inputs = InputMaker(job, dataset, model, fill, Listener()).inputs()
    for rows in np.array_split(np.random.default_rng(0).permutation(len(dataset)), len(dataset) // 256 + 1):
        inputs.images(rows)
    print(
        f"{len(dataset):,} images checked, prepared and read once: {time.perf_counter() - began:.1f} s, "
        f"{time.process_time() - cpu:.1f} s of CPU; {peak_megabytes():.0f} MB at most, "
        f"{before:.0f} MB before; {sum(path.stat().st_size for path in inputs.files()) / 1e6:.0f} MB cached"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[5000, 50_000])
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
        return
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), options.images, options.side)
        for count in options.images:
            command = [sys.executable, __file__, "--measure", f"{folder}/job-{count}.yaml"]
            subprocess.run(command, env=os.environ | {"FAIRRAY_CACHE": f"{folder}/cache"}, check=True)


if __name__ == "__main__":
    main()
