"""Validates the bars passed to a live trader, and merges them with those of earlier calls.

Every DataFrame here has a naive UTC index. The newest stored bar may have been unfinished, so a
change to it is a revision. A change to most earlier returns means another asset.
"""

import math

import numpy as np
import pandas as pd

from cptrl.errors import InputError
from cptrl.trading.features.indicators import FEATURE_WINDOW
from cptrl.trading.prices.anomalies import SPLIT_RATIO
from cptrl.trading.prices.bars import format_duration, validate_bar_length

_MAX_GAP = pd.Timedelta(days=14)  # longer than any exchange's holidays
_MAX_GAP_BARS = 4
_MIN_EARLY_HOUR = 10  # the UTC hour of midnight in the easternmost zone
_RETURN_TOLERANCE = 0.1  # as a fraction of the mean absolute return; it allows for rounding
_MIN_COMMON_BARS = 6  # among fewer, one corrected close changes most returns
_MIN_REVISION_LIMIT, _MAX_REVISION_STDS = 0.1, 10


def merge_bars(
    stored: pd.DataFrame | None, new: pd.DataFrame, bar_length: pd.Timedelta
) -> tuple[pd.DataFrame, list[str]]:
    """Merge `new` bars into the `stored` ones, which they may revise, extend or precede.

    Returns:
        The merged bars, and notes for the user.

    Raises:
        InputError: If `new` is of another asset, or ends too early or too far ahead.
    """
    newest = new.index[-1]
    # A bar may be labelled by its end, and a naive time may be up to a day ahead of UTC.
    if newest > get_current_time() + bar_length + pd.Timedelta(days=1):
        raise InputError(f"The newest bar is {newest}, which is in the future. Check its date.")
    if stored is None:
        _validate_gaps(new.tail(2), bar_length)
        return new, []
    last, notes = stored.index[-1], []
    if newest < last:
        raise InputError(
            f"The newest bar is {newest}, but {last} is already decided."
            " Use newer prices, or another --state."
        )
    if stored.index.intersection(new.index).empty:
        notes = _check_disjoint_bars(stored, new[new.index > last], bar_length)
    else:
        scale = _estimate_price_scale(stored, new)
        stored = stored * [scale if name in ("high", "low", "close") else 1.0 for name in stored]
    merged = new.combine_first(stored)[stored.columns]
    # A session's first or last bar may be short, but not a small fraction of the usual length.
    recent = merged.tail(2 if last < newest < last + bar_length / 4 else FEATURE_WINDOW)
    validate_bar_length(recent, bar_length.total_seconds(), "The prices so far")
    _validate_gaps(merged.loc[last:], bar_length)
    return merged, notes


