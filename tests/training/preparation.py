"""A job made ready to train, without a run's folder."""

import torch

from fairray.data.manifest import load_dataset
from fairray.run.assembly import Runner
from fairray.run.launcher import Launcher
from fairray.training.batches import Batches
from fairray.training.embedding import Embedder
from fairray.training.loop import training_steps
from fairray.training.loss import Objective
from fairray.training.optimizer import create_optimizer
from fairray.training.speed import SPEED_METRICS
from tests.model import zoo  # noqa: F401  It tells open_clip of the tiny models.


def prepared(job):
    dataset = load_dataset(job)
    model, inputs, _ = Runner(Launcher()).prepare(job, dataset)
    return job, dataset, inputs, model.encoder


def started(job, dataset, inputs, encoder):
    """The objective, on the job's device, and its steps."""
    device = torch.device(job.cluster.device)
    encoder, batches = encoder.copy_to(device), Batches(job, dataset, inputs)
    objective = Objective(job, Embedder(job, encoder, inputs), batches.stratum_count).to(device)
    return objective, training_steps(objective, create_optimizer(encoder, job.train), batches, job.train, 0)


def without_speed(metrics):
    return {name: value for name, value in metrics.items() if name not in SPEED_METRICS}
