"""Filters, ranks and regressions on time series, `[bars]` each."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

MAX_DIRECT_KERNEL_SIZE = 400
"""Longer kernels are faster by FFT."""


def shift(series: Array, lag: int) -> Array:
    """Delay `series` by `lag` bars, repeating its first value."""
    return np.concatenate([np.full(lag, series[0]), series[: len(series) - lag]])


def convolve(series: Array, kernel: Array) -> Array:
    """Return the causal convolution, `sum(kernel[k] * series[t - k])` at each bar t."""
    if len(kernel) <= MAX_DIRECT_KERNEL_SIZE:
        return np.convolve(series, kernel)[: len(series)]
    size = 1 << (len(series) + len(kernel)).bit_length()
    spectrum = np.fft.rfft(series, size) * np.fft.rfft(kernel, size)
    return np.fft.irfft(spectrum, size)[: len(series)]


def compute_rank_scores(series: Array) -> Array:
    """Return average ranks scaled to mean 0 and variance 1, or zeros for a constant."""
    _, inverse, counts = np.unique(series, return_inverse=True, return_counts=True)
    ranks: Array = (counts.cumsum() - counts / 2)[inverse] - len(series) / 2
    return ranks / (float(ranks.std()) or 1)


def compute_basis(regressors: Iterable[Array]) -> Array:
    """Return an orthonormal basis, `[bars, rank]`, of the demeaned `regressors`."""
    columns = np.column_stack(list(regressors))
    columns -= columns.mean(0)
    columns /= np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    basis: Array = vectors[:, singular_values > 1e-9]
    return basis


def residualize(series: Array, basis: Array) -> Array:
    """Return the least-squares residual of `series` on a constant and `compute_basis`'s result."""
    residual: Array = series - series.mean()
    residual -= basis @ (residual @ basis)
    return residual
