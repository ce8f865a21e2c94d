"""The shortfall valuation: the largest m with C(Y - m) >= acceptance."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.preference import Preference, validate_preference
from cptrl.ranking import ERROR_MESSAGES
from cptrl.utils.root_finding import find_decreasing_root
from cptrl.utils.tensors import Numbers, as_float_tensor, validate_column_shape
from cptrl.weighting import Identity

MAX_UTILITY = 1e300  # clamping an overflow keeps its sign, which is enough to bracket a root
RISKLESS_TOLERANCE = 1e-12


def shortfall(
    preference: Preference,
    outcomes: Numbers,
    probabilities: Numbers | None = None,
    acceptance: Numbers = 0.0,
) -> Tensor:
    """Return the largest m with `preference.value(outcomes - m) >= acceptance`, `[...]`.

    Args:
        preference: One preference, or a batch with parameters of shape `[..., 1]`.
        outcomes: Outcomes of each lottery, `[..., n]`.
        probabilities: Their probabilities, `[..., n]`. Defaults to uniform.
        acceptance: Acceptance level in units of utility, a number or `[..., 1]`.
    """
    outcomes = as_float_tensor(outcomes).double()
    Preference().value(outcomes, probabilities)  # validates the lottery
    weights = torch.ones_like(outcomes) if probabilities is None else as_float_tensor(probabilities)
    valuation = Shortfall(preference, acceptance, outcomes.device)
    table, weights, _ = torch.broadcast_tensors(outcomes, weights.to(outcomes), valuation.offset)
    weights = weights / weights.sum(-1, keepdim=True)
    return valuation(drop_impossible_outcomes(table, weights)[None], weights[None])[0]


def has_weighting(preference: Preference) -> bool:
    """Return whether either probability weighting differs from `Identity`."""
    return not (type(preference.gain_weight) is type(preference.loss_weight) is Identity)


def drop_impossible_outcomes(table: Tensor, probabilities: Tensor) -> Tensor:
    """Replace each entry of `table` that has probability 0 by the most probable one of its row."""
    return table.where(probabilities > 0, table.gather(-1, probabilities.argmax(-1, keepdim=True)))


class Linearization(NamedTuple):
    """The first-order behaviour of the shortfall of each row."""

    jacobian: Tensor
    """W, the derivative of the value in each outcome: decision weight × u', normalised. In a
    riskless row u' is 0 or infinite throughout, and W is the normalised decision weights."""
    td_errors: Tensor
    slope: Tensor
    """Σ weight × u', or ∞ where that is 0 or not finite."""
    is_risky: Tensor


