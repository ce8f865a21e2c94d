"""Checks that the columns read as open, high, low and close are consistent with each other."""

import pandas as pd

from cptrl.tables.table import Table
from cptrl.trading.prices.anomalies import find_invalid_bars
from cptrl.trading.prices.column_names import match_name

_MIN_INVALID_FRACTION = 0.9
"""Below this fraction, invalid bars are errors in the data rather than in the choice of columns."""
_MAX_MOVE = 2
"""Ratio to the open that stands in for a missing high or low."""


def validate_ranges(
    table: Table, roles: dict[str, int], prices: pd.DataFrame, is_close_inferred: bool
) -> list[str]:
    """Raise if the high and low are swapped, or if the close is outside them on nearly every bar.

    Args:
        table: The source, for messages.
        roles: Column index by role.
        prices: The kept rows.
        is_close_inferred: Whether the close column was chosen by name rather than by option.

    Returns:
        The roles to drop: an unadjusted open, high and low that no raw close can scale.
    """
    if not any(table.names) and find_invalid_bars(prices).mean() > 0.5:
        raise table.make_error(
            "the table has no header, and its columns are not in the order open, high, low, close. "
            "Pass --open-column, --high-column, --low-column and --close-column."
        )
    if "high" in prices and "low" in prices:
        high, low = prices["high"].to_numpy(), prices["low"].to_numpy()
        if (high < low).sum() > max((high > low).sum(), 1 if len(prices) > 1 else 0):
            raise table.make_error(
                f"high and low are swapped: {table.format_label(roles['high'])} is below "
                f"{table.format_label(roles['low'])} in most rows. "
                f"Pass --high-column {roles['low'] + 1} --low-column {roles['high'] + 1}."
            )
    matches = {role: match_name(table.names[column]) for role, column in roles.items()}
    bounded, close = prices, matches["close"]
    if "open" in prices and close and close.rank >= 2:  # "Price" or "Value" may be a turnover
        bounds = {"high": prices["open"] * _MAX_MOVE, "low": prices["open"] / _MAX_MOVE}
        bounded = prices.assign(**{x: bounds[x] for x in bounds if x not in prices})
    invalid_fraction = find_invalid_bars(bounded, ("close",)).mean()
    adjusted = {role for role, match in matches.items() if match and match.is_adjusted}
    unadjusted = [x for x in ("open", "high", "low") if x in prices and x not in adjusted]
    if "close" in adjusted and unadjusted and invalid_fraction > 1 - _MIN_INVALID_FRACTION:
        return unadjusted
    if invalid_fraction > _MIN_INVALID_FRACTION:
        advice = "" if is_close_inferred else ", or none for the open, high and low"
        raise table.make_error(
            f"{table.format_label(roles['close'])} is outside the range of the other prices in "
            "nearly every row, so it is not the close of those bars. "
            f"Pass another --close-column{advice}."
        )
    return []
