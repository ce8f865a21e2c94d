"""A CPT preference: a utility, two probability weightings and a reference point."""

import copy
import reprlib
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.distributions.constraints import real

from cptrl.curve import Curve, as_parameter
from cptrl.errors import InputError
from cptrl.ranking import (
    ERROR_MESSAGES,
    SATURATED,
    RankedBranch,
    Ranking,
    compute_tail_probabilities,
    raise_flagged_error,
    sort,
    split_gains_and_losses,
)
from cptrl.utility import Entropic, Linear, Prospect
from cptrl.utils.root_finding import find_decreasing_root
from cptrl.utils.tensors import Numbers, as_float_tensor, validate_column_shape
from cptrl.utils.validation import validate_choice, validate_number
from cptrl.weighting import Dual, Identity, PiecewiseLinear, Step, TverskyKahneman

Valuation = Literal["total", "nested"]
FIT_METADATA_KEYS = ("valuation", "unit")


class Preference(nn.Module):
    """C(X) = ∫ w+(P(u+(X) > z)) dz - ∫ w-(P(u-(X) > z)) dz, with u applied to X - reference.

    Omitted curves are neutral, so `Preference()` is the mean. Every method is batched over leading
    dimensions, computes in float64, and returns the dtype and device of its input.

    Args:
        utility: u, elementwise, continuous and increasing, with u(0) = 0.
        gain_weight: w+, elementwise and non-decreasing, with w(0) = 0 and w(1) = 1.
        loss_weight: w-, likewise.
        reference: The outcome that separates gains from losses: a number, or `[..., 1]`.
        valuation: For a fitted preference, whether it applies to the episode return ("total") or
            at every step ("nested"). Every learner accepts None.
        unit: For a fitted preference, the currency of its outcomes.
    """

    def __init__(
        self,
        utility: nn.Module | None = None,
        gain_weight: nn.Module | None = None,
        loss_weight: nn.Module | None = None,
        reference: Numbers = 0.0,
        *,
        valuation: Valuation | None = None,
        unit: str | None = None,
    ) -> None:
        super().__init__()
        validate_choice("valuation", valuation, (None, "total", "nested"))
        if not isinstance(unit, str | None):
            raise InputError(f"unit must be a string, such as USD, not {unit!r}.")
        self.valuation, self.unit = valuation, unit
        self.utility = _validate_curve("utility", utility, Linear())
        self.gain_weight = _validate_curve("gain_weight", gain_weight, Identity())
        self.loss_weight = _validate_curve("loss_weight", loss_weight, Identity())
        self.reference = as_parameter("reference", reference, real)
        validate_column_shape("reference", self.reference)

    @classmethod
    def tversky_kahneman(cls, reference: Numbers = 0.0) -> Self:
        """The median subject of Tversky and Kahneman (1992)."""
        return cls(Prospect(), TverskyKahneman(0.61), TverskyKahneman(0.69), reference)

    @classmethod
    def entropic(cls, risk_aversion: float) -> Self:
        """Expected exponential utility. `risk_aversion` is in reciprocal units of the outcome."""
        return cls(Entropic(risk_aversion))

    @classmethod
    def cvar(cls, level: float) -> Self:
        """Conditional value at risk: the mean of the worst `level` fraction of outcomes."""
        validate_number("The CVaR level", level, 1e-9, 1)
        weighting = PiecewiseLinear([(level, 1.0)])
        return cls(gain_weight=Dual(weighting), loss_weight=weighting)

    @classmethod
    def var(cls, level: float, width: float = 0.0) -> Self:
        """The `level` quantile. A positive `width` averages adjacent quantiles, for training."""
        validate_number("The VaR level", level, 1e-9, 1)
        validate_number("The VaR width", width, 0, 2 * min(level, 1 - level))
        ramp = [(level - width / 2, 0.0), (level + width / 2, 1.0)]
        weighting = PiecewiseLinear(ramp) if width else Step(level)
        return cls(gain_weight=Dual(weighting), loss_weight=weighting)

    def value(self, outcomes: Numbers, probabilities: Numbers | None = None) -> Tensor:
        """Compute the CPT value of a sample or a lottery.

        Args:
            outcomes: `[..., n]`.
            probabilities: `[..., n]`, summing to 1. If None, the outcomes are equally likely.

        Returns:
            C, in units of utility, `[...]`.
        """
        outcomes = as_float_tensor(outcomes)
        return _cast_like(outcomes, self._rank_and_validate(outcomes, probabilities).value())

    def phi(self, returns: Numbers, at: Numbers | None = None) -> Tensor:
        """Estimate φ, the weight of an episode in the policy gradient, from sample quantiles.

        φ(R) = ∫0^u+(R) w+'(P(u+ > z)) dz - ∫0^u-(R) w-'(P(u- > z)) dz

        Args:
            returns: Equally likely episode returns, `[..., n]`.
            at: The points at which to evaluate φ, `[..., m]`. If None, `returns`.

        Returns:
            φ at each point, in units of utility, `[..., m]`.
        """
        returns = as_float_tensor(returns)
        ranking = self._rank_and_validate(returns)
        if at is None:
            return _cast_like(returns, ranking.phi())
        points = as_float_tensor(at).to(returns.device)
        phi = ranking.phi_at(self.utilities(torch.atleast_1d(points)))
        return _cast_like(returns, phi if points.ndim else phi.squeeze(-1))

    def advantages(self, returns: Numbers) -> Tensor:
        """Compute φ minus its leave-one-out baseline, A_i = n (Ĉ - Ĉ without i).

        Args:
            returns: Equally likely episode returns, `[..., n]` with n >= 2.

        Returns:
            The advantage of each episode, in units of utility, `[..., n]`.
        """
        returns = as_float_tensor(returns)
        ranking = self._rank_and_validate(returns)
        if returns.shape[-1] < 2:
            raise InputError("returns must have at least two values for advantages, got 1.")
        return _cast_like(returns, ranking.advantages())

    def certainty_equivalent(
        self, outcomes: Numbers, probabilities: Numbers | None = None
    ) -> Tensor:
        """Compute the constant outcome that has the same CPT value, u⁻¹(C) + reference.

        The arguments are those of `value`. The result is in the unit of `outcomes`, `[...]`.
        """
        outcomes = as_float_tensor(outcomes)
        ranking = self._rank_and_validate(outcomes, probabilities)
        value = ranking.value().unsqueeze(-1)
        low, high = ranking.outcomes.detach()[..., :1], ranking.outcomes.detach()[..., -1:]
        with torch.no_grad():
            # One row, since batched parameters cannot be indexed by row.
            bracket, guess = (low[None], high[None]), torch.zeros_like(value)[None]
            root = find_decreasing_root(lambda x: value - self.utilities(x), (), bracket, guess)[0]
            offsets = (high - low) * root.new_tensor([-1e-3, 0, 1e-3])
            is_flat = self.utilities(root + offsets).diff() == 0
            if (is_flat & (high - low > 1e-9 * root.abs())).any():
                raise InputError(SATURATED)
        if value.requires_grad:  # by the implicit function theorem
            point = root.clone().requires_grad_()
            (derivative,) = torch.autograd.grad(self.utilities(point).sum(), point)
            residual = value - self.utilities(root)
            root = root + (residual - residual.detach()) / derivative
        return _cast_like(outcomes, root.squeeze(-1))

    def utilities(self, outcomes: Tensor) -> Tensor:
        """Compute u(outcome - reference) elementwise, in float64."""
        utilities: Tensor = self.utility(outcomes.double() - self.reference.to(outcomes.device))
        return utilities

    def rank(self, outcomes: Tensor, probabilities: Tensor | None = None) -> Ranking:
        """Sort outcomes once, for the value, φ and the advantages.

        It validates nothing and never synchronises with the device, so a CUDA graph can capture it.

        Args:
            outcomes: `[..., n]`.
            probabilities: Non-negative weights of the same shape, which are normalised here.
        """
        ranked, order = sort(outcomes)
        if probabilities is None:
            n = outcomes.shape[-1]
            upper = lower = torch.arange(n, 0, -1, dtype=torch.float64, device=order.device) / n
        else:
            masses = probabilities.double().gather(-1, order)
            upper, lower = map(compute_tail_probabilities, (masses, masses.flip(-1)))
        utilities = self.utilities(ranked)
        gain, loss = split_gains_and_losses(utilities)
        gains = RankedBranch(gain, upper, self.gain_weight)
        losses = RankedBranch(loss.flip(-1), lower, self.loss_weight)
        return Ranking(ranked.double(), order, utilities, gains, losses)

    def validate_valuation(self, valuation: Valuation) -> None:
        """Raise if fitted under the other valuation, where parameters have another meaning."""
        if self.valuation not in (None, valuation):
            raise InputError(
                f"This preference was fitted under the {self.valuation} valuation, and this learner"
                f" uses the {valuation} one. Refit it with valuation={valuation!r}, or set its"
                " valuation to None to reuse the parameters."
            )

    def extra_repr(self) -> str:
        fitted = "".join(f", {key}={x!r}" for key in FIT_METADATA_KEYS if (x := getattr(self, key)))
        return f"reference={self.reference.tolist()}{fitted}"

    def _rank_and_validate(self, outcomes: Tensor, probabilities: Numbers | None = None) -> Ranking:
        if outcomes.ndim == 0 or outcomes.shape[-1] == 0:
            shape = list(outcomes.shape)
            raise InputError(f"outcomes must be [..., n] with at least one outcome, got {shape}.")
        lottery = [outcomes] if probabilities is None else _to_lottery(outcomes, probabilities)
        ranking = self.rank(*lottery)
        raise_flagged_error(
            ranking.compute_error_flags().reshape(len(ERROR_MESSAGES), -1).any(1).tolist()
        )
        return ranking


