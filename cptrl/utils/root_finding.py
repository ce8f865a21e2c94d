"""Batched one-dimensional root finding: the secant method, safeguarded by bisection."""

from collections.abc import Callable, Sequence
from itertools import count

import torch
from torch import Tensor

_RTOL = 4 * torch.finfo(torch.float64).eps
_SECANT_ONLY_STEPS = 8
_MIN_COMPACTION_SIZE = 256  # below this, dropping converged rows does not make a step cheaper


def find_decreasing_root(
    function: Callable[..., Tensor],
    tables: Sequence[Tensor],
    bracket: tuple[Tensor, Tensor],
    guess: Tensor,
    width: Tensor | float = 0.0,
) -> Tensor:
    """Find the largest x in `bracket` with `function(x, *tables) >= 0`.

    It stops on the bracket's width alone, since a small residual or step does not imply
    convergence where the derivative is 0 or infinite.

    Args:
        function: Elementwise and non-increasing in x. It may receive a subset of the rows.
        tables: Further arguments of `function`, each `[rows, ...]`.
        bracket: Lower and upper bounds on the roots, `[rows, ..., 1]`.
        guess: Initial estimates, broadcastable with `bracket`.
        width: Absolute tolerance in x. The relative tolerance is that of float64.

    Returns:
        The roots, with the broadcast shape of `bracket` and `guess`.
    """
    low, high, guess = torch.broadcast_tensors(*bracket, guess)
    width = (_RTOL * torch.maximum(low.abs(), high.abs())).clamp(min=1e-300).clamp(min=width)
    x = estimate = best = guess.clamp(low, high)
    roots, rows = x.clone(), torch.arange(len(x), device=x.device)
    active, f_best = high - low > width, torch.full_like(x, torch.inf)
    for step in count():
        (active_rows,) = active.flatten(1).any(1).nonzero(as_tuple=True)
        if not len(active_rows):
            break
        if 2 * len(active_rows) <= len(rows) and x.numel() > _MIN_COMPACTION_SIZE:
            roots[rows] = estimate
            by_row = rows, low, high, width, x, estimate, best, f_best, active, *tables
            rows, low, high, width, x, estimate, best, f_best, active, *tables = (
                column.index_select(0, active_rows) for column in by_row
            )
        f_x = function(x, *tables)
        below = f_x >= 0
        low, high = x.where(below, low), high.where(below, x)
        secant = x - f_x * ((x - best) / (f_x - f_best))
        better = f_x.abs() <= f_best.abs()
        best, f_best = x.where(better, best), f_x.where(better, f_best)

        gap, clamped = high - low, secant.clamp(low, high)
        middle = low + gap / 2
        proposal = clamped.where((secant - clamped).abs() <= width, middle)
        estimate, active = proposal.where(active, estimate), gap > width
        # The margin makes a converged secant step cross the root, which closes the bracket.
        margin = gap.minimum(width) / 2
        bisect = step >= _SECANT_ONLY_STEPS and step % 3 == 0
        x = middle if bisect else proposal.clamp(low + margin, high - margin)
    roots[rows] = estimate
    return roots
