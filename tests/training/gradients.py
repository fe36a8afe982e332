"""One step's gradients in float64, in this process or in a group of workers."""

import torch
import torch.distributed as dist

from fairray.training.batches import Batches
from fairray.training.embedding import Embedder
from fairray.training.loop import under_ddp
from fairray.training.loss import Objective


def step_gradients(job, dataset, inputs, encoder):
    encoder = encoder.copy_to(torch.device("cpu")).double()
    batches = Batches(job, dataset, inputs)
    model = under_ddp(Objective(job, Embedder(job, encoder, inputs), batches.stratum_count).train())
    model(batches.at(1)).total.backward()
    return {name: parameter.grad for name, parameter in encoder.trainable().items()}


def in_groups_of_three_two_and_one(rank, folder):
    torch.set_num_threads(1)
    cases = torch.load(folder / "cases", weights_only=False)
    for workers in range(3, rank, -1):
        dist.init_process_group(
            "gloo", init_method=f"file://{folder}/meet-{workers}", rank=rank, world_size=workers
        )
        torch.save(
            {name: step_gradients(*case) for name, case in cases.items()}, folder / f"{workers}-{rank}"
        )
        dist.destroy_process_group()
