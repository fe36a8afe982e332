"""A GPU's way through a step, taken on the CPU."""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fairray import RunError, override_job
from fairray.objective.solver import device, iteration
from fairray.training import penalty
from fairray.training.device import HostCopy
from tests.support import FROZEN, train_briefly
from tests.training.gradients import step_gradients
from tests.training.preparation import prepared, started

EVERY_TERM = (
    *("fairness.score=decision", "fairness.given_label=true", "fairness.attributes={clinic: 1, sex: 0.3}"),
    *("train.label_loss=3", "train.group_dro=0.1", "model.dropout=0.2"),
)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(penalty, "SOLVING_DEVICES", ("cpu",))


@pytest.fixture(scope="module")
def tiny(make_job):
    return prepared(make_job("train.epochs=1", "fairness.lambda=30"))


def changed(case, *overrides):
    return override_job(case[0], overrides), *case[1:]


@contextmanager
def reads_of_tensors():
    """Lists whatever brings a tensor's values, or a shape that depends on them, into Python."""
    reads, thread = [], threading.current_thread()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            if operation is torch.ops.aten.index.Tensor:
                depends = any(index is not None and index.dtype == torch.bool for index in arguments[1])
            else:
                depends = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
                    *operation.tags
                }
            reads.extend([operation] * bool(depends))
            return operation(*arguments, **options or {})

    class OneHotAsOnAGpu(TorchFunctionMode):
        """Only on a CPU does it look at its input's range."""

        def __torch_function__(self, function, types, arguments=(), options=None):
            if function is not torch.nn.functional.one_hot or len(arguments) < 2:
                return function(*arguments, **options or {})
            with _disable_current_modes():
                return function(*arguments)

    def noted(method):
        def call(*arguments, **options):
            reads.extend([method] * (threading.current_thread() is thread))
            return method(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, Operations(), OneHotAsOnAGpu():
        for name in ("numpy", "tolist", "cpu"):
            patch.setattr(torch.Tensor, name, noted(getattr(torch.Tensor, name)))
        patch.setattr(HostCopy, "tensor", noted(HostCopy.tensor))
        yield reads


@pytest.mark.parametrize(
    "settings",
    [
        ("fairness.score=pair",),
        (*EVERY_TERM, "train.precision=float16", "train.micro_batch_size=16", "train.augment=true"),
        (*FROZEN, "fairness.lambda=0"),
        ("model={name: ZOO/siglip}", "train.precision=bfloat16"),
    ],
    ids=["published", "every term", "frozen control", "siglip"],
)
def test_a_step_reads_nothing_back(make_job, zoo, settings):
    steps = started(*prepared(make_job(*(each.replace("ZOO", str(zoo)) for each in settings))))[1]
    next(steps)
    with reads_of_tensors() as reads:
        step = next(steps)
        assert not reads
        assert step.metrics["penalty"] > 0 and reads


@pytest.mark.parametrize(
    "setting", ["fairness.solver=host", "fairness.cost=absolute", "fairness.distance=kl"]
)
def test_the_host_solves_what_the_device_cannot_or_is_not_to(tiny, setting):
    steps = started(*changed(tiny, setting))[1]
    with reads_of_tensors() as reads:
        next(steps)
    assert reads


def test_a_batch_too_large_for_the_device_goes_to_the_host(tiny, monkeypatch):
    monkeypatch.setattr(penalty, "MAX_DEVICE_ENTRIES", tiny[0].train.batch_size ** 2 - 1)
    monkeypatch.setattr(device, "solve_cross", None)
    assert next(started(*tiny)[1]).penalty.value > 0


@pytest.mark.parametrize(
    "settings",
    [
        ("fairness.score=pair",),
        EVERY_TERM,
        ("fairness.scope=shard", "cluster.workers=3", "fairness.attributes={sex: 2, clinic: 1}"),
    ],
    ids=["published", "every term", "shards"],
)
def test_the_device_gives_the_hosts_gradient_and_distances(tiny, settings):
    cases = [changed(tiny, *settings, f"fairness.solver={solver}") for solver in ("fast", "host")]
    found, expected = (torch.cat([of.flatten() for of in step_gradients(*case).values()]) for case in cases)
    assert 0 < (found - expected).norm() < 1e-4 * expected.norm()
    there, host = (next(started(*case)[1]).penalty for case in cases)
    assert there.value == pytest.approx(host.value, rel=1e-4) and there.converged
    assert there.distances == {name: pytest.approx(of, rel=1e-3) for name, of in host.distances.items()}


@pytest.fixture
def slow_device(monkeypatch):
    monkeypatch.setattr(HostCopy, "has_arrived", lambda _: False)


def test_steps_read_late_are_all_recorded_and_an_unconverged_one_counted(
    make_job, tmp_path, slow_device, monkeypatch
):
    monkeypatch.setattr(iteration, "CROSS_STEPS", 0)
    run = train_briefly(make_job("train.epochs=2", "checkpoints.steps=3"), tmp_path)
    assert [entry.step for entry in run.history()] == [1, 2, 3, 4, 4, 5, 6, 7, 8, 8]
    assert run.summary().unconverged_steps == 8


@pytest.mark.parametrize(
    ("every", "kept"), [(2, "of step 2 is kept"), (3, "No checkpoint"), (9, "No checkpoint")]
)
def test_a_step_that_is_not_finite_is_never_saved(make_job, tmp_path, slow_device, monkeypatch, every, kept):
    factors, solve = iter([1, 1, torch.nan, 1]), device.solve
    monkeypatch.setattr(
        device, "solve", lambda scores, *of, **rest: solve(scores * next(factors), *of, **rest)
    )
    with pytest.raises(RunError, match=f"after step 2: .* not finite.*{kept}"):
        train_briefly(make_job(f"checkpoints.steps={every}"), tmp_path)
