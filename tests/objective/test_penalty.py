import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from fairray.objective import (
    FairnessPenalty,
    kl_distance,
    mmd_distance,
    sinkhorn_distance,
    wasserstein_distance,
)
from tests.objective import reference
from tests.objective.scores import assert_close, differentiate, draw

pytestmark = pytest.mark.filterwarnings("error")
VARIANTS = {
    "squared": ({}, partial(sinkhorn_distance, epsilon=0.01)),
    "raw": ({"debiased": False}, partial(sinkhorn_distance, epsilon=0.01, debiased=False)),
    "absolute": ({"cost": "absolute"}, partial(sinkhorn_distance, epsilon=0.01, cost="absolute")),
    "pot": ({"solver": "pot"}, partial(sinkhorn_distance, epsilon=0.01)),
    "wasserstein": ({"distance": "wasserstein"}, wasserstein_distance),
    "kl": ({"distance": "kl"}, partial(kl_distance, bandwidth=0.5)),
    "mmd_gaussian": ({"distance": "mmd_gaussian"}, partial(mmd_distance, bandwidth=0.5)),
    "mmd_laplacian": (
        {"distance": "mmd_laplacian"},
        partial(mmd_distance, bandwidth=0.5, kernel="laplacian"),
    ),
}
each_variant = pytest.mark.parametrize("variant", VARIANTS)


@pytest.fixture
def batch():
    """Rows with unknown groups and labels, zero weights, and a group that one label lacks."""
    random = np.random.default_rng(0)
    groups, labels = random.choice([-1, 0, 3, 7], 120), random.choice([-1, 0, 2], 120, p=[0.1, 0.5, 0.4])
    labels[groups == 7] = 2
    weights = random.random(120) * (random.random(120) > 0.1)
    return random.normal(0.3, 0.03, 120), {"groups": groups, "labels": labels, "weights": weights}


@each_variant
def test_it_sums_over_groups_and_averages_over_labels(batch, variant):
    (scores, columns), (options, distance) = batch, VARIANTS[variant]
    groups, labels, weights = columns.values()

    def spelled_out(scores):
        masses = torch.tensor(weights / weights.sum())
        scores = scores - masses @ scores
        scores = scores / (masses @ scores**2).sqrt()
        cells = [(labels == label, groups == group) for label in (0, 2) for group in (0, 3, 7)]
        return sum(
            distance(
                scores[rows],
                scores[rows & members],
                x_weights=weights[rows],
                y_weights=weights[rows & members],
            )
            / 2
            for rows, members in cells
            if (rows & members).any()
        )

    assert_close(
        differentiate(FairnessPenalty(**options), scores, **columns), differentiate(spelled_out, scores)
    )


@each_variant
def test_the_gradient_matches_finite_differences(batch, variant):
    scores, columns = batch
    penalty = partial(FairnessPenalty(**VARIANTS[variant][0]), **columns)
    directions = np.random.default_rng(1).normal(size=(6, len(scores)))
    expected = [
        (penalty(scores + 1e-7 * way) - penalty(scores - 1e-7 * way)).item() / 2e-7 for way in directions
    ]
    assert reference.relative_error(directions @ differentiate(penalty, scores)[1], expected) < 1e-3


@each_variant
def test_the_order_of_rows_does_not_matter(variant):
    (scores, groups), order = draw("half-tied", 100), np.random.default_rng(0).permutation(100)
    penalty = FairnessPenalty(**VARIANTS[variant][0])
    value, gradient = differentiate(penalty, scores, groups=groups)
    assert_close(differentiate(penalty, scores[order], groups=groups[order]), (value, gradient[order]), 1e-6)


@each_variant
@pytest.mark.parametrize("standardize", [True, False])
def test_equal_scores_give_zero_and_a_zero_gradient(variant, standardize):
    penalty = FairnessPenalty(standardize=standardize, **VARIANTS[variant][0])
    assert_close(differentiate(penalty, np.full(7, 0.1), groups=[0, 0, 0, 1, 1, 2, 2]), (0, np.zeros(7)))


def test_standardising_ignores_shift_and_scale():
    scores, groups = draw("skewed", 100)
    assert FairnessPenalty()(1e-6 * scores + 5, groups).item() == pytest.approx(
        FairnessPenalty()(scores, groups).item()
    )


