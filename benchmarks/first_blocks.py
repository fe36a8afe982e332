"""Training SigLIP's last blocks on a CPU, with the output of the frozen ones cached and not, taking turns.

python -m benchmarks.first_blocks --blocks 2 --batch-size 8 --rounds 3

An epoch is its steps and the validation after them, with a 60/20/20 split. Seconds are the process's own.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fairray import Listener
from fairray.config import Job
from fairray.data.demo import write_simulated_data
from fairray.data.manifest import load_dataset
from fairray.data.row_cache import fill
from fairray.experiments.stages.inputs import InputMaker
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel
from fairray.training.batches import Batches
from fairray.training.embedding import Embedder
from fairray.training.loop import create_optimizer, training_steps
from fairray.training.objective import Objective

CPU = torch.device("cpu")
# For each training row: validation's 20%, and as many training rows.
SCORED_ROWS = (20 + 20) / 60


def measure(job: Job, rounds: int) -> dict[str, object]:
    dataset, model = load_dataset(job), TrainableModel(load_backend(job.model, 0), job.model)
    maker = InputMaker(job, dataset, model, fill, Listener())
    plain, began = maker.inputs(), time.process_time()
    cached = maker.with_hidden_states(plain)
    encoding = time.process_time() - began
    rows = dataset.rows_of("train")[: job.train.batch_size]
    contenders, losses = {}, {}
    for name, inputs in (("plain", plain), ("cached", cached)):
        batches, embedder = Batches(job, dataset, inputs), Embedder(job, model.encoder.copy_to(CPU), inputs)
        objective = Objective(job, embedder, batches.stratum_count)
        steps = training_steps(objective, create_optimizer(objective, job.train), batches, job.train, 0)
        # The first step also makes AdamW's state.
        losses[name] = [next(steps).metrics["loss"]]
        contenders[name] = steps, embedder

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    text_ids = np.unique(plain.text_ids[rows])
    for _ in range(rounds):
        for name, (steps, embedder) in contenders.items():
            began = time.process_time()
            losses[name].append(next(steps).metrics["loss"])
            stepped = time.process_time()
            embedder.embed_rows(rows, text_ids)
            times[name].append((stepped - began, time.process_time() - stepped))
    slow, fast = (
        np.array([(*each, each[0] + SCORED_ROWS * each[1]) for each in of]) for of in times.values()
    )
    parts = ("step", "validation", "epoch")
    return {
        "speedup": dict(zip(parts, np.median(slow / fast, axis=0).tolist(), strict=True)),
        "speedup_of_each_step": (slow / fast)[:, 0].tolist(),
        "cpu_seconds_a_step": {"plain": np.median(slow[:, 0]), "cached": np.median(fast[:, 0])},
        "cpu_seconds_to_encode_a_row": encoding / len(dataset),
        "cached_bytes_a_row": sum(path.stat().st_size for path in cached.files()) // len(dataset),
        "largest_relative_difference_in_loss": np.abs(np.divide(*losses.values()) - 1).max(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FAIRRAY_CACHE"] = f"{scratch}/cache"
        rows = pd.read_csv(manifest := write_simulated_data(Path(scratch), patients=2 * arguments.batch_size))
        # One whole batch, and no text twice.
        splits = ["train"] * arguments.batch_size + ["validation"] * 2 + ["test"] * 2
        rows[: len(splits)].assign(split=splits).to_csv(manifest, index=False)
        data = {
            "manifest": str(manifest),
            "text": "{note} in {image}",
            "split": "split",
            "attributes": ["sex"],
        }
        blocks = {"train_image": arguments.blocks, "train_text": arguments.blocks}
        train = {"batch_size": arguments.batch_size, "epochs": arguments.rounds + 1}
        job = Job.model_validate({"data": data, "model": {"name": arguments.model, **blocks}, "train": train})
        print(json.dumps(measure(job, arguments.rounds), indent=2))


if __name__ == "__main__":
    main()
