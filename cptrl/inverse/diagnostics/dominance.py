"""Model-free checks that responses are consistent with the amounts as they were read."""

import numpy as np
from scipy import special

from cptrl.errors import InputError
from cptrl.inverse.data.lotteries import Floats
from cptrl.inverse.data.observations import Integers
from cptrl.inverse.data.trials import Trials

_PLAUSIBLE_VIOLATION_RATE, _MAX_VIOLATION_RATE = 0.1, 0.2
_MAX_RELATIVE_RATE = 0.7  # of the rate at which the lower mean is chosen in the other trials
_SIGNIFICANCE_LEVEL = 0.001
_MIN_SIGNED_TRIALS, _MAX_OPPOSITE_SIGN_RATE = 5, 0.8


def check_dominance(trials: Trials, subject_indices: Integers, lapse: float) -> None:
    """Raise `InputError` if no increasing utility with plausible noise explains the responses.

    Args:
        subject_indices: `[trials]`.
        lapse: The rate of random choices that the user expects.
    """
    is_possible = trials.probabilities > 0
    lowest = trials.outcomes.min(-1, where=is_possible, initial=np.inf)
    highest = trials.outcomes.max(-1, where=is_possible, initial=-np.inf)
    if trials.equivalents is not None:
        _check_equivalent_signs(trials.equivalents, lowest[:, 0], highest[:, 0])
        return
    means = (trials.outcomes * trials.probabilities).sum(-1)
    differences = means[:, None, :] - means[:, :, None]  # of each alternative over each option
    regrets = differences.max(-1)
    # Noise explains violations between near-equal options, so only large differences count.
    is_large = (differences > 0) & (differences >= np.median(regrets.max(-1)))
    is_dominated = (is_large & (highest[:, :, None] <= lowest[:, None, :])).any(-1)
    chosen = np.arange(len(means)), trials.choices
    offers, violations = (trials.counts * x for x in (is_dominated.any(-1), is_dominated[chosen]))
    if not violations.any():
        return
    others = trials.counts - offers
    error_rate = others @ (regrets[chosen] > 0) / max(others.sum(), 1)
    max_rate = max(_MAX_VIOLATION_RATE, _MAX_RELATIVE_RATE * error_rate) + lapse / 2
    # The median leaves a minority of reverse-coded or random subjects to the per-subject checks.
    totals, counts = (np.bincount(subject_indices, x) for x in (offers, violations))
    median_rate = np.median(counts[totals > 0] / totals[totals > 0])
    count, total = counts.sum(), totals.sum()
    p_value = special.betainc(count, total - count + 1, _PLAUSIBLE_VIOLATION_RATE + lapse / 2)
    if median_rate > max_rate and p_value < _SIGNIFICANCE_LEVEL:
        row = int(violations.argmax())
        raise InputError(
            f"Dominated options are chosen far too often: in {count:,.0f} of the {total:,.0f}"
            f" trials that offer one, such as at most {highest[chosen][row] + 0:g} over at least"
            f" {lowest[row].max() + 0:g}. Write losses, including sure losses, with a minus sign,"
            " and check that the choices are not coded the wrong way round."
        )


def _check_equivalent_signs(equivalents: Floats, lowest: Floats, highest: Floats) -> None:
    for sign, mask in ((1, highest <= 0), (-1, lowest >= 0)):
        count, total = int((sign * equivalents[mask] > 0).sum()), int(mask.sum())
        if total >= _MIN_SIGNED_TRIALS and count > _MAX_OPPOSITE_SIGN_RATE * total:
            raise InputError(
                f"{count:,} certainty equivalents have the opposite sign to every outcome of their"
                " lottery. Write losses with a minus sign, in outcomes and equivalents alike."
            )
