"""The number of bars in a year, from the weekly trading calendar that the timestamps show."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cptrl.trading.prices.bars import estimate_bar_seconds, get_timestamps_us

_DAY = 86_400.0
_WEEK, _YEAR = 7 * _DAY, 365.25 * _DAY
_MIN_WEEKLY_SPAN = 4 * _WEEK
_MIN_OPEN_FRACTION = 0.92  # holidays close an exchange on at most about 20 weekdays a year


def estimate_bars_per_year(prices: pd.DataFrame, history: pd.DataFrame | None = None) -> float:
    """Return the annualisation factor of per-bar returns.

    Nights, weekends and holidays reduce it. Missing data, and where the bars start and end, do not.

    Args:
        prices: At least two bars.
        history: The longer series that `prices` is a slice of, used if it spans under four weeks.
    """
    if history is not None and np.ptp(get_timestamps_us(prices)) / 1e6 < _MIN_WEEKLY_SPAN:
        prices = history
    seconds, bar_seconds = get_timestamps_us(prices) / 1e6, estimate_bar_seconds(prices)
    if bar_seconds > 1.2 * _DAY:
        intervals = np.diff(seconds)
        return _YEAR / float(intervals[intervals <= 2.5 * bar_seconds].mean())
    count_bars = _count_by_week if np.ptp(seconds) >= _MIN_WEEKLY_SPAN else _count_by_day
    return count_bars(seconds, bar_seconds) * _YEAR / _WEEK


def _count_by_week(seconds: NDArray[np.float64], bar_seconds: float) -> float:
    """Return the mean bars per week, over seven-day windows that start on each day."""
    edges = np.arange(seconds[0] - bar_seconds / 2, seconds[-1], _DAY)
    indices = seconds.searchsorted(edges)
    counts = indices[7:] - indices[:-7]
    full_count = float(np.quantile(counts[counts > 0], 0.75, method="higher"))
    if full_count >= 0.999 * _WEEK / bar_seconds:  # it never closes, so every gap is missing data
        return _WEEK / bar_seconds
    # A week with three trading days had holidays, unless it borders on a gap of over a week.
    intervals = np.diff(seconds, prepend=seconds[0], append=seconds[-1])
    borders_gap = np.maximum(intervals[indices[:-7]], intervals[indices[7:]]) > _WEEK
    regular_counts = counts[(counts > 0.55 * full_count) & ~borders_gap]
    mean_count = float(regular_counts.mean()) if len(regular_counts) else full_count
    return max(mean_count, _MIN_OPEN_FRACTION * full_count)


def _count_by_day(seconds: NDArray[np.float64], bar_seconds: float) -> float:
    """Return bars per full day times trading days per week, for spans too short to count weeks."""
    days, counts = np.unique(seconds // _DAY, return_counts=True)
    weekdays = (days + 3) % 7  # 1970-01-01 was a Thursday
    # No gap means continuous trading, unless the bars cover exactly a five-day week.
    has_gaps = np.diff(seconds).max() > 1.5 * bar_seconds
    is_partial_week = bar_seconds < _DAY / 1.2 and np.ptp(seconds) < 4.5 * _DAY
    if not has_gaps and (5 in weekdays or is_partial_week):
        return _WEEK / bar_seconds
    full_count = float(np.quantile(counts, 0.75, method="higher"))
    return full_count * max(len(set(weekdays[counts > full_count / 2])), 5)
