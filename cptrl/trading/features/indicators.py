"""Observation features. Each bar's features depend only on that bar and earlier ones."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from cptrl.errors import InputError
from cptrl.tables.reader import Source
from cptrl.trading.prices import read_prices
from cptrl.utils.formatting import quote_value

FEATURE_WINDOW = 64


def compute_features(prices: pd.DataFrame) -> pd.DataFrame:
    """Compute the built-in features, and append the `feature_*` columns of `prices`.

    The built-in features do not depend on the unit of price or volume. The policy normalises them.

    Args:
        prices: Bars as `read_prices` returns them.

    Returns:
        A table with the index of `prices` and one column per feature.
    """
    log_prices = prices.filter(["high", "low", "close"]).apply(np.log)
    close = log_prices["close"]
    features = {"return": close.diff().fillna(0.0), "trend": close - _compute_trailing_mean(close)}
    if {"high", "low"} <= set(prices):
        features["range"] = log_prices["high"] - log_prices["low"]
        features["close_in_range"] = close - (log_prices["high"] + log_prices["low"]) / 2
    if "volume" in prices:
        relative_volume = prices["volume"] / _compute_trailing_mean(prices["volume"])
        features["volume"] = relative_volume.fillna(1.0).apply(np.log1p)
    return pd.DataFrame(features).join(prices.filter(regex="^feature_"))


def list_feature_inputs(prices: pd.DataFrame) -> list[str]:
    """Return the names of the columns that the features are computed from."""
    unused = {"open"} if {"high", "low"} <= set(prices) else {"open", "high", "low"}
    return [name for name in prices.columns if name not in unused]


def add_features(prices: Source, function: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    """Append custom features to a price table.

    Args:
        prices: A price file or DataFrame, as for `read_prices`.
        function: Maps the price table to a table of features with the same index.

    Returns:
        The prices with the columns of `function(prices)`, each prefixed with `feature_`.

    Raises:
        InputError: If `function` returns different values on a prefix of the bars, which means
            that it depends on later bars.
    """
    prices = read_prices(prices)
    features = pd.DataFrame(function(prices.copy()))
    if not features.index.equals(prices.index):
        raise InputError(
            f"function must return the prices' index, one row per bar ({len(prices)}),"
            f" got {len(features)} rows with a different index."
        )
    features = features.astype(float)
    tolerance = 1e-8 * features.abs().median().fillna(0.0).to_numpy()  # a feature has any scale
    for stop in {max(len(prices) * eighths // 8, 1) for eighths in (4, 5, 7)}:
        truncated = pd.DataFrame(function(prices[:stop].copy())).reindex_like(features[:stop])
        is_unchanged = np.isclose(
            truncated.astype(float), features[:stop], atol=tolerance, equal_nan=True
        ).all(0)
        if not is_unchanged.all():
            raise InputError(
                f"The feature {quote_value(features.columns[~is_unchanged][0])} changes when"
                " later bars are removed, so it looks ahead. Compute it from earlier bars only."
            )
    names = {name: "feature_" + str(name).removeprefix("feature_") for name in features}
    return read_prices(pd.concat([prices, features.rename(columns=names)], axis=1))


def _compute_trailing_mean(series: "pd.Series[float]") -> "pd.Series[float]":
    return series.rolling(FEATURE_WINDOW, min_periods=1).mean()
