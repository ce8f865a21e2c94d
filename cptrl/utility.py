"""Utilities: continuous, increasing functions of z = outcome - reference, with u(0) = 0.

Any `nn.Module` whose `forward` has those properties, elementwise, is a utility too.
"""

import torch
from torch import Tensor
from torch.distributions.constraints import positive, real

from cptrl.curve import Curve
from cptrl.utils.tensors import Numbers


class Linear(Curve):
    """u(z) = z."""

    def formula(self, z: Tensor) -> Tensor:
        return z


class Prospect(Curve):
    """u(z) = z^a for gains and -λ (-z)^b for losses. The defaults are Tversky and Kahneman's."""

    domains = {"gain_exponent": positive, "loss_exponent": positive, "loss_aversion": positive}

    def __init__(
        self,
        gain_exponent: Numbers = 0.88,
        loss_exponent: Numbers = 0.88,
        loss_aversion: Numbers = 2.25,
    ) -> None:
        super().__init__(
            gain_exponent=gain_exponent, loss_exponent=loss_exponent, loss_aversion=loss_aversion
        )

    def formula(self, z: Tensor, a: Tensor, b: Tensor, aversion: Tensor) -> Tensor:
        gain = z >= 0
        # A power's derivative at 0 is 0 or infinite; a magnitude of 1 keeps gradients finite.
        magnitude = torch.where(z == 0, 1.0, z.abs())
        return z * torch.where(gain, 1.0, aversion) * magnitude ** torch.where(gain, a - 1, b - 1)


class LogProspect(Curve):
    """u(z) = c+ ln(1 + ρ+ z) for gains and -c- ln(1 - ρ- z) for losses. u'(0) is finite."""

    domains = dict.fromkeys(("gain_scale", "loss_scale", "gain_rate", "loss_rate"), positive)

    def __init__(
        self,
        gain_scale: Numbers = 1.0,
        loss_scale: Numbers = 2.25,
        gain_rate: Numbers = 1.0,
        loss_rate: Numbers = 1.0,
    ) -> None:
        super().__init__(
            gain_scale=gain_scale, loss_scale=loss_scale, gain_rate=gain_rate, loss_rate=loss_rate
        )

    def formula(
        self, z: Tensor, c_gain: Tensor, c_loss: Tensor, rate_gain: Tensor, rate_loss: Tensor
    ) -> Tensor:
        gain = z >= 0
        rate = torch.where(gain, rate_gain, -rate_loss)
        return torch.where(gain, c_gain, -c_loss) * torch.log1p(rate * z)


class Entropic(Curve):
    """u(z) = (1 - exp(-kz)) / k: risk-averse for k > 0, risk-seeking for k < 0, linear at 0."""

    domains = {"risk_aversion": real}

    def __init__(self, risk_aversion: Numbers = 1.0) -> None:
        super().__init__(risk_aversion=risk_aversion)

    def formula(self, z: Tensor, k: Tensor) -> Tensor:
        return _divide_by_k(-torch.expm1(-k * z), z, k)


class Logarithmic(Curve):
    """u(z) = ln(1 + kz) / k, continued along its tangent below kz = -0.9. Linear at k = 0."""

    domains = {"risk_aversion": real}

    def __init__(self, risk_aversion: Numbers = 1.0) -> None:
        super().__init__(risk_aversion=risk_aversion)

    def formula(self, z: Tensor, k: Tensor) -> Tensor:
        clamped = (k * z).clamp(min=-0.9)
        return _divide_by_k(torch.log1p(clamped) + (k * z - clamped) / (1 + clamped), z, k)


def _divide_by_k(numerator: Tensor, z: Tensor, k: Tensor) -> Tensor:
    """numerator / k, or at k = 0 the series z - kz²/2, which has the correct gradient in k."""
    return torch.where(k == 0, z - k * z * z / 2, numerator / torch.where(k == 0, 1.0, k))
