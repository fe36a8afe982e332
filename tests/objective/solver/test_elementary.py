import numba
import numpy as np
import pytest

from fairray.objective.solver import vectors

SIZES = 10 ** np.random.default_rng(0).uniform(-300, 300, 5000)
SPECIAL = [0, 1, -1, np.nan, np.inf, -np.inf]


@numba.njit
def apply(x):
    return vectors.exp(x), vectors.log(x), vectors.asinh(x)


@pytest.mark.parametrize(
    ("index", "function", "inputs", "tolerance"),
    [
        (0, np.exp, [*np.linspace(-708, 709, 5001), -1e4, 1e4, -1e300, 1e300, *SPECIAL], 1e-15),
        (1, np.log, [*SIZES, *np.linspace(0.5, 2, 5001), 1 + 1e-15, *SPECIAL], 1e-15),
        (2, np.arcsinh, [*SIZES**0.1, *-(SIZES**0.49), *SPECIAL], 1e-10),
    ],
    ids=["exp", "log", "asinh"],
)
def test_it_matches_numpy(index, function, inputs, tolerance):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(apply(np.array(inputs))[index], function(inputs), rtol=tolerance)
