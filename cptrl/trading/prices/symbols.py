"""Selection of one asset from a table of several: by rows (long format) or columns (wide)."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import Any

import pandas as pd

from cptrl.tables.header import is_data_cell
from cptrl.tables.table import Table, normalize_name
from cptrl.tables.timestamps import is_numeric_column
from cptrl.trading.prices.column_names import SYMBOL_PATTERN, match_name
from cptrl.trading.prices.columns import OHLCV, assign_column_roles
from cptrl.trading.prices.settings import ReadSettings
from cptrl.utils.formatting import format_list, quote_value

_TEXT_SYMBOL_PATTERN = "pair|asset|coin|stock|security"  # with numbers, these may be prices
_ID_PATTERN = ".*(code|id|name|key)"
_MIN_REPEATED_FRACTION = 0.1


def is_symbol_name(key: str) -> bool:
    """Return whether `key`, a normalised column name, denotes symbols, which may be digits."""
    return bool(re.fullmatch(f"{SYMBOL_PATTERN}|code", key))


def select_asset(table: Table, settings: ReadSettings) -> tuple[dict[str, int], set[int]]:
    """Reduce `table` to the asset `settings.symbol`, and assign the roles of its columns.

    Returns:
        The column index of each role, and the indices of the columns of other assets.

    Raises:
        InputError: If the table holds several assets and `settings.symbol` is none of them.
    """
    symbol, other_columns = None, set[int]()
    is_long = any(is_symbol_name(normalize_name(name)) for name in table.names)
    labels = _find_header_symbols(table)
    if labels or (not is_long and (labels := _find_name_symbols(table, settings.symbol))):
        symbol = _resolve_wide_symbol(table, labels, settings)
        other_columns = {c for c in labels if symbol and labels[c].casefold() != symbol.casefold()}
    elif not is_long and (column := _find_series_column(table, settings.symbol)) is not None:
        symbol = table.names[column]
        options: dict[str, Any] = {f"{role}_column": "none" for role in OHLCV}
        options["close_column"] = str(column + 1)
        settings = replace(settings, **options)
    # Blank names hide these columns, and keep the numbers of the others.
    table.names = ["" if i in other_columns else name for i, name in enumerate(table.names)]

    roles = assign_column_roles(table, settings)
    if settings.symbol_column != "none":
        symbol = _select_rows(table, roles, None if symbol else settings.symbol) or symbol
    if symbol is not None and settings.symbol is not None:
        table.add_note("columns", f"Read the symbol {quote_value(symbol)}.")
    elif settings.symbol is not None:
        table.add_note("columns", "The table names no symbol, so --symbol has no effect.")
    return roles, other_columns


def _resolve_wide_symbol(
    table: Table, labels: dict[int, str], settings: ReadSettings
) -> str | None:
    if settings.symbol is None and settings.close_column is not None:
        return labels.get(table.find_column(settings.close_column, "--close-column")) or None
    symbols = (label for c, label in labels.items() if label and _is_close(table.names[c]))
    return _resolve_symbol(table, dict.fromkeys(symbols), settings.symbol)


def _resolve_symbol(table: Table, symbols: Collection[str], requested: str | None) -> str:
    if requested is None and len(symbols) == 1:
        return next(iter(symbols))
    if requested is None:
        cause = f"the table holds {len(symbols):,} symbols: {format_list(symbols)}"
        raise table.make_error(f"{cause}. Pass --symbol with one of them.")
    if matches := [symbol for symbol in symbols if _normalize(symbol) == _normalize(requested)]:
        return requested if requested in matches else matches[0]
    cause = f"--symbol {quote_value(requested)} is not among its symbols"
    raise table.make_error(f"{cause}: {format_list(symbols)}.")


def _is_close(name: str) -> bool:
    match = match_name(name)
    return match is not None and match.role == "close"


def _fill_forward(row: list[str]) -> list[str]:
    filled: accumulate[str] = accumulate(row, lambda previous, cell: cell or previous)
    return list(filled)


def _find_header_symbols(table: Table) -> dict[int, str]:
    """Return the symbol of each asset's columns, if a second header row gives them."""
    for row in table.header_rows:
        # A merged cell of a workbook has its text in the first column only.
        labels, filled_names = _fill_forward(row), _fill_forward(table.names)
        names = [filled_names[c] if row[c] else name for c, name in enumerate(table.names)]
        columns = [c for c, name in enumerate(names) if labels[c] and (row[c] or match_name(name))]
        closes = {(names[c], labels[c]) for c in columns if _is_close(names[c])}
        closes -= {(names[0], row[0])} if is_symbol_name(normalize_name(row[0])) else set()
        has_several = len(closes) > len({name for name, _ in closes})
        if has_several or (closes and is_symbol_name(normalize_name(row[0])) and all(row)):
            table.names, symbols = names, {label for _, label in closes}
            return {column: labels[column] for column in columns if labels[column] in symbols}
    return {}


