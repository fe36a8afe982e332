import warnings

import numpy as np
import pytest
import torch

from fairray.objective import FairnessPenalty, sinkhorn, sinkhorn_distance
from fairray.objective.distances import DISTANCES
from fairray.objective.solver import device as device_solver
from fairray.training.device import Replayed
from tests.objective import reference
from tests.objective.scores import assert_close, differentiate, draw, findings

pytestmark = pytest.mark.gpu


def on_device(values, **options):
    return torch.tensor(values, device="cuda", **options)


@pytest.mark.parametrize("cost", ["squared", "absolute"])
def test_device_scores_match_the_dense_solution(cost):
    scores, groups = draw("skewed", 256)
    tensor = on_device(scores, requires_grad=True)
    value = FairnessPenalty(1e-4, False, cost=cost)(tensor, on_device(groups))
    value.backward()
    assert value.device == tensor.grad.device == tensor.device
    assert_close((value.item(), tensor.grad.cpu().numpy()), reference.penalty(scores, groups, 1e-4, cost))


@pytest.mark.parametrize("distance", DISTANCES)
def test_the_device_changes_no_bit_of_the_answer(distance):
    (scores, groups), penalty = draw("normal", 4096), FairnessPenalty(distance=distance)
    columns = {"groups": groups, "labels": np.arange(4096) % 2, "weights": 1.0 + np.arange(4096) % 3}
    tensor = on_device(scores, requires_grad=True)
    value = penalty(tensor, **{name: on_device(column) for name, column in columns.items()})
    value.backward()
    expected = differentiate(penalty, scores, **columns)
    assert value.item() == expected[0]
    np.testing.assert_array_equal(tensor.grad.cpu(), expected[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_under_autocast(dtype):
    scores, groups = draw("normal", 256)
    tensor = on_device(scores, dtype=dtype, requires_grad=True)
    with torch.autocast("cuda", dtype):
        value = FairnessPenalty(1e-4, False)(tensor, groups)
    (1024 * value).backward()
    expected = reference.penalty(np.array(tensor.tolist()), groups, 1e-4)
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(expected[0], rel=1e-3)
    assert (
        reference.relative_error(np.array(tensor.grad.tolist()) / 1024, expected[1]) < torch.finfo(dtype).eps
    )


def test_a_list_follows_the_tensor_to_its_device():
    x = on_device([0.0, 1.0], requires_grad=True)
    value = sinkhorn_distance([20, 30], x, epsilon=1e-4)
    value.backward()
    assert value.is_cuda
    assert_close((value.item(), x.grad.tolist()), (310.25, [-10, -14.5]))
    np.testing.assert_allclose(sinkhorn(x, [20, 30], epsilon=1e-4).plan, np.eye(2) / 2, atol=1e-8)


def test_a_step_waits_for_the_device_once():
    scores, groups = draw("normal", 1024)
    tensor, penalty = on_device(scores, dtype=torch.float32, requires_grad=True), FairnessPenalty()
    penalty(tensor, groups).backward()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            penalty(tensor, groups).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(("count", "size"), [(1, 4096), (14, 512)])
def test_a_replayed_graph_gives_the_hosts_answer_for_each_batch_and_owns_up_to_a_nan(count, size):
    solve = Replayed(device_solver.solve)
    options = {"group_count": 7, "label_count": 2, "epsilon": 0.01, "standardize": True, "debiased": True}
    batches = [findings(count, size, seed) for seed in range(3)]
    batches[1][0][0, 5] = np.nan
    answers = [
        solve(*map(on_device, (scores, *vars(cases).values())), **options) for scores, cases in batches
    ]
    assert [bool(answer.converged) for answer in answers] == [True, False, True]
    for batch, answer in zip(batches[::2], answers[::2], strict=True):
        expected = FairnessPenalty().solve_cases(*batch)
        assert_close((answer.shares.cpu(), answer.gradients.cpu()), (expected.shares, expected.gradients))
