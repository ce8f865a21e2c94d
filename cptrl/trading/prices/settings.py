"""Options that override what the price reader would infer."""

from dataclasses import dataclass
from typing import Literal

from cptrl.tables.settings import TableSettings
from cptrl.utils.validation import validate_choice


@dataclass(frozen=True, kw_only=True)
class ReadSettings(TableSettings):
    """Format of a price file. A column is given by its name, or by its number from 1."""

    symbol: str | None = None
    """The asset to read from a file that holds several."""
    symbol_column: str | None = None
    """The column that gives each row's symbol, or "none"."""
    time_column: str | None = None
    """The column of dates or times."""
    clock_column: str | None = None
    """The column with the time of day, if it is separate from the date; or "none"."""
    open_column: str | None = None
    """The column of opening prices, or "none"."""
    high_column: str | None = None
    """The column of highs, or "none"."""
    low_column: str | None = None
    """The column of lows, or "none"."""
    close_column: str | None = None
    """The column of closing prices."""
    volume_column: str | None = None
    """The column of volumes, or "none"."""
    adjusted: bool = True
    """Use the adjusted close if the file has one, and scale open, high and low to match."""
    repeated_times: Literal["refuse", "first", "last"] = "refuse"
    """Which row to keep when rows of one time have different values."""
    skip_bad_rows: bool = False
    """Drop rows whose time or values cannot be parsed, with a note, instead of failing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("repeated_times", self.repeated_times, ("refuse", "first", "last"))
