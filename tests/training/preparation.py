"""A job made ready to train, without a run's folder."""

import open_clip
import torch

from fairray.data.manifest import load_dataset
from fairray.model.loading import load_clip
from fairray.model.towers import Parts
from fairray.run.listener import Listener
from fairray.run.preparation import prepare_inputs
from fairray.training.batches import Batches
from fairray.training.embedding import Embedder
from fairray.training.loop import training_steps
from fairray.training.loss import Objective
from fairray.training.optimizer import create_optimizer
from fairray.training.speed import SPEED_METRICS
from tests.support import ROOT

open_clip.add_model_config(ROOT / "tests/model/configs")


def prepared(job):
    dataset, parts = load_dataset(job), Parts(load_clip(job.model, 0), job.model)
    return job, dataset, prepare_inputs(job, dataset, parts, torch.device("cpu"), Listener()), parts.encoder


def started(job, dataset, inputs, encoder):
    """The objective, on the job's device, and its steps."""
    device = torch.device(job.cluster.device)
    encoder, batches = encoder.copy_to(device), Batches(job, dataset, inputs)
    objective = Objective(job, Embedder(job, encoder, inputs), batches.stratum_count).to(device)
    return objective, training_steps(objective, create_optimizer(encoder, job.train), batches, job.train, 0)


def without_speed(metrics):
    return {name: value for name, value in metrics.items() if name not in SPEED_METRICS}
