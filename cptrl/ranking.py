"""Rank-dependent sums over sorted utilities: the CPT value, φ and the leave-one-out advantages.

Gains and losses obey the same formulas, so each is a `RankedBranch`. Nothing here reads from the
device.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cptrl.curve import Curve
from cptrl.errors import InputError
from cptrl.weighting import apply_with_exact_endpoints


class RankedBranch(NamedTuple):
    """The gains or the losses of a distribution, from the mildest to the most extreme."""

    magnitudes: Tensor
    """u+ or u- of each outcome, `[..., n]`, rising. Outcomes of the other side have magnitude 0."""
    tail_probabilities: Tensor
    """P(at least as extreme) for each outcome, `[..., n]`, falling from 1."""
    weight: Callable[[Tensor], Tensor]

    def compute_gaps(self) -> Tensor:
        """The distance from each magnitude down to the one before, or to 0."""
        return pad(self.magnitudes, (1, 0)).diff()

    def value(self) -> Tensor:
        """∫ w(P(magnitude > z)) dz, `[...]`."""
        return (self.compute_gaps() * self._apply_weight(self.tail_probabilities)).sum(-1)

    def phi(self, at: Tensor | None = None) -> Tensor:
        """∫ w'(P(magnitude > z)) dz from 0 to each magnitude, or to each of `at`, `[..., m]`."""
        derivatives = self._compute_weight_derivatives(self.tail_probabilities)
        phi = (self.compute_gaps() * derivatives).cumsum(-1)
        if at is None:
            return phi
        # Past the largest magnitude, extend the segment that ends at its first sample.
        batch = np.broadcast_shapes(at.shape[:-1], phi.shape[:-1])
        magnitudes = self.magnitudes.expand(*batch, -1).contiguous()
        above = torch.searchsorted(magnitudes, torch.minimum(at, magnitudes[..., -1:]).contiguous())
        # A side with no outcome has no such line, and takes the slope of the rarest event.
        last = magnitudes.shape[-1] - 1
        above = torch.where(magnitudes[..., -1:] > 0, above.clamp(max=last), last)
        magnitude, phi_value, derivative = (
            column.expand_as(magnitudes).gather(-1, above)
            for column in (magnitudes, phi, derivatives)
        )
        return phi_value + derivative * (at - magnitude)

    def advantages(self) -> Tensor:
        """n (value - value without sample i), for n equally likely samples, `[..., n]`."""
        n = self.magnitudes.shape[-1]
        # With k samples above a gap, n w(k/(n-1)) is its weight once one below it is left out.
        counts = torch.arange(n, -1, -1, dtype=self.magnitudes.dtype, device=self.magnitudes.device)
        leave_one_out = self._apply_weight((counts / (n - 1)).clamp(max=1))
        gaps = self.compute_gaps() * n
        shared = (
            gaps * (self._apply_weight(self.tail_probabilities) - leave_one_out[..., :-1])
        ).sum(-1, keepdim=True)
        return shared - (gaps * leave_one_out.diff()).cumsum(-1)

    def _compute_weight_derivatives(self, tail: Tensor) -> Tensor:
        """w' as a difference over one sample's probability, since w' itself can be infinite."""
        step = 1 / self.magnitudes.shape[-1]
        # Without the threshold, rounding could leave 1e-17 where w is infinitely steep.
        lower = torch.threshold(tail - step, 1e-9 * step, 0.0)
        return (self._apply_weight(tail) - self._apply_weight(lower)) / (tail - lower).clamp(
            min=1e-300
        )

    def _apply_weight(self, p: Tensor) -> Tensor:
        is_exact = isinstance(self.weight, Curve)  # these handle 0 and 1 themselves
        return self.weight(p) if is_exact else apply_with_exact_endpoints(self.weight, p)


class Ranking(NamedTuple):
    """A batch of outcomes after its one sort. Everything is float64."""

    outcomes: Tensor
    """The outcomes in ascending order, `[..., n]`."""
    order: Tensor
    """The index of each before the sort."""
    utilities: Tensor
    gains: RankedBranch
    losses: RankedBranch

    def value(self) -> Tensor:
        return self.gains.value() - self.losses.value()

    def phi(self) -> Tensor:
        """φ at each outcome, in the order given."""
        return self._unsort(self.gains.phi() - self.losses.phi().flip(-1))

    def phi_at(self, utilities: Tensor) -> Tensor:
        """φ at any points, given by their utilities, `[..., m]`."""
        gain, loss = split_gains_and_losses(utilities)
        return self.gains.phi(gain) - self.losses.phi(loss)

    def advantages(self) -> Tensor:
        """The leave-one-out advantage of each outcome, in the order given."""
        return self._unsort(self.gains.advantages() - self.losses.advantages().flip(-1))

    def compute_error_flags(self) -> Tensor:
        """Return one flag for each of `ERROR_MESSAGES`, `[messages, ...]`."""
        lowest, highest = self.outcomes[..., 0], self.outcomes[..., -1]
        first_utility, last_utility = self.utilities[..., 0], self.utilities[..., -1]
        flags = [
            ~(lowest.isfinite() & highest.isfinite()),  # a sort puts NaN at an end
            ~self.utilities.sum(-1).isfinite(),
            (highest - lowest > 1e-9 * lowest.abs()) & (first_utility == last_utility),
            first_utility > last_utility,
        ]
        return torch.stack(torch.broadcast_tensors(*flags))

    def _unsort(self, ranked: Tensor) -> Tensor:
        return torch.empty_like(ranked).scatter_(-1, self.order.expand_as(ranked), ranked)


SATURATED = (
    "The utility gives different outcomes one value. Lower its curvature, or move the reference"
    " point closer to them."
)
ERROR_MESSAGES = (
    "A reward or outcome is NaN or infinite.",
    "The utility overflows or is NaN on these outcomes. Lower its curvature or rescale them.",
    SATURATED,
    "The utility gives a larger outcome a smaller value. It must be increasing.",
)


def raise_flagged_error(flags: Sequence[int], messages: Sequence[str] = ERROR_MESSAGES) -> None:
    """Raise `InputError` with the message of the first true flag."""
    for flag, message in zip(flags, messages, strict=True):
        if flag:
            raise InputError(message)


def split_gains_and_losses(utilities: Tensor) -> tuple[Tensor, Tensor]:
    """u+ and u-, with the gradient at 0 counted once."""
    gain = utilities.clamp(min=0)
    return gain, gain - utilities


def compute_tail_probabilities(probabilities: Tensor) -> Tensor:
    """P(this outcome or a later one), summed from the end so that rare events keep their digits."""
    tail = probabilities.flip(-1).cumsum(-1).flip(-1)
    return tail / tail[..., :1]


def sort(outcomes: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.sort`. A long row is sorted as integers, which on a CPU is several times faster."""
    integer = {torch.float32: torch.int32, torch.float64: torch.int64}.get(outcomes.dtype)
    if integer is None or not outcomes.is_cpu or outcomes.ndim > 1 or len(outcomes) < 2**15:
        return outcomes.sort(stable=True)
    bits = outcomes.detach().view(integer)
    # A float's bits rise with its magnitude, so those of a negative one are reversed.
    order = bits.where(bits >= 0, bits ^ torch.iinfo(integer).max).argsort(stable=True)
    return outcomes[order], order
