"""The time range of a `TradingEnv`'s DataFrame."""

import pandas as pd


def find_time_range(table: pd.DataFrame) -> tuple[str, str] | None:
    """Return the first and last timestamp in ISO 8601, or None if `table` has no timestamps.

    They come from the first index level or column that holds dates, periods or ISO 8601 text.
    """
    levels = map(table.index.get_level_values, range(table.index.nlevels))
    for values in (*levels, *(pd.Index(column) for _, column in table.items())):
        if isinstance(values, pd.PeriodIndex):
            values = values.to_timestamp()
        elif values.dtype.kind == "O":  # text, or date objects
            try:
                values = pd.to_datetime(values, format="ISO8601", errors="coerce")
            except ValueError:  # several UTC offsets, as across a change to summer time
                values = pd.to_datetime(values, format="ISO8601", errors="coerce", utc=True)
        if isinstance(values, pd.DatetimeIndex) and values.notna().any():
            return values.min().isoformat(), values.max().isoformat()
    return None
