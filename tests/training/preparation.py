"""A job made ready to train, without a run's folder."""

import torch

from fairray.data.manifest import load_dataset
from fairray.experiments.run import Launcher, Runner
from fairray.training.batches import Batches
from fairray.training.device import SPEED_METRICS
from fairray.training.embedding import Embedder
from fairray.training.loop import create_optimizer, training_steps
from fairray.training.objective import Objective
from tests.model import zoo  # noqa: F401  It tells open_clip of the tiny models.


def prepared(job):
    dataset = load_dataset(job)
    model, inputs = Runner(Launcher()).prepare(job, dataset)
    return job, dataset, inputs, model.encoder


def started(job, dataset, inputs, encoder):
    """The objective, on the job's device, and its steps."""
    device = torch.device(job.cluster.device)
    encoder, batches = encoder.copy_to(device), Batches(job, dataset, inputs)
    objective = Objective(job, Embedder(job, encoder, inputs), batches.stratum_count).to(device)
    return objective, training_steps(objective, create_optimizer(encoder, job.train), batches, job.train, 0)


def without_speed(metrics):
    return {name: value for name, value in metrics.items() if name not in SPEED_METRICS}


def set_loss_scale(objective, scale):
    objective.scaler.load_state_dict(objective.scaler.state_dict() | {"scale": float(scale)})