def _find_name_symbols(table: Table, requested: str | None) -> dict[int, str]:
    """Return the symbol of each price or volume column, if names such as AAPL.Close give them."""
    matches = {c: match for c, name in enumerate(table.names) if (match := match_name(name))}
    closes = [match for match in matches.values() if match.role == "close"]
    best_rank = min(((match.rank, match.is_adjusted) for match in closes), default=None)
    best = [match for match in closes if (match.rank, match.is_adjusted) == best_rank]
    is_requested = requested is not None and (
        any(match.qualifier for match in best)
        or requested.casefold() in (match.affix.casefold() for match in closes)
    )
    if is_requested or len({match.affix for match in best}) > 1:
        affixes = {match.affix for match in closes}  # any other unqualified column is shared
        return {c: x.affix for c, x in matches.items() if x.qualifier or x.affix in affixes}
    return {}


def _find_series_column(table: Table, symbol: str | None) -> int | None:
    """Return the column named `symbol`, in a table with one column of closes for each asset."""
    if symbol is None or symbol.casefold() not in map(str.casefold, table.names):
        return None
    has_close = any(len(name) > 1 and _is_close(name) for name in table.names)
    return None if has_close else table.find_column(symbol, "--symbol")


def _select_rows(table: Table, roles: dict[str, int], requested: str | None) -> str | None:
    """Keep the rows of one symbol and return it, or return None if no column holds symbols."""
    columns = [roles["symbol"]] if "symbol" in roles else _find_symbol_columns(table, roles)
    labels = {column: _read_labels(table, column) for column in columns}
    # The header repeats where files were concatenated.
    symbols = {c: [x for x in labels[c].unique() if x not in ("", table.names[c])] for c in columns}
    if not (columns := [column for column in columns if symbols[column]]):
        return None
    key = _normalize(requested or "")
    column = max(columns, key=lambda c: (key in map(_normalize, symbols[c]), len(symbols[c]) > 1))
    symbol = _resolve_symbol(table, symbols[column], requested)
    if len(symbols[column]) > 1:
        roles["symbol"] = column
        table.reject_rows((labels[column] == "").to_numpy(bool), column, "not a symbol")
        table.set_cells(table.cells[(labels[column] == symbol).to_numpy(bool)])
    return symbol


def _normalize(symbol: str) -> str:
    """Remove differences of case and Unicode form. Punctuation is significant: T-A is not TA."""
    return unicodedata.normalize("NFKC", symbol).casefold().removesuffix(".")


def _read_labels(table: Table, column: int) -> pd.Series:
    """Return each row's symbol, in the first spelling that the table has for it."""
    labels = table.cells[column].convert_dtypes().astype("string").str.strip().fillna("")
    codes, index = labels.factorize()
    uniques = list(map(str, index))
    spellings = {_normalize(label): label for label in reversed(uniques)}
    return pd.Series(pd.Index([spellings[_normalize(label)] for label in uniques]).take(codes))


def _find_symbol_columns(table: Table, roles: dict[str, int]) -> list[int]:
    """Return the columns named as symbols, and any other that separates rows of equal time."""
    keys = {c: normalize_name(x) for c, x in enumerate(table.names) if c not in roles.values()}
    kinds = {column: table.cells[column].dtype.kind for column in keys}
    text = [c for c in keys if kinds[c] == "O" and not is_numeric_column(table.cells[c])]
    named = [c for c in keys if re.fullmatch(SYMBOL_PATTERN, keys[c])]
    named += [c for c in text if re.fullmatch(_TEXT_SYMBOL_PATTERN, keys[c])]
    ids = [c for c in keys if kinds[c] in "Oiu" and re.fullmatch(_ID_PATTERN, keys[c])]
    others = ids + [c for c in text if not is_data_cell(str(table.cells[c].iloc[0]))]
    if not (others := [column for column in others if column not in named]):
        return named
    times = pd.DataFrame({x: _encode(table, roles[x]) for x in ("time", "clock") if x in roles})
    repeated_fraction = times.duplicated().mean()
    for column in others:
        codes = _encode(table, column)
        is_grouped = 2 * codes.nunique() <= len(codes)
        if repeated_fraction:
            is_resolved = times.assign(symbol=codes).duplicated().mean() <= repeated_fraction / 2
            is_plausible = column in ids or repeated_fraction >= _MIN_REPEATED_FRACTION
            is_symbol = is_resolved and is_plausible
        else:  # one asset may follow another, with no time in common
            is_label = column in text and (column in ids or not any(table.names))
            is_symbol = is_label and codes.is_monotonic_increasing
        if is_grouped and is_symbol:
            return [*named, column]
    return named


def _encode(table: Table, column: int) -> pd.Series:
    cells = table.cells[column]
    cells = cells.astype("string") if cells.dtype == object else cells  # lists are unhashable
    return pd.Series(cells.factorize()[0])
