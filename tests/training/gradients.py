"""One step's gradients in float64, in this process or in a group of workers."""

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from fairray.objective import distributed, losses
from fairray.training import memory
from fairray.training.batches import Batches
from fairray.training.embedding import Embedder
from fairray.training.loop import under_ddp
from fairray.training.objective import Objective


def spread_of_clinics(images, texts, labels, groups):
    return sum(
        images[groups["clinic"] == code].mean(dim=0).square().sum() for code in groups["clinic"].unique()
    )


def step_gradients(*case):
    return loss_and_gradients(*case)[1]


def loss_and_gradients(job, dataset, inputs, encoder):
    encoder = encoder.copy_to(torch.device("cpu")).double()
    batches, averaged = Batches(job, dataset, inputs), []
    model = under_ddp(Objective(job, Embedder(job, encoder, inputs), batches.stratum_count).train())

    def count_and_average(state, bucket):
        averaged.append(bucket.buffer().numel())
        return allreduce_hook(state, bucket)

    if distributed.worker_count() > 1:
        model.register_comm_hook(None, count_and_average)
    (loss := model(batches.at(1)).total).backward()
    gradients = {name: parameter.grad for name, parameter in encoder.trainable().items()}
    if distributed.worker_count() > 1:
        assert sum(averaged) == sum(map(torch.numel, gradients.values())), "not one sync a step"
    return loss.item(), gradients


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys() and "log_scale" in expected
    for name, gradient in expected.items():
        # The floor is for gradients that are zero but for rounding, such as that of attention's key bias.
        assert (found[name] - gradient).norm() <= 1e-6 * gradient.norm() + 1e-13, name


def in_groups_of_three_two_and_one(rank, folder):
    torch.set_num_threads(1)
    losses.TILE_ENTRIES["cpu"] = 500
    cases = torch.load(folder / "cases", weights_only=False)
    for workers in range(3, rank, -1):
        dist.init_process_group(
            "gloo", init_method=f"file://{folder}/meet-{workers}", rank=rank, world_size=workers
        )
        steps = {name: loss_and_gradients(*case) for name, case in cases.items()}
        torch.save({name: step[0] for name, step in steps.items()}, folder / f"loss-{workers}-{rank}")
        torch.save({name: step[1] for name, step in steps.items()}, folder / f"{workers}-{rank}")
        dist.destroy_process_group()


def settled_by_two_workers(rank, folder):
    """Only the second is short of memory."""
    job, _, inputs, encoder = torch.load(folder / "case", weights_only=False)
    memory.available_bytes = lambda: (10**15, 0)[rank]
    dist.init_process_group("gloo", init_method=f"file://{folder}/meet", rank=rank, world_size=2)
    memory.settle_micro_batch_size(embedder := Embedder(job, encoder, inputs), job.train)
    (folder / str(rank)).write_text(str(embedder.micro_batch_size))
    dist.destroy_process_group()
