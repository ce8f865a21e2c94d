"""The reference problems with their preferences and optimal values."""

from dataclasses import dataclass

from cptrl.envs.finite import FiniteMDP
from cptrl.envs.problems.bets import casino, house_money, mixed_bet, one_choice
from cptrl.envs.problems.electricity import Electricity
from cptrl.envs.problems.traffic import busy_city, busy_town, scaling_grid
from cptrl.envs.registration import GRID_SIZES
from cptrl.preference import Preference
from cptrl.utility import Entropic, Prospect
from cptrl.weighting import Dual, PiecewiseLinear, TverskyKahneman


@dataclass(frozen=True)
class Case:
    """A problem under one preference. The values are recorded references, not computed here."""

    env: FiniteMDP | Electricity
    preference: Preference
    optimum: float
    """The optimal CPT value. For electricity, which has no exact solution, the best one known."""
    simpler: float | None = None
    """The best CPT value in a restricted policy class, for problems where that is suboptimal."""


def seeking() -> Preference:
    """The best tenth of outcomes gets half the weight."""
    return _build_distortion(0.1, 0.5)


def averse() -> Preference:
    """The worst tenth of outcomes gets 55% of the weight."""
    return _build_distortion(0.9, 0.45)


def very_seeking() -> Preference:
    """The best tenth of outcomes gets 90% of the weight."""
    return _build_distortion(0.1, 0.9)


def very_averse() -> Preference:
    """The worst tenth of outcomes gets 91% of the weight."""
    return _build_distortion(0.9, 0.09)


def cases() -> dict[str, Case]:
    """Build every reference case, keyed by name."""

    def build_casino_preference() -> Preference:
        return Preference(Prospect(0.95, 0.95, 1.5), TverskyKahneman(0.5), TverskyKahneman(0.5))

    return {
        "one-choice": Case(one_choice(), seeking(), 43 / 36, simpler=13 / 12),
        "house-money": Case(
            house_money(), Preference(Prospect(0.8, 0.8, 2.25)), 1.007858, simpler=0.880634
        ),
        "house-money-entropic": Case(house_money(), Preference.entropic(0.2), 1.050272),
        "mixed-bet": Case(
            mixed_bet(), _build_distortion(0.1, 0.5, Entropic(0.5)), 1.249890, simpler=1.232688
        ),
        **{f"scaling-grid-{n}": Case(scaling_grid(n), averse(), 1.0) for n in GRID_SIZES},
        "busy-town-neutral": Case(busy_town(), Preference(), 3.6),
        "busy-town-averse": Case(busy_town(), averse(), 3.0),
        "busy-city-neutral": Case(busy_city(), Preference(), 4.5),
        "busy-city-averse": Case(busy_city(), averse(), 4.0),
        "electricity-neutral": Case(Electricity(), Preference(), 0.287),
        "electricity-very-averse": Case(Electricity(), very_averse(), -0.324),
        "electricity-very-seeking": Case(Electricity(), very_seeking(), 0.827),
        "casino-5": Case(casino(5), build_casino_preference(), 3.00314, simpler=0.0),
        "casino-6": Case(casino(6), build_casino_preference(), 3.70125, simpler=0.0),
    }


def _build_distortion(
    tail_probability: float, weight: float, utility: Entropic | None = None
) -> Preference:
    """Assign `weight` to the best `tail_probability` of outcomes, whether gains or losses."""
    gain_weight = PiecewiseLinear([(tail_probability, weight)])
    return Preference(utility, gain_weight, Dual(gain_weight))
