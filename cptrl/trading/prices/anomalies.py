"""Anomaly detection in prices. Anomalies are reported, never changed: a real crash is data."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cptrl.tables.notes import Note
from cptrl.trading.prices.bars import format_duration, get_timestamps_us
from cptrl.utils.formatting import format_count

_DAY = pd.Timedelta(days=1)
_PRICE_TOLERANCE = 1e-6
SPLIT_RATIO = 1.9
"""Price ratio of a two-for-one split, less a typical daily move."""
_VOLUME_WINDOW = 24
_MAX_VOLUME_RATIO = 200
"""Ratio of mean volumes in adjacent windows above which a change of unit is reported."""


def detect_anomalies(prices: pd.DataFrame) -> Iterator[Note]:
    """Yield one note for each kind of anomaly in `prices`, as returned by `read_prices`."""
    if (is_invalid := find_invalid_bars(prices)).any():
        yield Note(
            f"{format_count(int(is_invalid.sum()), 'impossible bar')}, with a price outside "
            f"its high and low, first at {prices.index[int(is_invalid.argmax())]}. Kept unchanged.",
            "anomaly",
        )
    if len(prices) > 1:
        yield from _find_gaps(prices)
        yield from find_jumps(prices["close"])
        if "volume" in prices:
            yield from _find_volume_shifts(prices["volume"])


def find_invalid_bars(
    prices: pd.DataFrame, columns: tuple[str, ...] = ("open", "close")
) -> NDArray[np.bool_]:
    """Return a mask of the bars with one of `columns` outside their low-high range."""
    bounded_prices = {name: prices[name].to_numpy() for name in columns if name in prices}
    is_invalid = np.zeros(len(prices), dtype=bool)
    for name, sign, exceeds in (("high", 1, np.greater), ("low", -1, np.less)):
        if name in prices:
            bound = prices[name].to_numpy() * (1 + sign * _PRICE_TOLERANCE)
            for values in bounded_prices.values():
                is_invalid |= exceeds(values, bound)
    return is_invalid


def _find_gaps(prices: pd.DataFrame) -> Iterator[Note]:
    times, steps = pd.DatetimeIndex(prices.index), np.diff(get_timestamps_us(prices))
    sample = np.sort(steps[:: len(steps) // 10_000 + 1])
    median_step = pd.Timedelta(int(sample[(len(sample) - 1) // 2]), "us")
    # Daily bars of a market that closes at weekends also skip a holiday next to one.
    has_weekend_closure = median_step == _DAY and times.day_of_week.nunique() < 7
    max_step = 4.5 * _DAY if has_weekend_closure else 1.5 * median_step
    if count := int((steps > max_step // pd.Timedelta(1, "us")).sum()):
        longest_index = int(steps.argmax())
        start, end = times[longest_index : longest_index + 2]
        yield Note(
            f"{format_count(count, 'gap')} between bars that are usually "
            f"{format_duration(median_step)} apart. "
            f"The longest is {format_duration(end - start)}, after {start}.",
            "anomaly",
        )


def find_jumps(close: pd.Series) -> Iterator[Note]:
    """Yield a note if `close` changes by a factor of more than `SPLIT_RATIO` in one bar."""
    values = close.to_numpy()
    with np.errstate(over="ignore"):
        ratios = values[1:] / values[:-1]
    if len(jumps := np.flatnonzero((ratios > SPLIT_RATIO) | (ratios < 1 / SPLIT_RATIO))):
        bar = int(jumps[0]) + 1
        yield Note(
            f"The close about halves or doubles, or more, in {format_count(len(jumps), 'bar')}, "
            f"first from {values[bar - 1]:g} to {values[bar]:g} at {close.index[bar]}. "
            "Kept unchanged: check for a split or a wrong value.",
            "anomaly",
        )


def _find_volume_shifts(volume: pd.Series) -> Iterator[Note]:
    """Detect lasting level shifts, as when the unit changes from coins to dollars."""
    traded, window = volume[volume.to_numpy() > 0], _VOLUME_WINDOW
    sums = np.log(traded.to_numpy()).cumsum()
    # shifts[i] compares the window that starts at bar i + window + 1 with the one before it.
    shifts = np.abs(sums[2 * window :] - 2 * sums[window:-window] + sums[: -2 * window])
    shift_indices = np.flatnonzero(shifts > window * np.log(_MAX_VOLUME_RATIO))
    if len(shift_indices):
        runs = np.split(shift_indices, np.flatnonzero(np.diff(shift_indices) > window) + 1)
        starts = [str(traded.index[run[shifts[run].argmax()] + window + 1]) for run in runs[:5]]
        yield Note(
            f"Volume seems to change unit at {', '.join(starts)}{', ...' * (len(runs) > 5)}: its "
            f"level shifts over {_MAX_VOLUME_RATIO}-fold. Pass --volume-column none to ignore it.",
            "anomaly",
        )
