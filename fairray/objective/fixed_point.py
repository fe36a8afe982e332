"""The symmetric Sinkhorn iteration, which transports a measure onto itself under either cost."""

from collections.abc import Callable

import numpy as np

from fairray.objective.problem import Floats

MAX_STEPS = 200
# The kernel is positive definite, so the Jacobian's eigenvalues lie between 1 and 2. These are Polyak's
# step and momentum for that range, with which the error falls sixfold a step.
STEP = 4 / (1 + 2**0.5) ** 2
MOMENTUM = ((2**0.5 - 1) / (2**0.5 + 1)) ** 2


def balance(
    apply_kernel: Callable[[Floats], Floats], weights: Floats, tolerance: float
) -> tuple[Floats, Floats, Floats, bool]:
    """Solve `f = -log K(p exp(f))`; then `W(P, P) = 2 sum p f`, in units of epsilon.

    Returns f, the charges `p exp(f)`, their image under K, and whether the logarithm of every point's
    marginal is within `tolerance`.
    """
    potential, velocity = -0.5 * np.log(apply_kernel(weights)), np.zeros(len(weights))
    for _ in range(MAX_STEPS):
        potential += velocity
        charges = weights * np.exp(potential)
        sums = apply_kernel(charges)
        residual = potential + np.log(sums)
        converged = bool(np.abs(residual).max() < tolerance)
        if converged:
            break
        velocity = MOMENTUM * velocity - STEP * residual
    # Half the residual makes the value's error second order.
    return potential - residual / 2, charges, sums, converged
