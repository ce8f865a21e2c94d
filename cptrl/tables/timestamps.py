"""Timestamp columns stored as datetimes, numbers or text. One format must fit all rows."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format

from cptrl.tables import date_formats, time_zones
from cptrl.tables.date_formats import TIME_OF_DAY_PATTERN, Timestamps, parse_format
from cptrl.tables.numbers import infer_decimal, is_number, parse_numbers
from cptrl.tables.settings import TableSettings
from cptrl.tables.table import Table
from cptrl.utils.formatting import quote_value

_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NUMERIC_UNITS = (*_TICKS_PER_SECOND, "serial")
_SERIAL_EPOCH = 25_569
_COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_FIELD_NAMES = {"d": "day", "m": "month", "b": "month", "Y": "year", "y": "two-digit year"}
_MIN_TIME, _MAX_TIME = np.datetime64("1700", "us"), np.datetime64("2200", "us")

_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = 6.3e8, 4.1e9  # 1990 and 2100

FactorizedText = tuple[NDArray[np.intp], pd.Series]
"""Each row's index into the unique strings of a column, and those strings."""


class ParsedTimes(NamedTuple):
    values: Timestamps
    is_utc: bool = False
    local_times: Timestamps | None = None
    """Times on the local date of each row, if `values` were converted from another zone."""


def read_timestamps(
    table: Table, column: int, clock_column: int | None, settings: TableSettings
) -> pd.DatetimeIndex:
    """Parse the timestamp of each row, rejecting the rows that have none.

    Args:
        table: The table, which receives notes on the inferred format.
        column: Index of the date or timestamp column.
        clock_column: Index of a separate time-of-day column, if there is one.
        settings: Supplies `date_format` and `day_first`.

    Returns:
        Microsecond timestamps, `[rows]`: UTC if the table gives a zone or Unix times, else naive.
        A daily row whose UTC time falls before its local date is moved to 00:00 UTC of that date.
    """
    text_column = column if clock_column is None else clock_column
    if zoned := time_zones.split_zone_names(table.cells[text_column]):
        table.cells = table.cells.copy(deep=False)
        table.cells[text_column], zone_names = zoned
    timestamps, utc, local_times = _parse_column(table, column, clock_column, settings)
    if zoned and not utc:
        local_times, utc = timestamps, True
        timestamps = time_zones.convert_to_utc(local_times, zone_names)
        is_unresolved = np.isnat(timestamps) & ~np.isnat(local_times)
        table.reject_rows(is_unresolved, text_column, "not a unique time in a named zone")
    if local_times is not None and time_zones.is_daily(timestamps):
        local_dates = local_times.astype("datetime64[D]")
        if (is_early := timestamps < local_dates).any():
            timestamps = np.where(is_early, local_dates, timestamps)
            table.add_note("format", "Moved daily times to 00:00 UTC, to keep their local dates.")
    ticks = timestamps.view(np.int64)  # NaT is the least integer
    is_invalid = (ticks < _MIN_TIME.astype(np.int64)) | (ticks > _MAX_TIME.astype(np.int64))
    table.reject_rows(is_invalid, column, "not a time like the others", "--date-format")
    return pd.DatetimeIndex(ticks, dtype="datetime64[us, UTC]" if utc else "datetime64[us]")


def _parse_column(
    table: Table, column: int, clock_column: int | None, settings: TableSettings
) -> ParsedTimes:
    cells, date_format = table.cells[column], settings.date_format
    if cells.dtype.kind == "M" and clock_column is None:
        return _convert_index(pd.DatetimeIndex(cells))
    if date_format is not None and date_format not in _NUMERIC_UNITS:
        return _parse_with_format(table, column, clock_column, date_format)
    if date_format is None and not is_numeric_column(cells):
        return _parse_text(table, column, clock_column, settings.day_first)
    parsed = _parse_numeric(table, column, date_format)
    return parsed if clock_column is None else _add_times_of_day(table, clock_column, parsed.values)


