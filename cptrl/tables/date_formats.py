"""Date and time-of-day formats."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cptrl.tables.numbers import SPACES

Timestamps = NDArray[np.datetime64]

TIME_OF_DAY_PATTERN = rf"(?:[{SPACES}T_,]+| at )(?:\d\d?:|\d\d?[- ]?[AaPp][Mm]|\d{{6}}).*$|T\d\d.*$"
"""Matches the time-of-day suffix of a timestamp."""

_WEEKDAY = r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FORMATS = (
    *("%Y-%m-%d", "%Y-%b-%d", "%d-%b-%Y", "%b-%d-%Y", "%d-%b-%y", "%b-%d-%y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y", "%y-%m-%d"),
    *("%Y-%m", "%m-%Y", "%b-%Y"),
)
_TIME_OF_DAY_FIELDS = (
    r"^(?:[ t_,]|at)*(?P<hour>\d\d?)(?::?(?P<minute>\d\d)(?::?(?P<second>\d\d(?:[.,]\d+)?))?)?"
    r"[-\s]?(?P<meridiem>[ap]m)?\s*(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>[01]?\d):?(?P<zone_minute>[0-5]\d)?)?\s*$"
)


def parse_date_candidates(days: pd.Series, day_first: bool | None) -> dict[str, Timestamps]:
    """Parse `days` with every format that fits the largest number of them.

    Args:
        days: Date strings without a time of day.
        day_first: Whether the day precedes the month, or None to try both orders.

    Returns:
        The dates by strptime format, with NaT where parsing fails.
    """
    text = days.str.lower().str.strip().str.replace(_WEEKDAY, "", regex=True)
    text = text.str.replace(r"(\d)(?:st|nd|rd|th)", r"\1", regex=True)
    text = text.str.replace(_MONTH, r"-\1-", regex=True)
    text = text.str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True)
    text = text.str.replace(f"[-/.,{SPACES}年月日년월일]+", "-", regex=True).str.strip("-")
    excluded = {None: (), True: ("%m-%d", "%y"), False: ("%d-%m", "%y")}[day_first]
    formats = [fmt for fmt in _FORMATS if not fmt.startswith(excluded)]
    sample = text[:: len(text) // 50 + 1]  # a format that fails is slow, so try a few rows first
    plausible = [fmt for fmt in formats if not np.isnat(_parse_dates(sample, fmt)).all()]
    parsed = {fmt: _parse_dates(text, fmt) for fmt in plausible or formats[:1]}
    failures = {fmt: np.isnat(dates).sum() for fmt, dates in parsed.items()}
    best = {fmt: parsed[fmt] for fmt in parsed if failures[fmt] == min(failures.values())}
    # Most of a column like 25/01/20 also parses as year first, but then is not monotonic.
    if len(best) > 1 and "%y-%m-%d" in best:
        return {fmt: dates for fmt, dates in best.items() if _is_monotonic(dates)} or best
    return best


def parse_format(text: pd.Series, fmt: str) -> pd.DatetimeIndex:
    """Parse `text` with one strptime format, to UTC if it has a zone. Failures give NaT."""
    if (is_keyword := text.isin(["now", "today"])).any():  # pandas accepts them in any format
        text = text.mask(is_keyword)
    times = pd.to_datetime(text, format=fmt, errors="coerce", utc="%z" in fmt.lower(), cache=False)
    return pd.DatetimeIndex(times).as_unit("us")


def _parse_dates(text: pd.Series, date_format: str) -> Timestamps:
    dates = parse_format(text, date_format)
    if "%y" in date_format:  # strptime puts 65 in 2065, but tables hold past dates
        is_future = dates.year > pd.Timestamp.now().year + 1
        dates = dates.where(~is_future, dates - pd.DateOffset(years=100))
    return dates.to_numpy()


def _is_monotonic(dates: Timestamps) -> bool:
    index = pd.DatetimeIndex(dates).dropna()
    return index.is_monotonic_increasing or index.is_monotonic_decreasing


def parse_times_of_day(text: pd.Series) -> tuple[NDArray[np.timedelta64], NDArray[np.bool_]]:
    """Parse times of day. An empty string is 00:00.

    Returns:
        The time since midnight minus any UTC offset (NaT on failure), and whether a zone is given.
    """
    text = text.str.lower().str.replace(f"[{SPACES}]", " ", regex=True).str.strip().replace("", "0")
    parts = text.str.extract(_TIME_OF_DAY_FIELDS.replace(r"\d", "[0-9]")).fillna("")
    hour, minute, second, zone_hour, zone_minute = (
        ("0" + parts[name]).str.replace(",", ".").to_numpy(object).astype(float)
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    meridiem, sign, utc = (parts[name].to_numpy(str) for name in ("meridiem", "sign", "utc"))
    is_valid = (parts["hour"].to_numpy(str) != "") & (minute < 60) & (second < 60)
    is_valid &= np.where(meridiem == "", hour + minute / 60 + second / 3600 <= 24, hour <= 12)
    hour = np.where(meridiem == "", hour, hour % 12 + 12 * (meridiem == "pm"))
    zone = np.where(sign == "-", -1, 1) * (60 * zone_hour + zone_minute)
    seconds = 60 * (60 * hour + minute - zone) + second
    offsets = np.round(seconds * 1e6).astype("timedelta64[us]")
    return np.where(is_valid, offsets, np.timedelta64("NaT", "us")), (sign != "") | (utc != "")
