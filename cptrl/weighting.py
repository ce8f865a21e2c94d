"""Probability weightings: non-decreasing functions from w(0) = 0 to w(1) = 1.

Any `nn.Module` whose `forward` has those properties, elementwise, is a weighting too.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions.constraints import greater_than_eq, positive, real, unit_interval
from torch.nn.functional import pad

from cptrl.curve import Curve
from cptrl.errors import InputError
from cptrl.utils.tensors import Numbers, as_float_tensor


def apply_with_exact_endpoints(weight: Callable[[Tensor], Tensor], p: Tensor) -> Tensor:
    """Compute `weight(p)`, bypassing 0 and 1, where an infinite derivative gives NaN gradients."""
    inside = (p > 0) & (p < 1)
    return torch.where(inside, weight(torch.where(inside, p, 0.5)), p)


class Weighting(Curve):
    """A weighting whose formula is defined on the open interval (0, 1)."""

    def forward(self, points: Numbers) -> Tensor:
        return apply_with_exact_endpoints(super().forward, as_float_tensor(points))


class Identity(Curve):
    """w(p) = p."""

    def formula(self, p: Tensor) -> Tensor:
        return p


class TverskyKahneman(Weighting):
    """w(p) = p^g / (p^g + (1 - p)^g)^(1/g), which is monotone only for g of 0.28 or more."""

    domains = {"curvature": greater_than_eq(0.28)}

    def __init__(self, curvature: Numbers = 0.61) -> None:
        super().__init__(curvature=curvature)

    def formula(self, p: Tensor, g: Tensor) -> Tensor:
        log_power = g * p.log()
        return torch.exp(log_power - torch.log(log_power.exp() + (g * (1 - p).log()).exp()) / g)


class Prelec(Weighting):
    """w(p) = exp(-(-ln p)^g)."""

    domains = {"curvature": positive}

    def __init__(self, curvature: Numbers = 0.65) -> None:
        super().__init__(curvature=curvature)

    def formula(self, p: Tensor, g: Tensor) -> Tensor:
        return torch.exp(-((-p.log()) ** g))


class GoldsteinEinhorn(Weighting):
    """w(p) = d p^g / (d p^g + (1 - p)^g), which is linear in log odds."""

    domains = {"curvature": positive, "elevation": positive}

    def __init__(self, curvature: Numbers = 0.69, elevation: Numbers = 0.77) -> None:
        super().__init__(curvature=curvature, elevation=elevation)

    def formula(self, p: Tensor, g: Tensor, d: Tensor) -> Tensor:
        return torch.sigmoid(g * p.logit() + d.log())


class Wang(Weighting):
    """w(p) = Φ(Φ⁻¹(p) + a), with Φ the normal distribution function."""

    domains = {"shift": real}

    def __init__(self, shift: Numbers = 0.0) -> None:
        super().__init__(shift=shift)

    def formula(self, p: Tensor, a: Tensor) -> Tensor:
        weighted: Tensor = torch.special.ndtr(torch.special.ndtri(p) + a)
        return weighted


class PiecewiseLinear(Weighting):
    """Linear interpolation from (0, 0) through `knots`, a list of (p, w) pairs, to (1, 1)."""

    domains = {"knots": unit_interval}

    def __init__(self, knots: Numbers) -> None:
        super().__init__(knots=knots)
        pairs = self.get_parameter("knots")
        if pairs.ndim != 2 or pairs.shape[1] != 2:
            raise InputError(f"knots must be a list of (p, w) pairs, got {pairs.tolist()}.")
        dp, dw = self._add_endpoints(pairs).diff()
        if (dp < 0).any() or (dw < 0).any() or ((dp == 0) & (dw > 0)).any():
            raise InputError(f"knots must increase from (0, 0) to (1, 1), got {pairs.tolist()}.")

    def formula(self, p: Tensor, knots: Tensor) -> Tensor:
        x, y = self._add_endpoints(knots)
        right = torch.bucketize(p.detach().contiguous(), x.detach().contiguous())
        left = right - 1
        return torch.lerp(y[left], y[right], (p - x[left]) / (x[right] - x[left]))

    @staticmethod
    def _add_endpoints(knots: Tensor) -> Tensor:
        return pad(pad(knots.T, (1, 0), value=0.0), (0, 1), value=1.0)


class Step(Weighting):
    """w(p) = 1 where p >= level, else 0: value at risk, when it weights losses."""

    domains = {"level": unit_interval}

    def __init__(self, level: Numbers) -> None:
        super().__init__(level=level)

    def formula(self, p: Tensor, level: Tensor) -> Tensor:
        # The tolerance absorbs float32 rounding of a tail probability that equals `level`,
        # both here and in the dual.
        return (p >= level * (1 - 2e-7)).to(p.dtype)


class Dual(nn.Module):
    """1 - w(1 - p). A weighting on one side and its dual on the other is a distortion measure."""

    def __init__(self, weighting: nn.Module) -> None:
        super().__init__()
        self.weighting = weighting

    def forward(self, points: Numbers) -> Tensor:
        weighted: Tensor = 1 - self.weighting(1 - as_float_tensor(points))
        return weighted
