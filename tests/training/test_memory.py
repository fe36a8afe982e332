"""`train.micro_batch_size: auto`."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from fairray import RunError, UserError, override_job
from fairray.cluster.connection import LOOPBACK_INTERFACE
from fairray.training import memory
from fairray.training.embedding import Embedder
from fairray.training.memory import (
    Attempt,
    LiveBytes,
    available_bytes,
    settle_micro_batch_size,
    size_by_trying,
)
from fairray.training.objective import Objective
from tests.support import FROZEN, predictions, train_briefly
from tests.training.gradients import settled_by_two_workers
from tests.training.preparation import prepared

AUTO = "train.micro_batch_size=auto"


@pytest.fixture(scope="module")
def tiny(make_job):
    return prepared(make_job(AUTO, "data.text={image}"))


def embedder_of(case, *overrides):
    job, _, inputs, encoder = case
    return Embedder(override_job(job, overrides), encoder.copy_to(torch.device("cpu")), inputs)


def with_memory(patch, available, cores=1):
    patch.setattr(memory, "available_bytes", lambda: available)
    patch.setattr("joblib.cpu_count", lambda: cores * torch.get_num_threads())


def peak_by_torchs_profiler(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        work()
    events = [each for each in profiled.profiler.kineto_results.events() if each.name() == "[memory]"]
    return np.cumsum([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]).max()


@pytest.mark.parametrize(
    "settings",
    [
        (),
        ("train.activation_checkpointing=true",),
        ("model.train_image=1",),
        # Its frozen layers keep nothing for the backward pass, and yet need the most.
        ("model.name=tiny-timm", "model.train_image=1"),
        ("model={name: ZOO/siglip}",),
    ],
    ids=" ".join,
)
def test_the_bytes_of_a_row_are_those_that_torchs_allocator_gives_out(make_job, zoo, settings):
    trial = Attempt(
        embedder_of(prepared(make_job(*(each.replace("ZOO", str(zoo)) for each in settings)))), 512
    )
    few, many = (peak_by_torchs_profiler(lambda n=n: trial.run(n, slice(1, 2))) for n in (256, 512))
    assert trial.bytes_a_row(1) == pytest.approx((many - few) / 256, rel=0.2)


def test_a_cpu_takes_more_rows_with_more_memory_and_fewer_when_it_shares_it(tiny, monkeypatch):
    trial = Attempt(embedder_of(tiny), 61)
    row = trial.bytes_a_row(0) + trial.bytes_a_row(1)

    def settled(rows, *, sharers=1, cores=1):
        own = trial.other_bytes + rows * row
        needed = memory.CHECKPOINT_COPIES * trial.trained_bytes + sharers * own
        with_memory(monkeypatch, needed / memory.USABLE["cpu"], cores)
        settle_micro_batch_size(embedder := embedder_of(tiny), tiny[0].train)
        return embedder.micro_batch_size

    assert [settled(rows) for rows in (0.5, 5.5, 30, 1000)] == [1, 5, 24, 61 + 2]
    assert settled(30, sharers=4, cores=4) == 24 and settled(30, cores=4) == 1


class Limited(LiveBytes):
    """Runs out of memory as a GPU does."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_dispatch__(self, *arguments, **options):
        results = super().__torch_dispatch__(*arguments, **options)
        if self.history[-1] > self.limit:
            raise torch.OutOfMemoryError
        return results


def test_trying_finds_the_largest_size_that_leaves_room_for_the_rest_of_a_step(make_job, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: None)
    trial = Attempt(embedder_of(prepared(make_job("model.train_text=none"))), 200)
    with LiveBytes() as measured:
        trial.run(100)
    with Limited(max(measured.history) + trial.other_bytes + 10**6):
        assert [size_by_trying(trial, spare) for spare in (10**6, 10**9)] == [96, 1]
    assert size_by_trying(trial, 0) == 200
    monkeypatch.setattr(Embedder, "features", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        size_by_trying(trial, 0)


def test_settling_compiles_nothing_and_leaves_weights_gradients_and_random_numbers(tiny):
    embedder = embedder_of(tiny, "train.compile=true")
    embedder.encoder.image.body.tower.patch_dropout = torch.nn.Dropout(0.5)
    state = torch.get_rng_state()
    with torch.compiler.set_stance("fail_on_recompile"):
        settle_micro_batch_size(embedder, tiny[0].train)
    assert torch.get_rng_state().equal(state) and embedder.encoder.image.body.compiles
    assert all(weight.grad is None for weight in embedder.parameters())
    torch.testing.assert_close(embedder.encoder.state_dict(), tiny[3].state_dict(), rtol=0, atol=0)


def test_a_run_notes_the_size_and_ends_as_with_that_number(make_job, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_largest", lambda most, fits: 16)
    auto, fixed = (
        train_briefly(make_job("train.epochs=1", f"train.micro_batch_size={size}"), tmp_path / size)
        for size in ("auto", "16")
    )
    assert auto.events()[0] == "train.micro_batch_size is auto: a worker takes 16 of its 61 rows at once."
    assert auto.job().train.micro_batch_size == "auto"
    np.testing.assert_array_equal(predictions(auto).score, predictions(fixed).score)
    frozen = train_briefly(make_job("train.epochs=1", AUTO, *FROZEN), tmp_path / "frozen")
    assert frozen.finished and "auto" not in " ".join(frozen.events())


def test_running_out_with_auto_names_a_number(make_job, tmp_path, monkeypatch):
    monkeypatch.setattr(Objective, "forward", lambda *_: torch.empty(2**58))
    with pytest.raises(RunError, match=r"set train\.micro_batch_size: 30, or train\.activation"):
        train_briefly(make_job(AUTO), tmp_path)
    with pytest.raises(UserError, match=r"micro_batch_size: choose a number of rows from 1, or auto$"):
        make_job("train.micro_batch_size=most")


def test_workers_agree_on_the_smallest_size(tiny, tmp_path, monkeypatch):
    torch.save(tiny, tmp_path / "case")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    torch.multiprocessing.set_forkserver_preload(["open_clip"])
    torch.multiprocessing.start_processes(settled_by_two_workers, (tmp_path,), 2, start_method="forkserver")
    assert [(tmp_path / str(rank)).read_text() for rank in (0, 1)] == ["1", "1"]


V1 = ("memory/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_", 2**63 - 4096)
V2 = ("", "memory.max", "memory.current", "", "max")


@pytest.mark.parametrize(("line", "files"), [("4:memory:/job/step", V1), ("0::/job/step", V2)])
def test_the_limit_of_a_container_or_of_a_group_above_counts(tmp_path, monkeypatch, line, files):
    mount, limit, usage, prefix, unlimited = files
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    assert available_bytes(tmp_path) == 5000
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpuset:/\n{line}\n")
    for group, most, left in (("job/step", unlimited, 5000), ("job", 4000, 3300), ("", 2000, 1300)):
        (folder := tmp_path / f"sys/fs/cgroup/{mount}{group}").mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / usage).write_text("1000\n")
        (folder / "memory.stat").write_text(f"{prefix}active_file 100\n{prefix}inactive_file 200\n")
        assert available_bytes(tmp_path) == left