@pytest.mark.parametrize("cost", ["squared", "absolute"])
def test_a_group_of_one(cost):
    scores, groups = draw("normal", 100)[0], np.arange(100) == 17
    found = differentiate(FairnessPenalty(1e-4, False, cost=cost), scores, groups=groups)
    assert_close(found, reference.penalty(scores, groups, 1e-4, cost))


def test_a_weight_of_two_is_a_repeated_row():
    (scores, groups), repeats = draw("normal", 50), np.arange(50) % 3
    expected = FairnessPenalty()(scores.repeat(repeats), groups.repeat(repeats))
    assert FairnessPenalty()(scores, groups, weights=repeats).item() == pytest.approx(
        expected.item(), rel=1e-9
    )


def test_measure_names_the_groups_that_are_present():
    groups = ["b", "a", None, "b", "weightless", "a"]
    result = FairnessPenalty(standardize=False, distance="wasserstein").measure(
        [0, 1, 2, 3, 4, 1], groups, weights=[1, 1, 1, 1, 0, 0]
    )
    assert result.by_group == pytest.approx({"a": 1.0, "b": 0.5})
    assert result.total.item() == pytest.approx(1.5)
    assert result.converged


def test_integer_groups_keep_their_codes(batch):
    scores, columns = batch
    assert list(FairnessPenalty().measure(scores, torch.tensor(columns["groups"])).by_group) == [0, 3, 7]


@pytest.mark.parametrize(
    "columns", [{"groups": [-1, -1]}, {"groups": [4, 4]}, {"groups": [0, 1], "labels": [-1, -1]}]
)
def test_nothing_to_compare_gives_a_zero_that_can_be_differentiated(columns):
    assert_close(differentiate(FairnessPenalty(), [0.1, 0.2], **columns), (0, [0, 0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_result_is_at_least_float32_under_autocast(dtype):
    scores, groups = draw("normal", 100)
    tensor = torch.tensor(scores, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu"):
        value = FairnessPenalty()(tensor, groups)
    value.backward()
    assert value.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    expected = differentiate(FairnessPenalty(), tensor.tolist(), groups=groups)
    assert value.item() == pytest.approx(expected[0], rel=1e-6)
    assert reference.relative_error(tensor.grad.double(), expected[1]) < torch.finfo(dtype).eps


def test_a_second_derivative_is_refused():
    scores = torch.tensor([0.0, 1, 3], requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(FairnessPenalty()(scores, [0, 0, 1]), scores, create_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [], "groups": []}, "scores is empty"),
        ({"scores": [0, np.nan]}, "scores holds NaN"),
        ({"scores": np.eye(2)}, r"scores must have shape \(rows,\)"),
        ({"groups": [0]}, r"groups must have shape \(2,\)"),
        ({"groups": [0.5, 1]}, "groups must be all integers"),
        ({"groups": ["a", np.nan]}, "groups must be all integers"),
        ({"labels": torch.ones(2)}, "labels must be integers or strings"),
        ({"weights": [1, -1]}, "weights must not be negative"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        FairnessPenalty()(**{"scores": [0, 1], "groups": [0, 1]} | change)


@pytest.mark.parametrize("options", [{"epsilon": 0}, {"distance": "cosine"}, {"bandwidth": -1}])
def test_bad_options_are_refused_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FairnessPenalty(**options)


def test_the_documented_loop_closes_the_gap():
    page = (Path(__file__).parents[2] / "docs/solver.md").read_text(encoding="utf-8")
    names = {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    scores, groups = names["scores"].detach(), names["groups"]
    # Without the penalty the fit would keep the targets' gap of 1.
    assert abs(scores[groups == 1].mean() - scores[groups == 0].mean()) < 0.3
    assert torch.corrcoef(torch.stack([scores, names["targets"]]))[0, 1] > 0.8


@pytest.mark.slow  # A new process imports torch.
def test_the_fast_solver_does_not_import_pot():
    program = (
        "import sys; from fairray.objective import FairnessPenalty;"
        "FairnessPenalty()([0, 1, 3], [0, 0, 1]); assert 'ot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
