"""A step on SigLIP's last blocks on a CPU, with each shortcut added to those before it, taking turns.

python -m benchmarks.first_blocks --blocks 2 --batch-size 8 --rounds 3

Seconds are the process's own.
"""

import argparse
import json
import os
import tempfile
import time
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fairray import Listener, override_job
from fairray.config import Job
from fairray.data.demo import write_simulated_data
from fairray.data.manifest import load_dataset
from fairray.data.row_cache import fill
from fairray.experiments.stages.inputs import InputMaker
from fairray.model.kernels import speed_up_training
from fairray.model.loading import load_backend
from fairray.model.trainable import TrainableModel
from fairray.training.batches import Batches
from fairray.training.embedding import Embedder
from fairray.training.loop import create_optimizer, training_steps
from fairray.training.objective import Objective

CPU = torch.device("cpu")


def measure(job: Job, rounds: int) -> dict[str, object]:
    dataset, model = load_dataset(job), TrainableModel(load_backend(job.model, 0), job.model)
    maker = InputMaker(job, dataset, model, fill, Listener())
    cached = maker.with_hidden_states(plain := maker.inputs())
    half = override_job(job, {"train.precision": "bfloat16"})
    contenders = {
        "plain": (job, plain),
        "first blocks cached": (job, cached),
        "oneDNN": (job, cached),
        "bfloat16": (half, cached),
        "tokens dropped": (override_job(half, {"train.token_dropout": 0.84}), cached),
    }
    steps, losses = {}, {}
    for name, (own, inputs) in contenders.items():
        batches, encoder = Batches(own, dataset, inputs), model.encoder.copy_to(CPU)
        if name == "oneDNN":
            speed_up_training(encoder)
        objective = Objective(own, Embedder(own, encoder, inputs), batches.stratum_count)
        steps[name] = training_steps(objective, create_optimizer(objective, own.train), batches, own.train, 0)
        # The first step also makes AdamW's state.
        losses[name] = [next(steps[name]).metrics["loss"]]

    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, name in product(range(rounds), steps):
        began = time.process_time()
        losses[name].append(next(steps[name]).metrics["loss"])
        times[name].append(time.process_time() - began)
    return {
        name: {
            "cpu_seconds_a_step": np.median(own),
            "speedup_over_the_one_before": np.median(np.divide(before, own)),
            "largest_relative_difference_in_loss": np.abs(np.divide(losses[name], losses["plain"]) - 1).max(),
        }
        for (_, before), (name, own) in pairwise(times.items())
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
            "subject": "patient",
            "attributes": ["sex"],
        }
        blocks = {"train_image": arguments.blocks, "train_text": arguments.blocks}
        train = {"batch_size": arguments.batch_size, "epochs": arguments.rounds + 1}
        job = Job.model_validate({"data": data, "model": {"name": arguments.model, **blocks}, "train": train})
        print(json.dumps(measure(job, arguments.rounds), indent=2))


if __name__ == "__main__":
    main()