def validate_preference(preference: object) -> None:
    """Raise unless the argument is a `Preference`."""
    if not isinstance(preference, Preference):
        raise InputError(f"preference must be a cptrl.Preference, not {preference!r}.")


def copy_unbatched_preference(preference: Preference, device: torch.device | str) -> Preference:
    """Deep-copy `preference` to `device` with frozen parameters. Raises if it is batched."""
    validate_preference(preference)
    frozen = copy.deepcopy(preference).to(device).requires_grad_(False)
    if shape := list(frozen.rank(torch.zeros(3, device=device)).value().shape):
        raise InputError(f"preference must be one preference, not a batch of shape {shape}.")
    return frozen


def _validate_curve(name: str, curve: object, default: nn.Module) -> nn.Module:
    if curve is None:
        return default
    if not isinstance(curve, nn.Module):
        raise InputError(f"{name} must be an instance of torch.nn.Module, not {curve!r}.")
    validate_column_shape(f"Each parameter of {name}", _evaluate_curve(name, curve, [0.5]))
    if not isinstance(curve, Curve):
        _validate_monotonicity(name, curve)
    return curve


def _validate_monotonicity(name: str, curve: nn.Module) -> None:
    """Check a user-defined curve's fixed points, and its monotonicity at a few points."""
    fixed, points = ([1], [-0.01, 0, 0.01]) if name == "utility" else ([0, -1], [0, 0.3, 0.7, 1])
    values = _evaluate_curve(name, curve, points)
    errors = (values - values.new_tensor(points))[..., fixed].abs()
    if (values.diff() < 0).any() or (errors > 1e-6).any():
        rule = "u(0) = 0" if name == "utility" else "w(0) = 0 and w(1) = 1"
        raise InputError(f"{name} must increase with {rule}, got {values.tolist()} at {points}.")


