"""A job made ready to train, without a run's folder."""

import torch

from fairray.data.manifest import load_dataset
from fairray.experiments.stages import prepare
from fairray.experiments.workspace import Workspace
from fairray.training.batches import Batches
from fairray.training.device import SPEED_METRICS
from fairray.training.embedding import Embedder
from fairray.training.loop import create_optimizer, training_steps
from fairray.training.objective import Objective
from tests.model import zoo  # noqa: F401  It tells open_clip of the tiny models.


def prepared(job):
    ready = prepare(job, load_dataset(job), Workspace())
    return job, ready.dataset, ready.inputs, ready.encoder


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
