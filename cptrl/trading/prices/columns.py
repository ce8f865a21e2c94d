"""Assignment of columns to roles: by option, else by name, else by content or position."""

import re
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from cptrl.tables.header import is_data_cell
from cptrl.tables.numbers import is_number, parse_numbers
from cptrl.tables.table import Table, normalize_name
from cptrl.tables.timestamps import is_numeric_column, resembles_timestamps
from cptrl.trading.prices import column_names
from cptrl.trading.prices.column_names import NameMatch, is_known, match_name
from cptrl.trading.prices.settings import ReadSettings

OHLCV = ("open", "high", "low", "close", "volume")
_OPTIONAL_ROLES = ("clock", "symbol", "open", "high", "low", "volume")


class _RoleAssignment:
    """Column index by role, starting from the columns named in the settings."""

    def __init__(self, table: Table, settings: ReadSettings) -> None:
        self.table = table
        names = {x: getattr(settings, f"{x}_column") for x in ("time", "close", *_OPTIONAL_ROLES)}
        self.disabled = {role for role in _OPTIONAL_ROLES if names[role] == "none"}
        self.columns = {
            role: table.find_column(name, f"--{role}-column")
            for role, name in names.items()
            if name is not None and role not in self.disabled
        }

    def list_unassigned(self) -> list[int]:
        return [c for c in range(len(self.table.names)) if c not in self.columns.values()]

    def assign_first(self, role: str, columns: Iterable[int]) -> None:
        """Assign the first unassigned one of `columns` to `role`, unless it is set or disabled."""
        if role in self.columns or role in self.disabled:
            return
        names, assigned = self.table.names, set(self.columns.values())
        for first in islice((column for column in columns if column not in assigned), 1):
            same_name = [c for c in self.list_unassigned() if names[c] == names[first] != ""]
            flag = "--close-column" if role == "adjusted" else f"--{role}-column"
            self.columns[role] = self.table.require_unique(same_name or [first], flag)

    def require(self, role: str, description: str, advice: str = "") -> int:
        if role not in self.columns:
            cause = f"found no {description} among {self.table.format_columns()}"
            raise self.table.make_error(f"{cause}. Pass --{role}-column{advice}.")
        return self.columns[role]


def assign_column_roles(table: Table, settings: ReadSettings) -> dict[str, int]:
    """Return the column index of each role in `table`.

    The roles "time" and "close" are required. The others are "clock", "symbol", "adjusted" and
    the rest of `OHLCV`.
    """
    roles = _RoleAssignment(table, settings)
    _assign_time(table, roles)
    _assign_by_name(table, roles, settings)
    if "close" not in roles.columns:
        _assign_by_position(table, roles)
    roles.require("close", "closing prices", ", or --symbol if each column is an asset")
    return roles.columns


def _assign_time(table: Table, roles: _RoleAssignment) -> None:
    unassigned, names = roles.list_unassigned(), table.names
    unnamed = [] if any(names) else unassigned
    named = _match_patterns(table, column_names.TIME_PATTERNS)
    dates = (c for c in unassigned if _holds_mostly(table, c, _is_date))
    for columns in (named, dates, unnamed[:1]):
        roles.assign_first("time", (c for c in columns if not _holds_mostly(table, c, _is_time)))
    if "time" not in roles.columns:
        numeric = [c for c in unassigned if not match_name(names[c])]
        numeric = [c for c in numeric if resembles_timestamps(_sample_numbers(table, c))]
        roles.assign_first("time", numeric if len(numeric) == 1 else [])
        roles.assign_first("time", (c for c in numeric if column_names.has_time_word(names[c])))
    if _is_date_only(table, time := roles.require("time", "column of times")):
        named = _match_patterns(table, column_names.TIME_OF_DAY_PATTERNS)
        roles.assign_first(
            "clock", (c for c in named if _holds_mostly(table, c, _is_time_or_digits))
        )
        # Beside unique dates, a time of day under another name may be that of the high or low.
        if unnamed or table.cells[time].head(1000).duplicated().mean() > 0.25:
            roles.assign_first(
                "clock", (c for c in unassigned if _holds_mostly(table, c, _is_time))
            )