def align_daily_times(stored: pd.DataFrame, new: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give daily bars from east of UTC the same timestamps in `stored` and `new`.

    The reader moves them forward to 00:00 UTC of their local date. It cannot tell that a lone bar
    is daily, so that keeps its time on the previous date, as do the bars of format 1 states.
    """
    stored_times, new_times = pd.DatetimeIndex(stored.index), pd.DatetimeIndex(new.index)
    if len(new) == 1 and stored_times.is_normalized and new_times[0].hour >= _MIN_EARLY_HOUR:
        return stored, new.set_axis(new_times.ceil("D"))
    # London's midnight is 00:00 UTC in winter, and 23:00 on the previous date in summer.
    is_early, is_midnight = (
        stored_times.hour >= _MIN_EARLY_HOUR,
        stored_times == stored_times.normalize(),
    )
    if new_times.is_normalized and (is_early | is_midnight).all():
        return stored.set_axis(stored_times.ceil("D")), new
    return stored, new


def check_staleness(prices: pd.DataFrame, bar_length: pd.Timedelta) -> list[str]:
    """Return a note with the newest bar's age, if a later bar should have finished by now."""
    newest, now = prices.index[-1], get_current_time()
    age = trading_time = now - newest
    if 5 not in pd.DatetimeIndex(prices.index).day_of_week:  # it does not trade on Saturdays
        weekend_days = np.busday_count(newest.date(), now.date(), weekmask="Sat Sun")
        trading_time -= pd.Timedelta(days=int(weekend_days) + (now.day_of_week > 4))
    if trading_time <= 2 * bar_length:
        return []
    return [f"The newest bar, {newest} UTC, is {format_duration(age)} old. Check for newer prices."]


def get_current_time() -> pd.Timestamp:
    """Return the current UTC time, without a zone."""
    return pd.Timestamp.now("UTC").tz_localize(None)


def _validate_gaps(bars: pd.DataFrame, bar_length: pd.Timedelta) -> None:
    gaps = bars.index.to_series().diff()
    if len(gaps := gaps[gaps > max(_MAX_GAP, _MAX_GAP_BARS * bar_length)]):
        raise InputError(
            f"The bar at {gaps.index[0]} is {format_duration(gaps.iloc[0])} after the one before"
            " it. Check its date, or pass the bars in between. After a trading halt, pass only the"
            " later bars, with another --state."
        )


def _check_disjoint_bars(
    stored: pd.DataFrame, new: pd.DataFrame, bar_length: pd.Timedelta
) -> list[str]:
    before, after, last = stored["close"].iloc[-1], new["close"].iloc[0], stored.index[-1]
    if not 1 / SPLIT_RATIO < after / before < SPLIT_RATIO:
        raise InputError(
            f"The close goes from {before:g} to {after:g}, as after a split or on another asset."
            f" Pass the prices from before {last} on, or another --state."
        )
    longest_gap = max([bar_length, *stored.index.diff()[1:]])
    if (gap := new.index[0] - last) < longest_gap + bar_length / 2:
        return []
    return [
        f"Treated the {format_duration(gap)} after {last} as one bar. Pass any bars in between."
    ]


def _estimate_price_scale(stored: pd.DataFrame, new: pd.DataFrame) -> float:
    """Return the factor by which a split or dividend rescaled the history, or reject the asset."""
    common, last = stored.index.intersection(new.index), stored.index[-1]
    ratios = (new.loc[common] / stored.loc[common]).filter(["high", "low", "close"])
    finished_ratios = ratios["close"][common < last].to_numpy()
    if len(common) == 1:
        is_same_asset, scale = _classify_single_bar(stored, new, ratios.iloc[0])
    else:
        times = common[common < last] if len(finished_ratios) > 1 else common
        closes = np.stack([stored["close"][times], new["close"][times]])
        returns = np.diff(np.log(closes))
        returns = returns[:, returns.any(0)]  # an illiquid asset's zero returns show nothing
        tolerance = _RETURN_TOLERANCE * abs(returns).sum() / max(returns.size, 1)
        changed_count = (abs(returns[0] - returns[1]) > tolerance).sum()
        is_same_asset = changed_count <= returns.shape[1] / 2 or bool(
            len(times) < _MIN_COMMON_BARS and np.isclose(finished_ratios, 1).any()
        )
        scale = float(np.median(finished_ratios[:3]))
    # A split comes with a newer bar.
    if not is_same_asset or (new.index[-1] == last and not 1 / SPLIT_RATIO < scale < SPLIT_RATIO):
        raise InputError(
            f"These are not the prices seen so far: the close at {common[-1]} was"
            f" {stored['close'][common[-1]]:g} and is now {new['close'][common[-1]]:g}. Use one"
            " --state for each asset. If it is the same asset, pass its whole history."
        )
    return scale


def _classify_single_bar(
    stored: pd.DataFrame, new: pd.DataFrame, ratios: "pd.Series[float]"
) -> tuple[bool, float]:
    """Return whether the only common bar is of the same asset, and the history's scale."""
    time, ratio = stored.index.intersection(new.index)[0], float(ratios["close"])
    is_uniform = np.allclose(ratios, ratio, rtol=1e-4)
    is_split = not 1 / SPLIT_RATIO < ratio < SPLIT_RATIO
    if new.index[-1] > stored.index[-1] and is_uniform and (is_split or len(ratios) > 1):
        return True, ratio
    if len(ratios) > 1:  # the range of a finished bar contains every earlier state of it
        before, after = stored.loc[time], new.loc[time]
        return bool(after["low"] <= before["high"] and before["low"] <= after["high"]), 1.0
    std = max(stored["close"], new["close"], key=len).tail(FEATURE_WINDOW).pct_change().std()
    limit = max(_MIN_REVISION_LIMIT, _MAX_REVISION_STDS * np.nan_to_num(std))
    return abs(math.log(ratio)) < limit and not is_split, 1.0
