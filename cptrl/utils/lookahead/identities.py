"""Exact identities between a feature and later prices.

A statistic of a month, or of the whole sample, has too few independent values for a correlation to
be significant. It equals that statistic to rounding error, which does not happen by chance.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from cptrl.utils.lookahead.series import (
    Array,
    compute_basis,
    compute_rank_scores,
    residualize,
    shift,
)

RELATIVE_TOLERANCE = 1e-6
"""Allows for a feature that was stored as float32."""
EXACT_TOLERANCE = 1e-12
MIN_MATCHING_FRACTION = 0.4
MAX_SEARCHED_PERIODS = 20
MIN_VOLATILITY_PERIODS = 8
MIN_REVERSALS = 8
"""A calendar feature that spans its range once changes direction less often than this."""
EXTREMUM_WINDOW = 10


def match_sample_scaling(values: Array, close: Array) -> str | None:
    """Describe the whole-sample statistic that `values` were scaled by, if there is one."""
    directions = np.sign(np.diff(values))
    if np.count_nonzero(np.diff(directions[directions != 0])) < MIN_REVERSALS:
        return None
    if _is_rescaled_close(values, close):
        tolerance = 10 * RELATIVE_TOLERANCE * values.std()
        statistics = {"highest": values.max(), "lowest": values.min(), "mean": values.mean()}
        for name, statistic in (statistics | {"last": values[-1]}).items():
            is_anchor = min(abs(statistic), abs(statistic - 1)) < tolerance
            if is_anchor and abs(statistic - values[0]) > tolerance:
                return f"the {name} close of the whole table, by which it is scaled"
    bounds = values.min(), values.max()
    if any(np.allclose(bounds, x, rtol=0, atol=1e-9) for x in ((0, 1), (-1, 1), (0, 100))):
        low, high = (np.flatnonzero(np.abs(values - bound) < 1e-9) for bound in bounds)
        # A trailing range also reaches its bounds: repeatedly if its window is short, and
        # otherwise slowly, at a new low or high.
        is_slow = np.diff(values).var() < 0.2 * values.var()
        is_trailing = _is_trailing_maximum(-close, low[0]) and _is_trailing_maximum(close, high[0])
        if len(low) == len(high) == 1 and not (is_slow and is_trailing):
            return "the minimum and maximum of the whole table, by which it is scaled"
    return None


def match_period_statistic(values: Array, prices: Mapping[str, Array]) -> str | None:
    """Describe the price of each unfinished period that `values` contain, if there is one."""
    close = prices["close"]
    for level in _generate_implied_prices(values, close):
        change = level - shift(level, 1)
        # A backfilled period has a constant level, and an interpolated one a constant change.
        for difference in (change, change - shift(change, 1)):
            is_start = np.abs(difference) > RELATIVE_TOLERANCE * close
            starts = np.r_[0, np.flatnonzero(is_start[1:]) + 1]
            if len(starts) < 0.6 * len(close) and (name := _match_periods(level, starts, prices)):
                return f"the {name} of each period of about {len(close) / len(starts):.0f} bars"
    return None


def match_period_volatility(values: Array, close: Array) -> str | None:
    """Describe the match if `values` are proportional to each unfinished period's volatility."""
    starts = np.r_[0, np.flatnonzero(np.diff(values)) + 1]
    lengths = np.diff(starts, append=len(close))
    if len(starts) < MIN_VOLATILITY_PERIODS or np.median(lengths) < 3:
        return None
    returns = np.log(close / shift(close, 1))
    deviations = returns - np.repeat(np.add.reduceat(returns, starts) / lengths, lengths)
    stds = np.sqrt(np.add.reduceat(deviations**2, starts) / (lengths - 1).clip(1))
    ratios = values[starts] / stds.clip(1e-12)
    errors = np.abs(ratios - np.median(ratios))
    if np.mean(errors < 0.01 * np.median(ratios)) >= 0.75 and stds.std() > 0.05 * stds.mean():
        return f"the volatility of each period of about {lengths.mean():.0f} bars"
    return None


def match_reversed_average(values: Array, close: Array) -> str | None:
    """Describe the match if `values` are a recursive average that starts at the last bar.

    A causal average moves towards the close on every bar, and a reversed one away from it.
    """
    moves_away = np.diff(values) * (values - close)[:-1] > 0
    if moves_away.mean() > 0.95 and abs(values[-1] / close[-1] - 1) < RELATIVE_TOLERANCE:
        return "an average of the later closes"
    return None