def resembles_timestamps(values: NDArray[np.float64]) -> bool:
    """Return whether `values` are mostly in order, and all Unix times or dates such as 20240131."""
    values = values[np.isfinite(values)]
    steps = np.diff(values)
    if not len(values) or min((steps < 0).sum(), (steps > 0).sum()) > len(steps) / 10:
        return False
    if compact := _parse_compact(values, f"{values[0]:.0f}"):
        return not np.isnat(compact.values).any()
    seconds = values / _infer_ticks_per_second(values)
    return bool(((seconds > _MIN_EPOCH_SECONDS) & (seconds < _MAX_EPOCH_SECONDS)).all())


def is_numeric_column(cells: pd.Series) -> bool:
    """Return whether most of the first `cells` are numbers."""
    sample = [is_number(str(cell).strip()) for cell in cells.head(20).dropna()]
    return cells.dtype.kind in "iuf" or 2 * sum(sample) > len(sample)


def _convert_to_text(cells: pd.Series) -> pd.Series:
    if cells.dtype.kind == "f":  # one empty cell turns 20240131 into 20240131.0
        return cells.astype("string").str.removesuffix(".0")
    return cells.astype("string")


def _convert_index(times: pd.DatetimeIndex) -> ParsedTimes:
    if times.tz is not None:
        values = _convert_index(times.tz_convert(None)).values
        is_daily = time_zones.is_daily(values)
        return ParsedTimes(
            values, True, _convert_index(times.tz_localize(None)).values if is_daily else None
        )
    if times.unit in ("s", "ms"):  # their range exceeds that of microseconds
        times = pd.DatetimeIndex(times.where((times >= _MIN_TIME) & (times <= _MAX_TIME)))
    return ParsedTimes(times.as_unit("us").to_numpy())


def _parse_with_format(
    table: Table, column: int, clock_column: int | None, fmt: str
) -> ParsedTimes:
    text = _convert_to_text(table.cells[column]).str.strip()
    has_time_fields = clock_column is not None and re.search("%[HI]", fmt)
    if clock_column is not None and has_time_fields:
        text = text + " " + _get_time_of_day_text(table, clock_column)
    try:
        times = parse_format(text, fmt)
    except (ValueError, re.error) as error:
        raise table.make_error(
            f"--date-format {quote_value(fmt)} does not work: {quote_value(error)}."
        ) from None
    parsed = _convert_index(times)
    if parsed.local_times is not None:  # pandas has converted each offset to UTC
        without_offsets = text.str.replace(r"\+\d\d:?\d\d(\D*)$", r"+0000\1", regex=True)
        parsed = parsed._replace(
            local_times=_convert_index(parse_format(without_offsets, fmt)).values
        )
    if clock_column is None or has_time_fields:
        return parsed
    return _add_times_of_day(table, clock_column, parsed.values)


