"""Sorting and validation of a `TradingEnv`'s DataFrame."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from cptrl.errors import InputError
from cptrl.utils.lookahead import find_lookahead

_SORT_ADVICE = "Sort it with df.sort_index() before computing the features."


def sort_by_time(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` in ascending time order: the same object if sorted or not indexed by time."""
    times = table.index
    if pd.api.types.is_string_dtype(times):
        times = pd.to_datetime(times, format="ISO8601", errors="coerce", utc=True)
    is_time_indexed = isinstance(times, pd.DatetimeIndex | pd.PeriodIndex) and not times.hasnans
    if not is_time_indexed or times.is_monotonic_increasing:
        return table
    return table.iloc[np.argsort(times, kind="stable")]


def read_dataset(env: Any, path: str) -> pd.DataFrame:
    """Read one file of a `MultiDatasetTradingEnv`, sorting it before `env.preprocess` runs."""
    raw = pd.read_pickle(path)
    sorted_table = sort_by_time(raw)
    table: pd.DataFrame = env.preprocess(
        sorted_table if sorted_table is raw else sorted_table.copy()
    )
    if sorted_table is not raw and sort_by_time(table) is not table:
        table = env.preprocess(raw)  # `preprocess` reverses the table itself
    return table


def load_table(env: Any, table: pd.DataFrame | None = None) -> None:
    """Sort and validate `table`, by default `env.df`, and set it as the `TradingEnv`'s data."""
    original = env.df if table is None else table
    sorted_table = sort_by_time(original)
    if sorted_table is not env.df:
        # The library appends these to its copy, and would take them for the user's features.
        dynamic_columns = [
            f"dynamic_feature__{i}" for i in range(len(env.dynamic_feature_functions))
        ]
        env._set_df(sorted_table.drop(columns=dynamic_columns, errors="ignore"))
    prices = env._price_array = np.asarray(env._price_array, dtype=np.float64)
    if not (np.isfinite(prices) & (prices > 0)).all():
        raise InputError("Every close in a TradingEnv's table must be a positive number.")
    static_indices = range(env._nb_static_features)
    features = {env._features_columns[i]: env._obs_array[:, i] for i in static_indices}
    for name, values in features.items():
        if not np.isfinite(values).all():
            raise InputError(f"{name} has missing or infinite values. Drop those rows.")
    if features and sorted_table is not original:
        if leak := find_lookahead(features, {"close": prices}):
            raise InputError(
                f"The table is out of order, and {leak[0]} gives away the next prices:"
                f" it reveals {leak[1]}. {_SORT_ADVICE}"
            )
        warnings.warn(
            "The TradingEnv's table was out of order, and has been sorted. Any feature computed "
            f"from neighbouring rows in the old order leaks the future. {_SORT_ADVICE}",
            stacklevel=1,
        )
