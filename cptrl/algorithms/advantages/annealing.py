"""Preference warm-up, weighting smoothing, and the scale of φ.

Returns are `[members, episodes]`, and per-member scalars `[members, 1]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cptrl.preference import Preference
from cptrl.ranking import RankedBranch, Ranking
from cptrl.weighting import PiecewiseLinear, Step, apply_with_exact_endpoints

_BERNSTEIN_DEGREE = 8
_SCALE_DECAY, _MAX_SCALE_RATIO = 0.98, 30


class AnnealedPhi(NamedTuple):
    """The function cpt_coefficient * φ(R) + linear_coefficient * R."""

    centered: Tensor
    """Its value at each return, minus `mean`."""
    cpt_coefficient: Tensor
    linear_coefficient: Tensor
    mean: Tensor
    typical_derivative: Tensor
    """The ratio of its standard deviation to the returns'. It is 0 only if all are equal."""

    def divide(self, scale: Tensor) -> "AnnealedPhi":
        return AnnealedPhi._make(x / scale for x in self)


def compute_annealed_phi(
    ranking: Ranking, returns: Tensor, preference_weight: Tensor
) -> AnnealedPhi:
    """Interpolate from the risk-neutral preference, scaled to match, at weight 0 to φ at 1."""
    phi = ranking.phi()
    phi_std, utility_std, return_std = (
        x.std(-1, keepdim=True) for x in (phi, ranking.utilities, returns)
    )
    # A constant φ, as CVaR's is while a sparse reward is rare, has no gradient: use the mean's.
    is_informative = phi_std > 1e-9 * utility_std
    derivative = (phi_std.where(is_informative, utility_std) / return_std).nan_to_num(0, 0, 0)
    cpt_coefficient = preference_weight * is_informative
    linear_coefficient = (1 - cpt_coefficient) * derivative
    phi = cpt_coefficient * phi + linear_coefficient * returns
    mean = phi.mean(-1, keepdim=True)
    return AnnealedPhi(phi - mean, cpt_coefficient, linear_coefficient, mean, derivative)


def has_nonsmooth_weighting(preference: Preference) -> bool:
    return any(isinstance(module, PiecewiseLinear | Step) for module in preference.modules())


def smooth_weightings(ranking: Ranking, smoothing_weight: Tensor) -> Ranking:
    """Interpolate each weighting towards its Bernstein polynomial by `smoothing_weight`.

    On a linear segment of a weighting, the gradient cannot distinguish a gamble from its mean. So
    under CVaR a sure outcome has no advantage over an even bet until the policy nearly always
    chooses it.
    """
    device = smoothing_weight.device
    grid = torch.linspace(0, 1, _BERNSTEIN_DEGREE + 1, dtype=torch.float64, device=device)

    def smooth_branch(branch: RankedBranch) -> RankedBranch:
        control_points = apply_with_exact_endpoints(branch.weight, grid)

        def apply_weight(p: Tensor) -> Tensor:
            points = control_points.unsqueeze(-1)
            for _ in range(_BERNSTEIN_DEGREE):  # de Casteljau's algorithm
                points = points[..., :-1, :].lerp(points[..., 1:, :], p.unsqueeze(-2))
            return branch.weight(p).lerp(points[..., 0, :], smoothing_weight)

        return branch._replace(weight=apply_weight)

    return ranking._replace(
        gains=smooth_branch(ranking.gains), losses=smooth_branch(ranking.losses)
    )


def have_distinct_returns(ranking: Ranking) -> Tensor:
    """Return whether each member's returns differ by more than a float32 sum's rounding."""
    lowest = ranking.outcomes[..., :1]
    return ranking.outcomes[..., -1:] - lowest > 1e-6 * lowest.abs()


class AdvantageNormalizer(nn.Module):
    """The root mean square of φ a step over recent batches. One batch's would bias the gradient."""

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(2, dtype=torch.float64, device="cpu"))

    def update(self, phi: Tensor, step_counts: Tensor, is_distinct: Tensor) -> None:
        """After the first batch, only distinct returns count: rounding error has no scale."""
        total, weight = self.sums.split(1, -1)
        square = phi.square().sum(-1, keepdim=True) / step_counts * (is_distinct | (weight == 0))
        # Exponential utilities span many magnitudes, so a past extreme must not dominate.
        total = torch.minimum(total, _MAX_SCALE_RATIO**2 * square * weight)
        previous, current = torch.cat([total, weight], -1), torch.cat([square, square.sign()], -1)
        updated = previous.lerp(current, 1 - _SCALE_DECAY)
        self.sums.copy_(updated.where(square.isfinite() & (square > 0), self.sums))

    def forward(self) -> Tensor:
        return torch.div(*self.sums.split(1, -1)).sqrt().nan_to_num(1.0)