def _parse_numeric(table: Table, column: int, unit: str | None) -> ParsedTimes:
    """Parse compact dates (20240131), spreadsheet serials or Unix times, by magnitude."""
    cells = table.cells[column]
    decimal = infer_decimal(_convert_to_text(cells.head(20)).dropna()) or table.decimal or "."
    values = parse_numbers(cells, decimal)
    sample = values[:: len(values) // 1000 + 1]
    sample = np.sort(np.abs(sample[np.isfinite(sample)]))
    magnitude = sample[len(sample) * 3 // 4] if len(sample) else 0.0
    if unit is None and (compact := _parse_compact(values, f"{magnitude:.0f}")):
        return compact
    if unit == "serial" or (unit is None and 10_000 <= magnitude < 80_000):
        table.add_note(
            "format", f"Read {table.format_label(column)} as a spreadsheet's day numbers."
        )
        return ParsedTimes(_convert_epoch(np.round((values - _SERIAL_EPOCH) * 86_400)))
    cell = table.describe_cell(0, column)
    if unit is None and magnitude < 1e8:
        raise table.make_error(f"{cell}, not a date. Pass --time-column or --date-format.", 0)
    is_rounded = len(sample) > 2 and not (sample % 10 ** (len(f"{magnitude:.0f}") - 6)).any()
    if unit is None and is_rounded:
        cause = f"{cell}: a spreadsheet has rounded these times to six digits"
        raise table.make_error(f"{cause}. Use the original export, or pass --time-column.", 0)
    scale = np.asarray(_TICKS_PER_SECOND[unit]) if unit else _infer_ticks_per_second(magnitude)
    if unit is None and np.nanmax(values) > 100 * np.nanmin(values):
        # Concatenated files may mix units. From 1990 to 2100, the magnitude determines the unit.
        row_scales = _infer_ticks_per_second(values)
        seconds = values / row_scales
        is_plausible = (seconds > _MIN_EPOCH_SECONDS) & (seconds < _MAX_EPOCH_SECONDS)
        scale = np.where(is_plausible, row_scales, scale)
    table.add_note("format", f"Read {table.format_label(column)} as Unix time, in UTC.")
    return ParsedTimes(_convert_epoch(values, scale), is_utc=True)


def _parse_compact(values: NDArray[np.float64], example: str) -> ParsedTimes | None:
    """Parse numbers such as 20240131 or 202401310930, if `example` has that form."""
    date_format = _COMPACT_FORMATS.get(len(example))
    if date_format is None or not re.match(r"(18|19|20|21)\d\d(0[1-9]|1[0-2])[0-3]", example):
        return None
    codes, uniques = pd.factorize(values, use_na_sentinel=False)
    text = _convert_to_text(pd.Series(uniques))
    text = text.where(text.str.len() == len(example))  # strptime would accept 2024131
    return _convert_index(parse_format(text, date_format)[codes])


def _infer_ticks_per_second(magnitude: float | NDArray[np.float64]) -> NDArray[np.float64]:
    """Infer the unit of a Unix time from its magnitude."""
    unit_index = np.digitize(magnitude, [1e10, 1e13, 1e16])
    return np.asarray(1000.0**unit_index)


def _convert_epoch(values: NDArray[np.float64], scale: NDArray[np.float64] | int = 1) -> Timestamps:
    with np.errstate(invalid="ignore", over="ignore"):
        ticks = values * (1e6 / scale)
        timestamps = np.rint(ticks, out=ticks).astype(np.int64).view("datetime64[us]")
    timestamps[~(np.abs(ticks, out=ticks) < 1e18)] = np.datetime64("NaT", "us")
    return timestamps


def _parse_text(
    table: Table, column: int, clock_column: int | None, day_first: bool | None
) -> ParsedTimes:
    text = _convert_to_text(table.cells[column])
    parsed = _parse_iso(text) if clock_column is None else None
    if parsed and not (parsed.is_utc and time_zones.is_daily(parsed.values)):
        return parsed  # it has no local dates, which only daily rows need
    days, times_of_day = _split_date_time(text)
    timestamps = _parse_dates(table, column, days, day_first)
    if clock_column is not None:
        return _add_times_of_day(table, clock_column, timestamps)
    return _add_times_of_day(table, column, timestamps, times_of_day)


def _parse_iso(text: pd.Series) -> ParsedTimes | None:
    """Fast path for a column that is entirely ISO 8601."""
    first = str(text.iloc[0])
    if not re.match(r"\d{4}-\d\d-\d\d([ T][\d:.]+(Z|[-+][\d:]+)?)?$", first):
        return None
    utc = bool(re.search("[-+Z]", first[10:]))
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        if find_spec("pyarrow"):  # optional, and five times as fast
            import pyarrow  # type: ignore[import-untyped]

            timestamps = pyarrow.array(text).cast(pyarrow.timestamp("us", "UTC" if utc else None))
            return ParsedTimes(timestamps.to_numpy(zero_copy_only=False), utc)
        fmt = guess_datetime_format(first) or ""
        if fmt.startswith("%Y-%m-%d") and not (times := parse_format(text, fmt)).hasnans:
            return _convert_index(times)
    return None


def _split_date_time(text: pd.Series) -> tuple[FactorizedText, FactorizedText]:
    """Split into dates and times of day, factorized so that each is parsed once."""
    lengths = text.str.len()
    if not text.hasnans and lengths.min() == lengths.max():
        sample = text[:: len(text) // 500 + 1]
        date_length, *other_lengths = {len(re.sub(TIME_OF_DAY_PATTERN, "", x)) for x in sample}
        if not other_lengths:
            parts = _split_ascii(text, date_length) if find_spec("pyarrow") else None
            return parts or (_factorize(text.str[:date_length]), _factorize(text.str[date_length:]))
    days = text.str.replace(TIME_OF_DAY_PATTERN, "", regex=True)
    times_of_day = text.str.replace(f"^.*?({TIME_OF_DAY_PATTERN})|^.*$", r"\1", regex=True)
    return _factorize(days), _factorize(times_of_day)


def _split_ascii(text: pd.Series, split_index: int) -> tuple[FactorizedText, FactorizedText] | None:
    """Fast path for ASCII: slicing bytes is several times faster than slicing characters."""
    import pyarrow.compute  # type: ignore[import-untyped]

    cells = pyarrow.chunked_array(pyarrow.array(text)).cast("large_binary")

    def factorize_slice(start: int, stop: int) -> FactorizedText:
        sliced = pyarrow.compute.binary_slice(cells, start, stop)
        encoded = sliced.dictionary_encode().combine_chunks()
        uniques = [cell.decode("ascii") for cell in encoded.dictionary.to_pylist()]
        return encoded.indices.to_numpy(), pd.Series(uniques, dtype="string")

    with suppress(UnicodeError), ThreadPoolExecutor(2) as pool:
        days, times_of_day = pool.map(factorize_slice, (0, split_index), (split_index, 2**31))
        return days, times_of_day
    return None


def _factorize(text: pd.Series) -> FactorizedText:
    codes, uniques = text.fillna("").factorize()
    return codes, pd.Series(uniques)


def _parse_dates(
    table: Table, column: int, days: FactorizedText, day_first: bool | None
) -> Timestamps:
    codes, uniques = days
    (fmt, dates), *alternatives = date_formats.parse_date_candidates(uniques, day_first).items()
    for other_fmt, other_dates in alternatives:
        if (differs := (dates != other_dates) & ~np.isnat(dates)).any():
            row = int(differs[codes].argmax())
            first, second = (
                np.datetime_as_string(x[codes[row]], "D") for x in (dates, other_dates)
            )
            flags = "--date-format" if other_fmt[:2] == "%y" else "--day-first or --no-day-first"
            cause = f"{table.describe_cell(row, column)}, which may be {first} or {second}"
            raise table.make_error(f"{cause}, and no other row resolves it. Pass {flags}.", row)
    if not fmt.startswith("%Y"):
        order = ", ".join(_FIELD_NAMES[code[1]] for code in fmt.split("-"))
        table.add_note("format", f"Read the dates in {table.format_label(column)} as {order}.")
    return dates.take(codes)


def _get_time_of_day_text(table: Table, column: int) -> pd.Series:
    text = _convert_to_text(cells := table.cells[column])
    if is_numeric_column(cells):  # 093000, 0930 and 09 have lost their leading zeros
        max_value = np.nanmax(parse_numbers(cells, "."), initial=0)
        text = text.str.zfill(6 if max_value > 2400 else 4 if max_value > 24 else 2)
    return text.fillna("?")  # in a column of its own, a missing time is not midnight


def _add_times_of_day(
    table: Table, column: int, days: Timestamps, times_of_day: FactorizedText | None = None
) -> ParsedTimes:
    codes, uniques = times_of_day or _factorize(_get_time_of_day_text(table, column))
    offsets, has_zone = date_formats.parse_times_of_day(uniques)
    has_date = ~np.isnat(days)
    if (is_invalid := np.isnat(offsets)).any():
        table.reject_rows(
            is_invalid[codes] & has_date, column, "not a time of day", "--date-format"
        )
    if has_zone.any():
        table.reject_rows(
            ~has_zone[codes] & has_date, column, "with no time zone, unlike other rows"
        )
    # A market that never closes has no calendar of its own, and GMT+0300 is its viewer's clock.
    is_viewer_clock = uniques.str.contains("GMT+", regex=False).all()
    is_continuous = is_viewer_clock and pd.DatetimeIndex(days[:1000]).day_of_week.nunique() == 7
    local_dates = days if has_zone.any() and not is_continuous else None
    return ParsedTimes(days + offsets.take(codes), bool(has_zone.any()), local_dates)