class Shortfall:
    """The shortfall of rows of lotteries, `[rows, *batch, n]`, without input validation.

    The rows come first so that the parameters of a batch of preferences, `[*batch, 1]`, broadcast.
    """

    @torch.no_grad()
    def __init__(self, preference: Preference, acceptance: Numbers, device: torch.device) -> None:
        validate_preference(preference)
        if any(x.device != device for x in (*preference.parameters(), *preference.buffers())):
            preference = copy.deepcopy(preference).to(device)
        self.preference, self.is_weighted = preference, has_weighting(preference)
        self.acceptance = torch.atleast_1d(as_float_tensor(acceptance).to(device, torch.float64))
        validate_column_shape("acceptance", self.acceptance)
        test_outcomes = preference.reference + self.acceptance.new_tensor([-0.01, 0.0, 0.01])
        shape = preference.value(test_outcomes).shape  # also rejects a decreasing utility
        self.batch_shape = torch.Size(np.broadcast_shapes(shape, self.acceptance.shape[:-1]))
        self.offset = self._compute_offset()
        """reference + u⁻¹(acceptance), `[*batch, 1]`: a certain y has shortfall y - offset."""

    @torch.no_grad()
    def __call__(
        self,
        outcomes: Tensor,
        probabilities: Tensor,
        guess: Tensor | None = None,
        tolerance: Tensor | float = 0.0,
    ) -> Tensor:
        """Return each row's value, `[rows, *batch]`. `tolerance` is a number or `[*batch, 1]`."""
        low, high = (bound - self.offset for bound in outcomes.aminmax(dim=-1, keepdim=True))
        guess = (low + high) / 2 if guess is None else guess.unsqueeze(-1)
        tables = outcomes, *self._compute_decision_weights(outcomes, probabilities)
        roots = find_decreasing_root(self._compute_residual, tables, (low, high), guess, tolerance)
        return roots.squeeze(-1)

    def compute_gradient_surrogate(
        self, outcomes: Tensor, probabilities: Tensor, values: Tensor, acceptance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return zeros that carry the gradient of `values`, `[rows, *batch]`, and the Jacobian W.

        By the implicit function theorem, dm = W·dY - d reference + (dC - d acceptance) / Σ p u'.
        """
        jacobian, td_errors, slope, is_risky = self.linearize(outcomes, probabilities, values)
        preference, reference = self.preference, self.preference.reference
        # Cancels the reference's gradient through C. It is exactly -1, and is added below.
        td_errors = td_errors + (reference - reference.detach())
        if self.is_weighted:
            cpt_value = preference.rank(td_errors, probabilities.expand_as(td_errors)).value()
        else:
            cpt_value = (probabilities * preference.utilities(td_errors)).sum(-1)
        # The value of a riskless row does not depend on the shape of u, since u(0) = 0.
        residual = cpt_value.unsqueeze(-1).where(is_risky | (self.acceptance != 0), 0) - acceptance
        surrogate = (jacobian * outcomes).sum(-1, keepdim=True) - reference + residual / slope
        return (surrogate - surrogate.detach()).squeeze(-1), jacobian

    @torch.no_grad()
    def linearize(self, outcomes: Tensor, probabilities: Tensor, values: Tensor) -> Linearization:
        """Linearise each row's shortfall at its known value, `values`, `[rows, *batch]`."""
        weights = self._compute_decision_weights(outcomes, probabilities)
        epsilon = RISKLESS_TOLERANCE * outcomes.abs().amax(-1, keepdim=True)
        td_errors = outcomes - values.unsqueeze(-1)
        # A power utility has no derivative at exactly 0.
        td_errors += (td_errors == self.preference.reference) * epsilon
        with torch.enable_grad():
            zero = values.new_zeros(())
            residual = self._compute_residual(zero, td_errors.requires_grad_(), *weights)
            (gradient,) = torch.autograd.grad(residual.sum(), td_errors)
        total_weights, slope = weights[0] + weights[-1], gradient.sum(-1, keepdim=True)
        is_nonzero = (td_errors - self.offset).abs() > 2 * epsilon
        is_risky = (is_nonzero & (total_weights > 0)).any(-1, keepdim=True)
        has_slope = slope.isfinite() & (slope > 0)
        gradient = gradient.where(is_risky & has_slope, total_weights)
        jacobian, slope = gradient / gradient.sum(-1, keepdim=True), slope.where(has_slope, np.inf)
        return Linearization(jacobian, td_errors.detach(), slope, is_risky)

    def _compute_residual(self, m: Tensor, outcomes: Tensor, *weights: Tensor) -> Tensor:
        """C(outcomes - m) - acceptance."""
        utilities = self.preference.utilities(outcomes - m).clamp(-MAX_UTILITY, MAX_UTILITY)
        weight = weights[0].where(utilities >= 0, weights[1]) if self.is_weighted else weights[0]
        residual: Tensor = (weight * utilities).sum(-1, keepdim=True) - self.acceptance
        if residual.isnan().any():
            raise InputError(ERROR_MESSAGES[1])
        return residual

    def _compute_decision_weights(self, outcomes: Tensor, probabilities: Tensor) -> list[Tensor]:
        """Each outcome's weight as a gain and as a loss; both are translation-invariant."""
        if not self.is_weighted:
            return [probabilities]
        ranking = self.preference.rank(outcomes, probabilities.expand_as(outcomes))
        with torch.enable_grad():  # a branch's value is linear in its magnitudes
            magnitudes = [torch.zeros_like(outcomes, requires_grad=True) for _ in range(2)]
            gains = ranking.gains._replace(magnitudes=magnitudes[0].gather(-1, ranking.order))
            losses = ranking.losses._replace(
                magnitudes=magnitudes[1].gather(-1, ranking.order.flip(-1))
            )
            weights = torch.autograd.grad((gains.value() + losses.value()).sum(), magnitudes)
        return [weight.clamp(min=0) for weight in weights]

    def _compute_offset(self) -> Tensor:
        reference = self.preference.reference.expand(*self.batch_shape, 1)
        if not self.acceptance.any():
            return reference

        def compute_gap(outcome: Tensor) -> Tensor:
            return torch.sub(self.acceptance, self.preference.utilities(outcome))

        radius = torch.full_like(reference, 1e-12)
        while radius.max() <= 1e30:
            low, high = reference - radius, reference + radius
            if (is_bracketed := (compute_gap(low) > 0) & (compute_gap(high) < 0)).all():
                bracket = low[None], high[None]
                return find_decreasing_root(compute_gap, (), bracket, reference[None])[0]
            radius = radius.where(is_bracketed, radius * 16)
        level = self.acceptance.expand_as(radius)[~is_bracketed][0]
        raise InputError(f"acceptance must lie inside the utility's range, got {level:g}.")
