"""Plots of a fit's utility and probability weighting functions."""

from collections.abc import Callable
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special
from torch import Tensor

from cptrl.inverse.result import Fit
from cptrl.preference import Preference
from cptrl.weighting import apply_with_exact_endpoints

_BLUE, _RED, _GREY = "#1d5fbf", "#c8453b", "#6b7280"
_SAMPLE_COUNT, _MAX_SUBJECTS, _POINT_COUNT = 400, 100, 201


@torch.no_grad()
def draw_curves(fit: Fit) -> Figure:
    """Plot the fitted utility and weightings.

    Returns:
        A figure of two panels. One subject's curves have pointwise confidence bands. Several
        subjects get a thin line each, and a thick one for `fit.typical`.
    """
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    space, theta = fit.likelihood.space, fit.estimate.theta
    grid = torch.linspace(0, 1, _POINT_COUNT).to(theta)
    outcomes = space.outcome_scale * (2 * grid - 1)
    is_single, mask = len(theta) == 1, fit.estimate.no_estimate_mask
    rows = _sample_theta(fit) if is_single else theta[(mask == mask.all(0)).all(-1)][:_MAX_SUBJECTS]
    batch = space.build_parameters(rows).preference
    tail = (1 - fit.likelihood.settings.confidence) / 2

    def plot_curve(
        axes: Axes, x: Tensor, curve: Callable[[Preference], Tensor], **style: Any
    ) -> None:
        curves, points = torch.atleast_2d(curve(batch)), x.numpy(force=True)
        if is_single:
            low, high = curves.quantile(x.new_tensor([tail, 1 - tail]), 0).numpy(force=True)
            axes.fill_between(points, low, high, color=style["color"], alpha=0.18, linewidth=0)
        else:
            axes.plot(points, curves.T.numpy(force=True), color=style["color"], alpha=0.2, lw=0.7)
        axes.plot(points, curve(fit.typical).numpy(force=True), linewidth=2, **style)

    def normalize_utility(preference: Preference) -> Tensor:
        """The scale of u is arbitrary, and differs between subjects by orders of magnitude."""
        utilities = preference.utilities(outcomes)
        return utilities / (utilities[..., -1:] - utilities[..., :1])

    plot_curve(left, outcomes, normalize_utility, color=_BLUE)
    apply = apply_with_exact_endpoints
    plot_curve(right, grid, lambda x: apply(x.gain_weight, grid), color=_BLUE, label="gains")
    plot_curve(right, grid, lambda x: apply(x.loss_weight, grid), color=_RED, label="losses")
    for draw_line in (left.axhline, left.axvline):
        draw_line(0, color=_GREY, linewidth=0.6)
    right.plot([0, 1], [0, 1], color=_GREY, linewidth=0.6)
    right.legend(frameon=False)
    unit = space.preference.unit
    left.set_xlabel(f"outcome ({unit})" if unit else "outcome", parse_math=False)
    left.set(ylabel="u, as a fraction of its range", title="Utility")
    right.set(xlabel="probability", ylabel="w", title="Probability weighting")
    caption = f"Bands are {100 * (1 - 2 * tail):.4g}% intervals."
    caption = caption if is_single else "Thick: the typical subject. Thin: each subject."
    if fit.assumed:
        caption += f" Assumed, not estimated: {', '.join(fit.assumed)}."
    figure.supxlabel(caption, fontsize=9, color=_GREY, wrap=True)
    return figure


def _sample_theta(fit: Fit) -> Tensor:
    """Sample from the estimate's normal distribution, holding unidentified parameters fixed."""
    theta, mask = fit.estimate.theta, ~fit.estimate.no_estimate_mask[0]
    variances, eigenvectors = torch.linalg.eigh(fit.estimate.covariance[0] * mask * mask[:, None])
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(_SAMPLE_COUNT, len(mask), generator=generator, device="cpu").to(theta)
    level = (1 + fit.likelihood.settings.confidence) / 2  # match the t intervals at this level
    noise *= special.stdtrit(float(fit.estimate.error_dof), level) / special.ndtri(level)
    samples: Tensor = theta + (noise * variances.clamp(min=0).sqrt()) @ eigenvectors.T
    return samples
