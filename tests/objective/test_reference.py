import numpy as np
import ot
import pytest

from tests.objective import reference


@pytest.mark.parametrize("cost", ["squared", "absolute"])
@pytest.mark.parametrize("is_self", [False, True])
def test_the_dense_reference_agrees_with_pot(cost, is_self):
    random = np.random.default_rng(0)
    x, p = random.normal(size=30), random.dirichlet(np.ones(30))
    y, q = (x, p) if is_self else (random.normal(size=20), random.dirichlet(np.ones(20)))
    costs = (x[:, None] - y) ** 2 / 2 if cost == "squared" else np.abs(x[:, None] - y)
    expected = ot.sinkhorn(p, q, costs, 0.2, numItermax=100_000, stopThr=1e-12)

    value, _, _, plan = reference.transport(x, p, y, q, 0.2, cost)

    np.testing.assert_allclose(plan, expected, atol=1e-9)
    assert value == pytest.approx(
        (expected * (costs + 0.2 * np.log(expected / np.outer(p, q)))).sum(), rel=1e-8
    )