def _assign_by_name(table: Table, roles: _RoleAssignment, settings: ReadSettings) -> None:
    matches = {c: x for c in roles.list_unassigned() if (x := match_name(table.names[c]))}
    ranked = sorted(matches, key=lambda column: matches[column].rank)

    def select(role: str, is_adjusted: bool, qualifier: str | None = None) -> list[int]:
        columns = (
            c for c in ranked if (matches[c].role, matches[c].is_adjusted) == (role, is_adjusted)
        )
        return [c for c in columns if qualifier in (None, matches[c].qualifier)]

    if "close" not in roles.columns:
        raw, adjusted = select("close", False), select("close", True)
        # "Adj Close" takes priority over "Value", which may be the turnover.
        is_raw_weaker = raw and adjusted and matches[raw[0]].rank >= 3 > matches[adjusted[0]].rank
        roles.assign_first("close", adjusted if is_raw_weaker else raw + adjusted)
    close = match_name(table.names[roles.columns["close"]]) if "close" in roles.columns else None
    if close is None or close.role != "close":
        close = NameMatch("close", 0, is_adjusted=False)
    if close.is_adjusted:
        if raw := [c for c in select("close", False, close.qualifier) if matches[c].rank < 3]:
            roles.columns["adjusted"] = roles.columns.pop("close")  # the others scale to it
            roles.assign_first("close", raw)
    elif settings.adjusted and settings.close_column is None:
        roles.assign_first("adjusted", select("close", True, close.qualifier))

    for role in ("open", "high", "low"):
        if close.is_adjusted and "adjusted" not in roles.columns:
            roles.assign_first(role, select(role, True, close.qualifier))
        roles.assign_first(role, select(role, False, close.qualifier) + select(role, False, ""))
    other_assets = {x.qualifier for x in matches.values() if x.role == "close"} - {
        close.qualifier,
        "",
    }
    volumes = select("volume", False) + select("volume", True)
    volumes = [column for column in volumes if matches[column].qualifier not in other_assets]
    if len(volumes) > 1:  # some exports fill one of several with zeros
        volumes.sort(key=lambda column: not (_sample_numbers(table, column) > 0).any())
    roles.assign_first("volume", volumes)

    # Among columns named by symbol, "C" is a company.
    is_letter = "close" in roles.columns and table.names[roles.columns["close"]].lower() == "c"
    is_alone = not {"high", "low"} <= {x.role for x in matches.values()}
    if is_letter and is_alone and settings.close_column is None and _find_series(table, roles):
        del roles.columns["close"]
        roles.disabled.add("close")


def _find_series(table: Table, roles: _RoleAssignment) -> list[int]:
    """Return the first unassigned columns that hold numbers."""
    samples = ((column, _sample_numbers(table, column)) for column in roles.list_unassigned())
    return list(islice((c for c, sample in samples if np.isfinite(sample).any()), len(OHLCV) + 1))


def _assign_by_position(table: Table, roles: _RoleAssignment) -> None:
    """Assign a single series to the close, or four or more unnamed ones to OHLCV in order."""
    series = _find_series(table, roles)
    if len(series) == 1 and roles.columns.keys().isdisjoint(OHLCV):
        name = table.names[series[0]]
        roles.assign_first("close", [] if is_known(normalize_name(name)) else series)
    elif len(series) >= 4 and not any(table.names):
        if len(series) > len(OHLCV):
            high, low, fifth = (_sample_numbers(table, series[i]) for i in (1, 2, 4))
            if ((low <= fifth) & (fifth <= high)).mean() > 0.9:  # an average price, not a volume
                del series[4]
        for role, column in zip(OHLCV, series, strict=False):
            roles.assign_first(role, [column])


def find_feature_columns(table: Table) -> dict[str, int]:
    """Return the index of each `feature_*` column by name."""
    features: dict[str, int] = {}
    for column, name in enumerate(table.names):
        name, is_feature = re.subn("(?i)^feature_", "feature_", name)
        if is_feature and features.setdefault(name, column) != column:
            raise table.make_error(
                f"two columns are named {table.format_label(column)}. Rename one."
            )
    return features


def _match_patterns(table: Table, patterns: Iterable[str]) -> list[int]:
    keys = list(enumerate(map(normalize_name, table.names)))
    return [column for pattern in patterns for column, key in keys if re.fullmatch(pattern, key)]


def _sample_numbers(table: Table, column: int) -> NDArray[np.float64]:
    return parse_numbers(table.cells[column].head(1000), table.decimal or ".")


def _holds_mostly(table: Table, column: int, predicate: Callable[[str], bool]) -> bool:
    """Return whether `predicate` holds for most of the first non-empty cells of `column`."""
    cells = [str(cell).strip() for cell in table.cells[column].head(100).dropna().head(9)]
    return 2 * sum(map(predicate, cells)) > len(cells)


def _is_date(cell: str) -> bool:
    return is_data_cell(cell) and not is_number(cell)


def _is_time(cell: str) -> bool:
    return bool(re.fullmatch(r"\d\d?(:.*| ?[AaPp][Mm])", cell))


def _is_time_or_digits(cell: str) -> bool:
    return _is_time(cell) or bool(re.fullmatch(r"\d{1,6}(\.0)?", cell))


def _is_date_only(table: Table, column: int) -> bool:
    """Return whether a timestamp column has no time of day."""
    if is_numeric_column(table.cells[column]):
        sample = _sample_numbers(table, column)
        return not ((sample >= 1e8) | (sample > np.floor(sample))).any()
    text = table.cells[column].head(1000).dropna().astype(str)
    return not text.str.contains(r"[1-9]\d?:|:0?[1-9]|[AaPp][Mm]$").any()
