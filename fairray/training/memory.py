"""How many rows a tower can take at once: `train.micro_batch_size: auto`, and advice when memory runs out."""

import gc
import math
import socket
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import sub
from pathlib import Path
from typing import Any, TypeVar

import joblib
import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fairray.config.training import Train
from fairray.errors import RunError
from fairray.objective import distributed
from fairray.training.embedding import Embedder
from fairray.training.inputs import CachedFeatures, HiddenStates, Tokens

T = TypeVar("T")
# The share of the free memory to use. The rest is for the tiles of the loss, and an allocator's waste.
USABLE = {"cuda": 0.9, "cpu": 0.7}
# Copies of the trained weights: gradients, and AdamW's two moments. DDP holds its buckets twice while it
# reorders them. A checkpoint copies weights and moments to the host, and then serialises them.
COPIES, DDP_COPIES, CHECKPOINT_COPIES = 3, 2, 6
# Copies of a shard's inputs: this step's, the next step's, and one that is augmented or being read.
INPUT_COPIES = 3
# For each row of the global batch: six copies of two embeddings, as wide as any model's.
GATHERED_BYTES = 6 * 2 * 1536 * 4
# For each controller that /proc/self/cgroup names: its folder, limit, usage, and the prefix in memory.stat.
CGROUPS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def settle_micro_batch_size(embedder: Embedder, settings: Train) -> str | None:
    """For `auto`, give `embedder` the largest size that fits every worker, and return a line for the log.

    Every worker calls it, before the optimizer has a state. Weights and random numbers stay as they were.
    """
    if settings.micro_batch_size != "auto" or not (trial := Attempt(embedder, settings.batch_size)).towers:
        return None
    # First, so that all have loaded their weights, and NCCL has taken its buffers.
    hosts = _from_every_worker(socket.gethostname())
    if trial.device.type == "cuda":
        torch.cuda.empty_cache()
        size = size_by_trying(trial, int((1 - USABLE["cuda"]) * torch.cuda.mem_get_info(trial.device)[0]))
        torch.cuda.reset_peak_memory_stats(trial.device)
    else:
        # Other runs may have the other cores, and then need their share of the memory.
        sharers = max(hosts.count(socket.gethostname()), joblib.cpu_count() // torch.get_num_threads())
        size = size_by_estimate(trial, int(USABLE["cpu"] * available_bytes()), sharers)
    sizes = _from_every_worker(size)
    embedder.micro_batch_size = min(sizes)
    whole = f"all {trial.rows:,}" if min(sizes) >= trial.rows else f"{min(sizes):,} of its {trial.rows:,}"
    return f"train.micro_batch_size is auto: a worker takes {whole} rows at once."


class Attempt:
    """The towers' forward and backward passes on one micro-batch of the longest texts, on this worker alone.

    They are not compiled, since each size would be compiled anew.
    """

    def __init__(self, embedder: Embedder, batch_size: int) -> None:
        encoder, inputs = embedder.encoder, embedder.inputs
        self._embedder, self.device = embedder, encoder.log_scale.device
        self.rows = math.ceil(batch_size / distributed.worker_count())
        # Each tower that trains, one row of its inputs, and the most rows that a step gives it.
        self.towers = []
        texts = inputs.texts.source if isinstance(inputs.texts, HiddenStates) else inputs.texts
        if isinstance(texts, Tokens):
            longest, count = inputs.texts(texts.lengths.argmax(0, keepdims=True)), len(texts.lengths)
            self.towers.append((encoder.text, longest, min(count, self.rows + len(inputs.prompt_ids))))
        if not isinstance(inputs.images, CachedFeatures):
            image = torch.from_numpy(inputs.images.read(np.array([0])))
            self.towers.append((encoder.image, image, self.rows))
        self.most = max([self.rows, *(count for *_, count in self.towers)])
        self.trained_bytes = sum(weight.nbytes for weight in encoder.trainable().values())
        # What a step holds beside the towers' activations.
        self.other_bytes = (
            self.trained_bytes * (COPIES + DDP_COPIES * (distributed.worker_count() > 1))
            + INPUT_COPIES * sum(row.nbytes * count for _, row, count in self.towers)
            + GATHERED_BYTES * batch_size
        )

    def run(self, size: int, towers: slice = slice(None)) -> None:
        embedder = self._embedder.train()
        compiling = [tower.body for tower, *_ in self.towers if tower.body and tower.body.compiles]
        try:
            for body in compiling:
                body.compiles = False
            with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
                sums = [
                    embedder.features(tower, row.repeat_interleave(min(size, count), dim=0)).sum()
                    for tower, row, count in self.towers[towers]
                ]
                torch.stack(sums).sum().backward()
        finally:
            embedder.zero_grad()
            for body in compiling:
                body.compiles = True

    def bytes_a_row(self, tower: int) -> int:
        """The most that a third row adds at any moment, which leaves out the weights and their gradients."""
        with LiveBytes() as two:
            self.run(2, slice(tower, tower + 1))
        with LiveBytes() as three:
            self.run(3, slice(tower, tower + 1))
        return max(map(sub, three.history, two.history))


def size_by_trying(trial: Attempt, spare_bytes: int) -> int:
    """The largest size that runs, for a GPU, where running out is an error that can be caught."""

    def fits(size: int) -> bool:
        try:
            ballast = torch.empty(trial.other_bytes + spare_bytes, dtype=torch.uint8, device=trial.device)
            trial.run(size)
            del ballast
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def fits_afresh(size: int) -> bool:
        found = fits(size)
        # Only now are the error, and the tensors in its frames, let go.
        gc.collect()
        torch.cuda.empty_cache()
        return found

    # One row first, so that cuBLAS and cuDNN take their own memory while there is some.
    return _largest(trial.most, fits_afresh) if fits_afresh(1) else 1


def size_by_estimate(trial: Attempt, usable_bytes: int, sharers: int) -> int:
    """The largest size that should fit, for a CPU, where a worker that tried too many would be killed."""
    room = (usable_bytes - CHECKPOINT_COPIES * trial.trained_bytes) / sharers - trial.other_bytes
    towers = [(trial.bytes_a_row(number), count) for number, (*_, count) in enumerate(trial.towers)]
    return _largest(trial.most, lambda size: sum(each * min(size, count) for each, count in towers) <= room)


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest is the fastest, since one micro-batch is not computed again. It is 1 if none fits."""
    if fits(most):
        return most
    sizes = [size for size in range(1, most) if size < 16 or not size % 8]
    return sizes[max(bisect_left(sizes, True, key=lambda size: not fits(size)) - 1, 0)] if sizes else 1


class LiveBytes(TorchDispatchMode):
    """After each of torch's operations, the bytes of all results that are still held."""

    def __init__(self) -> None:
        super().__init__()
        self.history: list[int] = []
        self._held: dict[int, int] = {}

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        results = function(*arguments, **(options or {}))
        storages = [each.untyped_storage() for each in tree_leaves(results) if isinstance(each, Tensor)]
        for storage in storages:
            if id(storage) not in self._held:
                self._held[id(storage)] = storage.nbytes()
                weakref.finalize(storage, partial(self._held.pop, id(storage)))
        # oneDNN copies a convolution's input into a layout of its own, and then its output back.
        is_convolution = "convolution" in str(function)
        copied = max(arguments[0].nbytes, *(each.nbytes() for each in storages)) if is_convolution else 0
        self.history.append(sum(self._held.values()) + copied)
        return results


def available_bytes(root: Path = Path("/")) -> int:
    """The host's available memory, or what is left under the limit of a container or a Slurm job."""
    rooms = [psutil.virtual_memory().available]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in CGROUPS:
            continue
        mount, limit, usage, prefix = CGROUPS[controller]
        own = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents)):
            # A container sees only some of these groups, and one without a limit says `max`.
            with suppress(OSError, ValueError, KeyError):
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # Usage includes the system's cache of files, which it gives up on demand.
                files = sum(int(counts[f"{prefix}{state}_file"]) for state in ("active", "inactive"))
                rooms.append(int((folder / limit).read_text()) - int((folder / usage).read_text()) + files)
    return min(rooms)


def _from_every_worker(value: T) -> list[T]:
    values = [value] * distributed.worker_count()
    if len(values) > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def is_out_of_memory(error: Exception) -> bool:
    """torch has an error class for its allocator on a GPU, but only words for the host's and for CUDA's."""
    words = ("allocate memory", "out of memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(map(str(error).__contains__, words))


@contextmanager
def naming_the_memory_settings(embedder: Embedder, settings: Train) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        rows = math.ceil(settings.batch_size / distributed.worker_count())
        rows = min(rows, embedder.micro_batch_size or rows)
        or_auto = " or auto" * (settings.micro_batch_size != "auto")
        fixes = [f"train.micro_batch_size: {rows // 2}{or_auto}"] * (rows > 1)
        fixes += ["train.activation_checkpointing: true"] * (not settings.activation_checkpointing)
        advice = f"set {', or '.join(fixes)}, and the same command resumes the run" if fixes else ""
        raise RunError(
            f"out of memory with {rows:,} rows at a time on a worker; "
            f"{advice or 'train fewer blocks (model.train_image, model.train_text), or a smaller model'}"
        ) from None
