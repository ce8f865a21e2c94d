"""Conversion of a table to validated bars in time order."""

from dataclasses import dataclass, fields, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cptrl.errors import InputError
from cptrl.tables.notes import Note
from cptrl.tables.reader import Source, read_table
from cptrl.tables.table import Table
from cptrl.tables.timestamps import read_timestamps
from cptrl.trading.prices.anomalies import detect_anomalies
from cptrl.trading.prices.bars import get_timestamps_us
from cptrl.trading.prices.column_names import is_known
from cptrl.trading.prices.columns import OHLCV, find_feature_columns
from cptrl.trading.prices.settings import ReadSettings
from cptrl.trading.prices.symbols import is_symbol_name, select_asset
from cptrl.trading.prices.validation import validate_ranges

Columns = dict[str, NDArray[np.float64]]

_PLACEHOLDERS = (
    *("N/A", "n/a", "N/a", "n.a.", "N.A.", "na", "#N/A", "#N/A N/A", "#NA", "<NA>", "NAN"),
    *("ND", "N/D", "None", "none", "Null", "nil", "\\N", "?", "---", "\N{EN DASH}", "\N{EM DASH}"),
)
"""Strings that denote a missing price or volume."""
_HAS_VOLUME = "cptrl_has_volume"
_MAX_REVISED_FRACTION = 0.05
"""More conflicting rows than this are not revisions, but several assets or incomplete times."""


@dataclass(frozen=True, eq=False)
class Inspection:
    """Prices, with one note for each inference, repair and anomaly."""

    prices: pd.DataFrame
    notes: tuple[Note, ...]


def read_prices(
    source: Source, settings: ReadSettings | None = None, **overrides: Any
) -> pd.DataFrame:
    """Read the bars of a file or DataFrame, oldest first.

    Args:
        source: A path or a DataFrame.
        settings: Read options. Those left unset are inferred.
        overrides: Fields of `ReadSettings` that replace those of `settings`.

    Returns:
        Finite float64 columns: `close`, and whichever of `open`, `high`, `low`, `volume` and
        `feature_*` the source has. The index is in UTC if the source gives a zone or Unix times.
    """
    return _load_prices(source, settings, overrides).prices


def inspect_prices(
    source: Source,
    settings: ReadSettings | None = None,
    *,
    keep_zero_volume: bool = False,
    **overrides: Any,
) -> Inspection:
    """Read prices as `read_prices` does, and add notes on the reading and on anomalies.

    With `keep_zero_volume`, a volume column of zeros is data and not a placeholder.
    """
    inspection = _load_prices(source, settings, overrides, keep_zero_volume)
    return Inspection(inspection.prices, (*inspection.notes, *detect_anomalies(inspection.prices)))


def _load_prices(
    source: Source,
    settings: ReadSettings | None,
    overrides: dict[str, Any],
    keep_zero_volume: bool = False,
) -> Inspection:
    options = [field.name for field in fields(ReadSettings)]
    if unknown := sorted(set(overrides) - set(options)):
        raise InputError(f"{unknown[0]} is not an option. They are: {', '.join(options)}.")
    settings = replace(settings or ReadSettings(), **overrides)
    table = read_table(source, settings, is_known, is_symbol_name)
    table.skip_bad_rows = settings.skip_bad_rows
    roles, other_asset_columns = select_asset(table, settings)
    _note_columns(table, roles, other_asset_columns)

    times = read_timestamps(table, roles["time"], roles.get("clock"), settings)
    # A slice of prices that have a volume keeps it, even if nothing traded in that slice.
    keep_zero_volume |= isinstance(source, pd.DataFrame) and source.attrs.get(_HAS_VOLUME, False)
    columns = _read_prices(table, roles)
    columns |= _read_volume(table, roles, keep_zero_volume or settings.volume_column is not None)
    prices = pd.DataFrame(columns | _read_features(table), times.rename("time"))
    if not table.kept.any():
        raise table.make_error(f"no row can be used. {table.notes[-1]}")
    kept_prices = prices if table.kept.all() else prices[table.kept]
    for role in validate_ranges(table, roles, kept_prices, settings.close_column is None):
        _note_dropped_column(table, roles[role], "is not adjusted as the close is")
        del prices[role]
    prices = _sort_and_deduplicate(table, prices, roles["time"], settings.repeated_times)
    if "volume" in prices:
        prices.attrs[_HAS_VOLUME] = True
    return Inspection(prices, tuple(cast("list[Note]", table.notes)))


def _note_columns(table: Table, roles: dict[str, int], other_asset_columns: set[int]) -> None:
    in_order = sorted(roles.items(), key=lambda item: item[1])
    assignments = ", ".join(
        f"{role} from {table.format_label(column)}" for role, column in in_order
    )
    table.add_note("columns", f"Took {assignments}.")
    used = {*roles.values(), *find_feature_columns(table).values(), *other_asset_columns}
    unused = [c for c in range(len(table.names)) if c not in used]
    if unused := [c for c in unused if table.names[c] or table.cells[c].notna().any()]:
        table.add_note(
            "columns", f"Columns not used: {', '.join(map(table.format_label, unused))}."
        )


def _note_dropped_column(table: Table, column: int, reason: str) -> None:
    table.add_note("dropped_rows", f"Left out {table.format_label(column)}, which {reason}.")


