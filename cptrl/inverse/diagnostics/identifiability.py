"""Covariance and identifiability of parameters, from the Fisher information."""

import torch
from torch import Tensor

_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-12, 1e-7
_MAX_NULL_SPACE_LOADING = 1e-4
_MAX_STANDARD_ERROR = 4.0  # in a logarithm: the 95% interval then spans a factor of six million


def compute_covariance(
    information: Tensor, score_covariance: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute I⁻¹, or the sandwich I⁻¹ `score_covariance` I⁻¹. Both are `[..., size, size]`.

    Returns:
        The covariance within the range of I, and a mask of unidentified parameters, `[..., size]`.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(information)
    null_space_mask = eigenvalues < _compute_tolerance(eigenvalues)
    divisors = eigenvalues.masked_fill(null_space_mask, torch.inf).unsqueeze(-2)
    covariance = eigenvectors / divisors @ eigenvectors.mT
    if score_covariance is not None:
        covariance = covariance @ score_covariance @ covariance
    # A parameter is unidentified if its null-space loading is not negligible beside its variance.
    loadings = (eigenvectors**2 * null_space_mask.unsqueeze(-2)).sum(-1)
    max_loadings = _MAX_NULL_SPACE_LOADING * (100 * covariance.diagonal(0, -2, -1)).clamp(max=1)
    return covariance, (loadings > max_loadings) | detect_large_variance(covariance)


def detect_large_variance(covariance: Tensor) -> Tensor:
    """Flag the parameters whose standard error is too large to report, `[..., size]`."""
    return covariance.diagonal(0, -2, -1) > _MAX_STANDARD_ERROR**2


def detect_inert_parameters(information: Tensor) -> Tensor:
    """Flag the parameters that affect no prediction (unlike confounded ones), `[..., size]`."""
    diagonal = information.diagonal(0, -2, -1)
    return diagonal < _compute_tolerance(diagonal)


def _compute_tolerance(values: Tensor) -> Tensor:
    return (_RELATIVE_TOLERANCE * values.amax(-1, keepdim=True)).clamp(min=_ABSOLUTE_TOLERANCE)
