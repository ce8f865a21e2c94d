"""Estimates, standard errors and confidence intervals of the constrained parameters."""

from typing import Any

import torch
from scipy import special

from cptrl.inverse.estimators.independent import Estimate
from cptrl.inverse.models.likelihood import Likelihood


def compute_intervals(likelihood: Likelihood, estimate: Estimate) -> dict[str, Any]:
    """Compute Wald intervals in theta; for a bounded parameter, in its own scale and clipped.

    Quantiles are Student's t with `estimate.error_dof`, and χ² for an unpooled `noise`.

    Returns:
        The arrays `estimate`, `standard_error`, `lower` and `upper`, each `[subjects × names]`.
        An entry of `estimate.no_estimate_mask` is NaN, with an infinite standard error.
    """
    space, theta, dof = likelihood.space, estimate.theta, estimate.error_dof.numpy(force=True)
    errors, level = estimate.covariance.diagonal(0, -2, -1).sqrt(), likelihood.settings.confidence
    half_widths = errors.new_tensor(special.stdtrit(dof, (1 + level) / 2))[:, None] * errors
    values, derivatives = space.constrain(theta), space.compute_derivatives(theta)
    columns = {"estimate": values, "standard_error": derivatives * errors}
    for name, sign in (("lower", -1), ("upper", 1)):
        columns[name] = space.constrain(theta + sign * half_widths)
        if likelihood.settings.pooling == "partial":  # a population is normal in theta
            continue
        linear = (values + sign * half_widths * derivatives).clamp(*space.bounds)
        columns[name] = linear.where(space.bounded_mask, columns[name])
        if (
            noise := space.indices.get("noise")
        ) is not None and likelihood.settings.pooling == "none":
            quantiles = errors.new_tensor(special.chdtri(dof, (1 + sign * level) / 2))
            response_counts = likelihood.data.counts.sum((1, 2))
            columns[name][:, noise] = values[:, noise] * (response_counts / quantiles).sqrt()
    indices, mask = list(space.indices.values()), estimate.no_estimate_mask
    for name, column in columns.items():
        fill_value = torch.inf if name == "standard_error" else torch.nan
        columns[name] = column.masked_fill(mask, fill_value)[:, indices].flatten()
    return {name: column.numpy(force=True) for name, column in columns.items()}
