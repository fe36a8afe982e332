"""The table in docs/method.md: a property test for each yes in it, and a counterexample for each no."""

import re
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairray.objective import kl_distance, mmd_distance, sinkhorn_distance, wasserstein_distance

ROUNDING = 1e-9
AXIOMS = ("non-negativity", "identity", "symmetry", "triangle")


def root_mmd(x, y, kernel):
    return mmd_distance(x, y, bandwidth=1, kernel=kernel).sqrt()


DISTANCES = {
    "Raw Sinkhorn, squared cost": partial(sinkhorn_distance, epsilon=1, debiased=False),
    "Raw Sinkhorn, absolute cost": partial(sinkhorn_distance, epsilon=1, debiased=False, cost="absolute"),
    "Debiased Sinkhorn, squared cost": partial(sinkhorn_distance, epsilon=1),
    "Debiased Sinkhorn, absolute cost": partial(sinkhorn_distance, epsilon=1, cost="absolute"),
    "Wasserstein W1": wasserstein_distance,
    "KL": partial(kl_distance, bandwidth=1),
    "Squared MMD, Gaussian": partial(mmd_distance, bandwidth=1),
    "Squared MMD, Laplacian": partial(mmd_distance, bandwidth=1, kernel="laplacian"),
    "MMD, Gaussian": partial(root_mmd, kernel="gaussian"),
    "MMD, Laplacian": partial(root_mmd, kernel="laplacian"),
}
LINE, MIXTURE = ([0], [1], [2]), ([0], [0, 1], [1])
COUNTEREXAMPLES = {
    ("Raw Sinkhorn, squared cost", "identity"): ([0, 1], [0, 1], [0]),
    ("Raw Sinkhorn, absolute cost", "identity"): ([0, 1], [0, 1], [0]),
    ("Raw Sinkhorn, squared cost", "triangle"): LINE,
    ("Debiased Sinkhorn, squared cost", "triangle"): LINE,
    ("Debiased Sinkhorn, absolute cost", "triangle"): MIXTURE,
    ("KL", "symmetry"): ([0], [0, 3], [0]),
    ("KL", "triangle"): LINE,
    ("Squared MMD, Gaussian", "triangle"): MIXTURE,
    ("Squared MMD, Laplacian", "triangle"): MIXTURE,
}
PROPERTIES = [(name, axiom) for name in DISTANCES for axiom in AXIOMS if (name, axiom) not in COUNTEREXAMPLES]
# On a grid, so that ties are common and distinct distributions differ by more than rounding.
samples = st.lists(st.integers(-8, 8).map(lambda value: value / 2), min_size=1, max_size=6)


def holds(axiom, distance, x, y, z):
    match axiom:
        case "non-negativity":
            return distance(x, y) >= -ROUNDING
        case "identity":
            is_same = sorted(x * len(y)) == sorted(y * len(x))
            return distance(x, 2 * x[::-1]) <= ROUNDING and (distance(x, y) <= ROUNDING) == is_same
        case "symmetry":
            return abs(distance(x, y) - distance(y, x)) <= ROUNDING
    return distance(x, z) <= distance(x, y) + distance(y, z) + ROUNDING


@pytest.mark.parametrize(("name", "axiom"), PROPERTIES)
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(samples, samples, samples)
def test_an_axiom_holds(name, axiom, x, y, z):
    assert holds(axiom, DISTANCES[name], x, y, z)


@pytest.mark.parametrize(("name", "axiom"), COUNTEREXAMPLES)
def test_a_counterexample_breaks_an_axiom(name, axiom):
    assert not holds(axiom, DISTANCES[name], *COUNTEREXAMPLES[name, axiom])


def test_the_documented_table_is_the_tested_one():
    page = (Path(__file__).parents[2] / "docs/method.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \|" + r" (yes|no)\b[^|]*\|" * 4 + "$", page, re.MULTILINE)
    expected = [
        (name, *("no" if (name, axiom) in COUNTEREXAMPLES else "yes" for axiom in AXIOMS))
        for name in DISTANCES
    ]
    assert rows == expected
