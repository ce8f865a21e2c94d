"""Ride now, or wait for the surge price to fall. The constants are invented."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cptrl.envs.finite import FiniteMDP
from cptrl.envs.finite.tables import BYTES_PER_OUTCOME_TUPLE, Outcome
from cptrl.errors import InputError
from cptrl.utils.devices import check_memory
from cptrl.utils.validation import validate_integer, validate_number

_MULTIPLIERS = (1.0, 1.4, 1.8, 2.2)
_CHAIN = (
    (0.876, 0.099, 0.017, 0.008),
    (0.347, 0.412, 0.167, 0.074),
    (0.106, 0.353, 0.259, 0.282),
    (0.086, 0.219, 0.143, 0.552),
)
_TRIP_MINUTES = {10: 0.3, 15: 0.5, 25: 0.2}
_TRIP_VALUE, _BASE_FARE, _FARE_PER_MINUTE, _WAITING_COST = 10, 4, 0.2, 1


def ride_sharing(
    chain: ArrayLike = _CHAIN,
    multipliers: ArrayLike = _MULTIPLIERS,
    waits: int = 5,
    discount: float = 0.95,
) -> FiniteMDP:
    """Build the MDP in which a rider waits (action 0) or rides (1), which ends the episode.

    The state is time · levels + surge level, and the last state is terminal. The initial surge
    level is uniformly distributed.

    Args:
        chain: `chain[i, j]` is the probability that the surge moves from level i to level j.
        multipliers: The fare multiplier of each level, in increasing order.
        waits: The number of waits after which the ride is forced.
        discount: As for `FiniteMDP`.
    """
    validate_integer("waits", waits, 0)
    levels, chain = _validate_multipliers(multipliers), _convert_to_array("chain", chain)
    level_count, terminal_state = len(levels), (waits + 1) * len(levels)
    if chain.shape != (level_count, level_count):
        raise InputError(f"chain must be {level_count} × {level_count}, got {chain.shape}.")
    outcome_count = terminal_state * (level_count + len(_TRIP_MINUTES))
    check_memory(outcome_count * BYTES_PER_OUTCOME_TUPLE, "cpu", "Lower waits.")
    trips = [(p, _BASE_FARE + _FARE_PER_MINUTE * minutes) for minutes, p in _TRIP_MINUTES.items()]

    def build_actions(time: int, level: int) -> list[list[Outcome]]:
        offset = (time + 1) * level_count
        wait = [(p, offset + index, -_WAITING_COST) for index, p in enumerate(chain[level])]
        ride = [(p, terminal_state, _TRIP_VALUE - levels[level] * fare) for p, fare in trips]
        return [[*wait] if time < waits else [], [*ride]]

    states = [build_actions(*divmod(state, level_count)) for state in range(terminal_state)]
    start = (np.arange(terminal_state + 1) < level_count) / level_count
    return FiniteMDP.from_outcomes([*states, []], start, discount)


def surge_chain(
    prices: ArrayLike, multipliers: ArrayLike = _MULTIPLIERS, base_price: float | None = None
) -> NDArray[np.float64]:
    """Estimate the `chain` of `ride_sharing`, `[levels, levels]`, from a price series.

    Args:
        prices: Prices one waiting step apart. NaN marks a gap.
        multipliers: Each price is assigned to the multiplier nearest to price / `base_price`.
        base_price: The price without surge. The default is the minimum of `prices`.
    """
    levels = _validate_multipliers(multipliers)
    series = _convert_to_array("prices", prices).squeeze()
    observed = series[~np.isnan(series)]
    if series.ndim != 1 or len(observed) < 2 or not 0 < observed.min() <= observed.max() < np.inf:
        raise InputError("prices must be one series of at least two positive numbers.")
    base = observed.min() if base_price is None else base_price
    validate_number("base_price", base, 1e-300)
    indices = np.abs(series[:, None] / base - levels).argmin(-1)
    counts = np.zeros((len(levels), len(levels)))
    np.add.at(counts, (indices[:-1], indices[1:]), ~np.isnan(np.diff(series)))
    for multiplier in levels[counts.sum(-1) == 0][:1]:
        raise InputError(
            f"prices has no transition from {multiplier:g} times the base price of {base:g}."
            " Change multipliers or base_price."
        )
    return np.asarray(counts / counts.sum(-1, keepdims=True))


def _validate_multipliers(multipliers: ArrayLike) -> NDArray[np.float64]:
    levels = _convert_to_array("multipliers", multipliers)
    if levels.ndim != 1 or not len(levels) or not (np.diff(levels, prepend=0) > 0).all():
        raise InputError(f"multipliers must be increasing positive numbers, got {levels.tolist()}.")
    return levels


def _convert_to_array(name: str, numbers: ArrayLike) -> NDArray[np.float64]:
    try:
        return np.array(numbers, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, such as a column of a DataFrame.") from None
