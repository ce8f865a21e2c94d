"""Bar timestamps: bar length, time ranges, the default horizon and lookup by time."""

from collections.abc import Iterable
from datetime import datetime
from itertools import chain

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cptrl.errors import InputError

_BAR_LENGTH_TOLERANCE = 1.2  # month lengths vary, and daylight saving changes day lengths
_MIN_EPISODE_COUNT = 50  # a 20% test split then has ten episodes
_MIN_HORIZON = 5

type TimeRange = tuple[str, str]
"""A first and a last timestamp, as ISO 8601 text."""


def get_timestamps_us(prices: pd.DataFrame) -> NDArray[np.int64]:
    """Return each bar's timestamp in microseconds, `[bars]`. Naive timestamps count as UTC."""
    return prices.index.to_numpy("datetime64[us]").view(np.int64)


def estimate_bar_seconds(prices: pd.DataFrame) -> float:
    """Return the lower quartile of the bar intervals, which market closures can only lengthen."""
    return float(np.quantile(np.diff(get_timestamps_us(prices)), 0.25, method="lower")) / 1e6


def get_time_range(prices: pd.DataFrame) -> TimeRange:
    """Return the first and last timestamp of `prices`, which must have a bar."""
    return prices.index[0].isoformat(), prices.index[-1].isoformat()


def merge_time_ranges(ranges: Iterable[TimeRange]) -> TimeRange:
    """Return the shortest range that contains all of `ranges`."""
    first, *_, last = sorted(chain(*ranges), key=_parse_utc)
    return first, last


def has_overlap(first: TimeRange, second: TimeRange) -> bool:
    """Return whether two ranges share more than one instant, and so share a return."""
    starts, ends = (map(_parse_utc, times) for times in zip(first, second, strict=True))
    return bool(max(starts) < min(ends))


def find_bar_range(prices: pd.DataFrame, time_range: TimeRange) -> range:
    """Return the indices of the bars within `time_range`, including both ends."""
    first, last = map(pd.Timestamp, time_range)
    return range(
        find_bar_index(prices, first), find_bar_index(prices, last + pd.Timedelta(1, "us"))
    )


def get_default_horizon(prices: pd.DataFrame) -> int:
    """Return 128, or 21 for daily and longer bars, reduced if that gives too few episodes."""
    is_daily = len(prices) > 1 and estimate_bar_seconds(prices) * _BAR_LENGTH_TOLERANCE > 86_400
    return max(min(21 if is_daily else 128, len(prices) // _MIN_EPISODE_COUNT), _MIN_HORIZON)


def validate_bar_length(prices: pd.DataFrame, expected_seconds: float, source_name: str) -> None:
    """Raise `InputError` unless the bars of `prices` are about `expected_seconds` apart."""
    if len(prices) < 2:
        return
    seconds = estimate_bar_seconds(prices)
    # With three bars or fewer, a long interval may be a weekend.
    is_too_long = seconds > expected_seconds * _BAR_LENGTH_TOLERANCE and len(prices) > 3
    if is_too_long or seconds < expected_seconds / _BAR_LENGTH_TOLERANCE:
        expected, actual = (
            format_duration(pd.Timedelta(seconds=x)) for x in (expected_seconds, seconds)
        )
        raise InputError(f"{source_name}: bars are {actual} apart, but the agent needs {expected}.")


def format_duration(duration: pd.Timedelta) -> str:
    """Format `duration` in its largest unit, such as "3 hours"."""
    for unit in ("day", "hour", "minute"):
        if (count := duration / pd.Timedelta(f"1 {unit}")) >= 1:
            return f"{count:.4g} {unit}{'s' * (count != 1)}"
    return f"{duration.total_seconds():g} s"


def find_bar_index(prices: pd.DataFrame, time: str | pd.Timestamp) -> int:
    """Return the index of the first bar at or after `time`, or `len(prices)` if there is none."""
    try:
        timestamp = pd.Timestamp(datetime.fromisoformat(time)) if isinstance(time, str) else time
    except ValueError:
        raise InputError(f"{time!r} is not a date like 2024-01-31 or 2024-01-31T09:30.") from None
    return int(get_timestamps_us(prices).searchsorted(timestamp.as_unit("us").asm8.view(np.int64)))


def _parse_utc(time: str) -> np.datetime64:
    return pd.Timestamp(time).asm8
