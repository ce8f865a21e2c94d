"""Confidence intervals over seeds."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

FloatArray = NDArray[np.float64]


class Interval(NamedTuple):
    mean: FloatArray
    low: FloatArray
    high: FloatArray


def compute_mean_interval(values: ArrayLike) -> Interval:
    """Return the mean over the last axis with its 95% Student's t interval, NaN for one value."""
    samples = np.atleast_1d(np.asarray(values, dtype=float))
    mean, count = samples.mean(-1), samples.shape[-1]
    standard_error = samples.std(-1, ddof=1) / math.sqrt(count) if count > 1 else math.nan
    half_width = stdtrit(count - 1, 0.975) * standard_error
    return Interval(mean, mean - half_width, mean + half_width)