@torch.no_grad()
def _evaluate_curve(name: str, curve: nn.Module, points: list[float]) -> Tensor:
    device = next((x.device for x in (*curve.parameters(), *curve.buffers())), "cpu")
    try:
        values: Tensor = curve(torch.tensor(points, dtype=torch.float64, device=device))
    except RuntimeError as error:
        raise InputError(f"{name} must accept a float64 tensor of any shape: {error}") from error
    return values


def _to_lottery(outcomes: Tensor, probabilities: Numbers) -> list[Tensor]:
    """Validate `probabilities`, and broadcast them with `outcomes`."""
    masses = as_float_tensor(probabilities).to(outcomes.device)
    size_pairs = zip(outcomes.shape[::-1], masses.shape[::-1], strict=False)
    is_broadcastable = all(left == right or 1 in (left, right) for left, right in size_pairs)
    if masses.shape[-1:] != outcomes.shape[-1:] or not is_broadcastable:
        shapes = f"{list(outcomes.shape)} and {list(masses.shape)}"
        raise InputError(f"outcomes must have one probability each, got shapes {shapes}.")
    if not ((masses >= 0).all() and ((masses.sum(-1) - 1).abs() < 1e-4).all()):
        values = reprlib.repr(masses.tolist())
        raise InputError(f"probabilities must be non-negative and sum to 1, got {values}.")
    return list(torch.broadcast_tensors(outcomes, masses))


def _cast_like(template: Tensor, result: Tensor) -> Tensor:
    """Cast `result` to the dtype of `template`, and raise if it overflows."""
    result = result.to(template.dtype)
    if not result.isfinite().all():
        raise InputError(f"The result is not finite in {template.dtype}. Rescale the outcomes.")
    return result