def _read_prices(table: Table, roles: dict[str, int]) -> Columns:
    price_roles = [role for role in (*OHLCV[:4], "adjusted") if role in roles]
    prices = {role: table.read_numbers(roles[role], _PLACEHOLDERS) for role in price_roles}
    if np.isnan(prices["close"]).any():
        stacked = np.stack(list(prices.values()))
        table.drop_rows(np.asarray(np.isnan(stacked).all(axis=0)), "no prices")
    for role in price_roles:
        if role != "close" and not (prices[role] > 0).any():
            _note_dropped_column(table, roles[role], "has no prices")
            del prices[role]
        elif role in ("close", "adjusted"):
            table.reject_rows(~(prices[role] > 0), roles[role], "not a positive price")

    # A missing price is filled from its own bar, which avoids look-ahead.
    close = prices["close"]
    for role, extremum in (("open", np.fmax), ("high", np.fmax), ("low", np.fmin)):
        if role in prices and (is_missing := ~(prices[role] > 0) & table.kept).any():
            table.reject_rows(prices[role] < 0, roles[role], "not a positive price")
            fill = close if role == "open" else extremum(prices.get("open", close), close)
            prices[role] = np.where(is_missing, fill, prices[role])
            bars = table.describe_rows(is_missing, "bar")
            table.add_note("repair", f"No {role} in {bars}: filled from the same bar.")

    if (adjusted := prices.pop("adjusted", None)) is not None:
        with np.errstate(all="ignore"):  # dropped rows may hold anything
            prices = {role: values * (adjusted / close) for role, values in prices.items()}
        prices["close"] = adjusted
        table.add_note(
            "repair",
            "Used adjusted prices, since a split or dividend is no loss. "
            "Pass --no-adjusted for the traded ones.",
        )
    return prices


def _read_volume(table: Table, roles: dict[str, int], allow_zeros: bool) -> Columns:
    if "volume" not in roles:
        return {}
    column = roles["volume"]
    volume = table.read_numbers(column, _PLACEHOLDERS + _find_constant_text(table, column))
    is_missing = np.isnan(volume)
    values = volume[table.kept & ~is_missing]
    is_constant = not len(values) or values.min() == values.max()
    if is_constant and not (values >= 0 if allow_zeros else values > 0).any():
        _note_dropped_column(table, column, "holds only a placeholder")
        return {}
    table.reject_rows(volume < 0, column, "a negative volume")
    if (is_missing := is_missing & table.kept).any():
        volume = np.where(is_missing, 0.0, volume)
        bars = table.describe_rows(is_missing, "bar")
        table.add_note("repair", f"No volume in {bars}: taken as 0.")
    return {"volume": volume}


def _find_constant_text(table: Table, column: int) -> tuple[str, ...]:
    """Return the one string that fills `column`, if there is one."""
    cells = table.cells[column]
    uniques = cells.dropna().astype(str).str.strip().unique() if cells.dtype.kind == "O" else ()
    return tuple(uniques) if len(uniques) == 1 else ()


def _read_features(table: Table) -> Columns:
    features = {}
    for name, column in find_feature_columns(table).items():
        features[name] = table.read_numbers(column)
        empty = np.isnan(features[name]) | ~table.kept
        if empty.all():
            raise table.make_error(
                f"{table.format_label(column)} has no values. Remove that column."
            )
        # A rolling indicator is empty until its window fills, at one end of the file.
        is_warm_up = np.logical_and.accumulate(empty) | np.logical_and.accumulate(empty[::-1])[::-1]
        table.drop_rows(is_warm_up, f"{table.format_label(column)} has no value there")
        table.reject_rows(empty, column, "between rows that have it")
    return features


def _sort_and_deduplicate(
    table: Table, prices: pd.DataFrame, time_column: int, duplicate_policy: str
) -> pd.DataFrame:
    """Return the kept rows, oldest first, one for each timestamp."""
    times = get_timestamps_us(prices)
    if table.kept.all() and (times[1:] > times[:-1]).all():
        return prices
    rows = np.flatnonzero(table.kept)
    steps = np.diff(times[rows])
    if (steps < 0).any():
        order = "out of order" if (steps > 0).any() else "newest first"
        table.add_note("repair", f"Sorted the rows, which were {order}.")
        rows = rows[np.argsort(times[rows], kind="stable")]
    duplicate_indices = np.flatnonzero(np.diff(times[rows]) == 0)
    earlier, later = rows[duplicate_indices], rows[duplicate_indices + 1]
    differs = (prices.iloc[earlier].to_numpy() != prices.iloc[later].to_numpy()).any(axis=1)
    if duplicate_policy == "refuse" and differs.any():
        first, second = int(earlier[differs][0]), int(later[differs][0])
        advice = "Pass --symbol-column for several assets, or --time-column or --clock-column"
        if differs.sum() <= max(1, _MAX_REVISED_FRACTION * len(rows)):
            advice = "If one is a revision, pass --repeated-times first or last"
        raise table.make_error(
            f"{table.describe_cell(second, time_column)}, the same time as "
            f"{table.locate_row(first)}, but the values differ. {advice}.",
            second,
        )
    dropped = np.zeros(len(prices), dtype=bool)
    dropped[earlier if duplicate_policy == "last" else later] = True
    table.drop_rows(dropped, "a repeated time")
    return prices.iloc[rows[table.kept[rows]]]