def _match_periods(
    level: Array, starts: NDArray[np.intp], prices: Mapping[str, Array]
) -> str | None:
    """Name the statistic that `level` equals at the end of the periods that begin at `starts`."""
    close = prices["close"]
    lengths = np.diff(starts, append=len(close))
    ends, min_bars = starts + lengths - 1, MIN_MATCHING_FRACTION * len(close)
    statistics = {
        "last close": close[ends],
        "mean close": np.add.reduceat(close, starts) / lengths,
        "highest close": np.maximum.reduceat(close, starts),
        "lowest close": np.minimum.reduceat(close, starts),
        "high": np.maximum.reduceat(prices.get("high", close), starts),
        "low": np.minimum.reduceat(prices.get("low", close), starts),
    }
    if len(starts) <= MAX_SEARCHED_PERIODS:  # as when pandas labels a week by its last midnight
        windows = (
            close[end + 2 : end + size // 2] for end, size in zip(ends, lengths, strict=True)
        )
        is_later = [x in window for x, window in zip(level[ends], windows, strict=True)]
        statistics["close after the end"] = np.where(is_later, level[ends], -close[ends])
    differs_from_close = np.abs(level[starts] / close[starts] - 1) > RELATIVE_TOLERANCE
    for name, statistic in statistics.items():
        errors = np.abs(level[ends] / statistic - 1)
        matches = (errors < RELATIVE_TOLERANCE) & (lengths > 1) & differs_from_close
        if matches.sum() < 3:  # so few could be within the tolerance by chance
            matches &= errors < EXACT_TOLERANCE
        if lengths @ matches >= min_bars:  # an earlier price may match honestly
            matches &= _find_first_bars(statistic, prices) > starts
        if lengths @ matches >= min_bars:
            return name
    return None


def _generate_implied_prices(values: Array, close: Array) -> Iterator[Array]:
    """Yield the prices that `values` imply if they are a price, or a gap from or ratio to one."""
    exponential = np.exp(values.clip(-50, 50))
    yield from (values, exponential, close + values, close - values)
    bars, change = np.arange(len(close)), values - shift(values, 1)
    if values.min() == 0 and values.max() in (1, 100):  # the top of a min-max scaling's range
        slopes = (close - shift(close, 1)) / np.where(np.abs(change) > 1e-12, change, np.inf)
        yield close + (values.max() - values) * slopes
    period_starts = np.maximum.accumulate(bars * (change != 0))
    for ratio in (values, 1 + values, exponential):
        if ratio.min() > 0.01 and ratio.max() < 100:
            yield from (close * ratio, close / ratio)
            yield from (close[period_starts] * ratio, shift(close, 1)[period_starts] * ratio)


def _find_first_bars(targets: Array, prices: Mapping[str, Array]) -> NDArray[np.intp]:
    """Return the first bar at which each of `targets` is a price, or the bar count if at none."""
    table = np.column_stack([x for name, x in prices.items() if name != "volume"])
    levels, first_indices = np.unique(table, return_index=True)
    indices = np.searchsorted(levels, targets * (1 - EXACT_TOLERANCE)).clip(max=len(levels) - 1)
    is_price = np.abs(levels[indices] - targets) <= EXACT_TOLERANCE * targets
    bars: NDArray[np.intp] = first_indices[indices] // table.shape[1]
    bars[~is_price] = len(table)
    return bars


def _is_rescaled_close(values: Array, close: Array) -> bool:
    """Return whether `values` are an increasing affine function of the close, its log or rank."""
    if (np.diff(values) * np.diff(close) < 0).any():  # avoids most regressions
        return False
    regressors = close, np.log(close), compute_rank_scores(close)
    errors = (np.abs(residualize(values, compute_basis([x]))).max() for x in regressors)
    return bool(min(errors) < 1e-3 * values.std() and len(np.unique(close)) > MIN_REVERSALS)


def _is_trailing_maximum(series: Array, index: np.intp) -> bool:
    return bool(series[index] == series[max(int(index) - EXTREMUM_WINDOW, 0) : index + 1].max())
