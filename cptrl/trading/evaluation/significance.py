"""Significance of a ledger's excess return and CPT value, by paired bootstraps."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from cptrl.preference import Preference
from cptrl.rollouts.intervals import MIN_SAMPLE_SIZE, estimate_value_interval
from cptrl.trading.evaluation.ledger import (
    compute_episode_outcomes,
    count_liquidations,
    simulate_constant_position,
)
from cptrl.trading.simulator.market import Market
from cptrl.utils.bootstrap import Array, compute_sum_margins
from cptrl.utils.formatting import format_count

_MIN_BLOCKS = 6
_ZERO_TOLERANCE = 1e-6
_MAX_CASH_EXPOSURE = 0.02


class DifferenceEstimate(NamedTuple):
    """A difference from a baseline, with its 95% interval. An open bound is None."""

    estimate: float
    low: float | None = None
    high: float | None = None

    @property
    def is_significant(self) -> bool:
        return self.low is not None and self.low > _ZERO_TOLERANCE


class SignificanceResult(NamedTuple):
    edge: bool
    headline: str
    reason: str
    leads: dict[str, DifferenceEstimate]
    """Excess log return over cash and over a constant position of the same mean exposure."""


def assess_significance(market: Market, ledger: pd.DataFrame) -> SignificanceResult:
    """Test the excess log return over both baselines, each at one-sided 2.5%.

    Args:
        market: The bars that `ledger` covers.
        ledger: The strategy's ledger, one row a bar.
    """
    exposure, returns = float(ledger["position"].mean()), ledger["log_return"]
    matched = simulate_constant_position(market, exposure)["log_return"]
    leads = {
        "cash": estimate_excess_return(returns),
        "same exposure": estimate_excess_return(returns - matched),
    }
    labels = {"cash": "cash", "same exposure": f"a constant position of {exposure:+z.2f}"}
    failed = [labels[name] for name, lead in leads.items() if not lead.is_significant]
    headline = "No edge shown"
    if count := count_liquidations(market, ledger):
        reason = (
            f"The account was liquidated in {format_count(count, 'period')}, so no edge is claimed."
        )
    elif not failed:
        reason = f"After costs it beat {' and '.join(labels.values())} significantly."
        return SignificanceResult(True, "An edge is shown", reason, leads)
    elif ledger["position"].abs().mean() < _MAX_CASH_EXPOSURE:
        headline = "This preference stays in cash"
        reason = "No edge shown: it almost never takes a position, which is often optimal."
    elif leads["cash"].low is None:
        reason = "There are too few bars for a significance test."
    else:
        reason = f"After costs it did not beat {' or '.join(failed)} significantly."
    return SignificanceResult(False, headline, reason, leads)


def estimate_excess_return(differences: "pd.Series[float]") -> DifferenceEstimate:
    """Sum per-bar `differences`, with a studentised bootstrap interval over about √n blocks."""
    total, block_count = float(differences.sum(skipna=False)), math.isqrt(len(differences))
    if block_count < _MIN_BLOCKS or not math.isfinite(total):  # infinite after a bankruptcy
        return DifferenceEstimate(total)
    starts = np.arange(block_count) * len(differences) // block_count
    below, above = compute_sum_margins(np.add.reduceat(differences.to_numpy(), starts))
    return DifferenceEstimate(total, total - below, total + above)


def estimate_value_difference(
    market: Market, ledger: pd.DataFrame, baseline: pd.DataFrame, preference: Preference
) -> DifferenceEstimate:
    """Estimate the CPT value of `ledger` minus that of `baseline`, paired by episode."""
    pair = np.stack([compute_episode_outcomes(market, x).numpy() for x in (baseline, ledger)])
    return estimate_paired_difference(preference, pair[1], pair[0])


def estimate_paired_difference(
    preference: Preference, outcomes: Array, baseline: Array
) -> DifferenceEstimate:
    """Estimate the CPT value of `outcomes` minus that of `baseline`, both `[episodes]`.

    The two values' intervals are combined by the method of variance estimates recovery (MOVER).
    """
    pair = np.stack([baseline, outcomes])
    estimate = preference.value(pair).diff().item()
    if len(outcomes) < MIN_SAMPLE_SIZE:
        return DifferenceEstimate(estimate)
    if np.abs(outcomes - baseline).max() <= _ZERO_TOLERANCE:
        return DifferenceEstimate(estimate, estimate, estimate)
    # A constant outcome, such as that of cash, has no sampling error.
    is_random = np.ptp(pair, axis=1) > _ZERO_TOLERANCE
    (baseline_below, baseline_above), margins = (
        _compute_margins(preference, x) if random else (0.0, 0.0)
        for x, random in zip(pair, is_random, strict=True)
    )
    influences = preference.advantages(pair).numpy()
    is_defined = is_random.all() and influences.std(1).all()
    correlation = float(np.corrcoef(influences)[0, 1]) if is_defined else 0.0
    below = _combine_margins(margins[0], baseline_below, baseline_above, correlation)
    above = _combine_margins(margins[1], baseline_above, baseline_below, correlation)
    low, high = (x if math.isfinite(x) else None for x in (estimate - below, estimate + above))
    return DifferenceEstimate(estimate, low, high)


def _compute_margins(preference: Preference, outcomes: Array) -> tuple[float, float]:
    """The distances from the CPT value down and up to the bounds of its interval."""
    low, high, _ = estimate_value_interval(preference, outcomes)
    value = preference.value(outcomes).item()
    return value - low, high - value


def _combine_margins(margin: float, same: float, opposite: float, correlation: float) -> float:
    """The margin of a difference, given the baseline's on the same side and on the opposite one."""
    # The more the two estimates are correlated, the more their errors lie on the same side.
    shared = max(correlation, 0) ** 2
    other = shared * same + (1 - shared) * opposite if math.isfinite(same) else opposite
    if math.isinf(margin + other):
        return math.inf
    return math.sqrt(max(margin**2 + other**2 - 2 * correlation * margin * other, 0))
