"""exp and log without a call or a branch, so that a loop over them is vectorised, as one over libm's is not.

The ranges are reduced as in Cody and Waite, Software Manual for the Elementary Functions (1980).
"""

import math

import numpy as np

from fairray.objective.compiler import compilable

# log 2 in two parts, of which the first times any exponent is exact.
LOG_2_HIGH, LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this rounds a number to a whole one, and leaves that in the lowest bits of the sum.
ROUNDER = 1.5 * 2.0**52
EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
ATANH_SERIES = tuple(1 / power for power in range(21, 0, -2))
ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))


@compilable
def exp(x: float) -> float:
    """`2^k exp(r)` for `x = k log 2 + r`. It is 0 below -708, and infinite above 709."""
    rounded = x * (1 / math.log(2)) + ROUNDER
    k = rounded - ROUNDER
    r, series = x - k * LOG_2_HIGH - k * LOG_2_LOW, 0.0
    for coefficient in EXP_SERIES:
        series = series * r + coefficient
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    return 0.0 if x < -708 else math.inf if x > 709 else series * power


@compilable
def log(x: float) -> float:
    """`k log 2 + 2 atanh((m - 1) / (m + 1))` for `x = 2^k m`. A subnormal number counts as 0."""
    bits = np.float64(x).view(np.int64)
    k = (bits - ROOT_HALF_BITS) >> 52
    m = np.int64(bits - (k << 52)).view(np.float64)
    s, series = (m - 1) / (m + 1), 0.0
    for coefficient in ATANH_SERIES:
        series = series * (s * s) + coefficient
    result = np.int32(k) * math.log(2) + 2 * s * series
    return math.nan if x < 0 else -math.inf if x < 2.0**-1022 else result if x < math.inf else x


@compilable
def asinh(x: float) -> float:
    """Within 1e-10 of its value, for `|x| < 1e150`."""
    return x if abs(x) < 1e-5 else math.copysign(log(abs(x) + math.sqrt(x * x + 1)), x)
