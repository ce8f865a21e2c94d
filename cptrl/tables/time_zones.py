"""Named time zones, and the calendar dates of daily rows east of UTC."""

import re
from functools import cache
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from cptrl.tables.date_formats import Timestamps

_ZONE_SUFFIX = r"\s([A-Z][-+/\w]*[a-z][-+/\w]*)\s*$"  # needs a lower-case letter, unlike EST
_MIN_DAILY_STEP = np.timedelta64(23, "h")  # the shortest day, when the clocks change
_list_zone_names = cache(available_timezones)


def split_zone_names(cells: pd.Series) -> tuple[pd.Series, pd.Series] | None:
    """Split a trailing IANA zone name such as US/Eastern from `cells`, if the first ones have any.

    Returns:
        The text without the zone names, and the names, which are "" where a row has none.
    """
    suffixes = (re.search(_ZONE_SUFFIX, str(cell)) for cell in cells.head(20))
    if not any(suffix and suffix[1] in _list_zone_names() for suffix in suffixes):
        return None
    text = cells.astype("string")
    names = text.str.extract(_ZONE_SUFFIX, expand=False)
    is_zone = names.isin(_list_zone_names())
    stripped = text.mask(is_zone, text.str.replace(_ZONE_SUFFIX, "", regex=True))
    return stripped, names.where(is_zone, "")


def convert_to_utc(local_times: Timestamps, zone_names: pd.Series) -> Timestamps:
    """Convert each of `local_times` from its zone. NaT marks no zone or a non-existent time."""
    utc_times = np.full_like(local_times, np.datetime64("NaT", "us"))
    for zone_name in set(zone_names.unique()) - {""}:
        rows = np.flatnonzero((zone_names == zone_name).to_numpy(bool) & ~np.isnat(local_times))
        if len(rows) and local_times[rows[0]] > local_times[rows[-1]]:
            rows = rows[::-1]
        times = pd.DatetimeIndex(local_times[rows])
        try:  # the order of the rows resolves the hour that repeats when the clocks go back
            localized = times.tz_localize(zone_name, ambiguous="infer", nonexistent="NaT")
        except ValueError:
            localized = times.tz_localize(zone_name, ambiguous="NaT", nonexistent="NaT")
        utc_times[rows] = localized.tz_convert(None).to_numpy()
    return utc_times


def is_daily(timestamps: Timestamps) -> bool:
    """Return whether most of the first `timestamps` are at least a day apart."""
    sample = np.unique(timestamps[:1000])
    steps = np.diff(sample[~np.isnat(sample)])
    is_long = steps >= _MIN_DAILY_STEP
    return bool(2 * is_long.sum() > len(steps))
