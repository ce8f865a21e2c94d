"""A table's cells, with their source locations for error messages."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cptrl.errors import InputError
from cptrl.tables.notes import Note, NoteKind
from cptrl.tables.numbers import find_ambiguous_cells, is_number, parse_numbers
from cptrl.utils.formatting import format_count, quote_value

Mask = NDArray[np.bool_]

MISSING_VALUES = ("", "NaN", "nan", "NA", "null", "NULL", "-", "--", ".")
"""Strings that denote a missing value."""


def normalize_name(name: str) -> str:
    """Remove case, accents, spaces and punctuation: "Adj. Close" becomes "adjclose"."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold())


@dataclass
class Table:
    """The rows below the header. Columns are addressed by index: names may repeat or be empty."""

    source: str
    names: list[str]
    cells: pd.DataFrame
    """Indexed by each row's index in the source."""
    format_location: Callable[[int], str]
    """Formats such an index, as in "line 12"."""
    decimal: str | None
    """The decimal mark, or None if no cell determines it."""
    skip_bad_rows: bool = False
    notes: list[str] = field(default_factory=list)
    header_rows: list[list[str]] = field(default_factory=list)
    """The other rows above the values, each as long as `names`. One may hold symbols."""
    kept: Mask = field(init=False)
    """Mask of the rows that have not been dropped."""

    def __post_init__(self) -> None:
        self.set_cells(self.cells)

    def set_cells(self, cells: pd.DataFrame) -> None:
        """Replace the rows of the table, and mark all of them as kept."""
        self.cells, self.kept = cells, np.ones(len(cells), dtype=bool)

    def add_note(self, kind: NoteKind, text: str) -> None:
        self.notes.append(Note(text, kind))

    def format_label(self, column: int) -> str:
        """Format a column for a message: its quoted name, or its number if it has none."""
        return quote_value(self.names[column]) if self.names[column] else f"column {column + 1}"

    def locate_row(self, row: int) -> str:
        """Format the source location of `row`, such as "line 12"."""
        return self.format_location(int(self.cells.index[row]))

    def make_error(self, cause: str, row: int | None = None) -> InputError:
        """Build an error that names the source and, if `row` is given, its location."""
        location = "" if row is None else f", {self.locate_row(row)}"
        return InputError(f"{self.source}{location}: {cause}")

    def describe_cell(self, row: int, column: int) -> str:
        """Format a cell for a message, such as `close is "n/a"`."""
        cell = self.cells[column].iloc[row]
        name = self.format_label(column).removeprefix('"').removesuffix('"')
        return f"{name} is {'empty' if pd.isna(cell) is True else quote_value(cell)}"

    def find_column(self, name_or_number: str, option: str) -> int:
        """Return the index of the column passed to the flag `option`, by name or number from 1."""
        for transform in (str, normalize_name):
            matches = [
                i
                for i, name in enumerate(self.names)
                if transform(name) == transform(name_or_number) != ""
            ]
            if matches:
                return self.require_unique(matches, option)
        if name_or_number.isdecimal() and 1 <= int(name_or_number) <= len(self.names):
            return int(name_or_number) - 1
        raise self.make_error(
            f"{option} {quote_value(name_or_number)} is not among its columns:"
            f" {self.format_columns()}."
        )

    def require_unique(self, columns: list[int], option: str) -> int:
        """Return the only element of `columns`, or raise because they share one name."""
        if len(columns) > 1:
            raise self.make_error(
                f"columns {columns[0] + 1} and {columns[1] + 1} are both named "
                f"{self.format_label(columns[0])}. Give the number of the right one to {option}."
            )
        return columns[0]

    def format_columns(self) -> str:
        """Format the first column labels for a message."""
        labels = ", ".join(map(self.format_label, range(min(len(self.names), 12))))
        return labels + ", ..." * (len(self.names) > 12)

    def read_numbers(self, column: int, missing: tuple[str, ...] = ()) -> NDArray[np.float64]:
        """Parse a column as float64, `[rows]`, rejecting rows that hold no finite number.

        Args:
            column: Column index.
            missing: Strings that give NaN, in addition to `MISSING_VALUES`.
        """
        cells = self.cells[column]
        if self.decimal is None and (is_ambiguous := find_ambiguous_cells(cells)).any():
            row = int(is_ambiguous.argmax())
            raise self.make_error(
                f"{self.describe_cell(row, column)}, where the mark may be decimal or group "
                'thousands. Pass --decimal "." or --decimal ",".',
                row,
            )
        values = parse_numbers(cells, self.decimal or ".")
        if (is_invalid := ~np.isfinite(values)).any():
            text = cells[is_invalid].dropna().astype(str).str.strip()
            is_invalid = cells.index.isin(text.index[~text.isin(MISSING_VALUES + missing)])
            first_cell = str(cells.iloc[(is_invalid & self.kept).argmax()]).strip()
            self.reject_rows(
                is_invalid, column, "not a number", "--decimal" * is_number(first_cell)
            )
            values = np.where(is_invalid, np.nan, values)
        return values

    def reject_rows(self, rows: Mask, column: int, reason: str, option: str = "") -> None:
        """Raise at the first invalid row, or drop all of them if `skip_bad_rows` is set.

        Args:
            rows: Mask of the invalid rows, `[rows]`.
            column: Index of the column whose cell the message quotes.
            reason: What is wrong with the cell, such as "not a number".
            option: A flag that may fix it, if there is one.
        """
        if not (rows := rows & self.kept).any():
            return
        row = int(rows.argmax())
        cause = f"{self.describe_cell(row, column)}, {reason}"
        if not self.skip_bad_rows:
            options = f"{option} or --skip-bad-rows" if option else "--skip-bad-rows"
            raise self.make_error(f"{cause}. Fix or remove that row, or pass {options}.", row)
        self.drop_rows(rows, cause)

    def drop_rows(self, rows: Mask, reason: str) -> None:
        """Remove the mask `rows` from `kept`, and add a note that gives `reason`."""
        if (rows := rows & self.kept).any():
            self.add_note("dropped_rows", f"Left out {self.describe_rows(rows, 'row')}: {reason}.")
            self.kept &= ~rows

    def describe_rows(self, rows: Mask, noun: str) -> str:
        """Format the mask `rows` for a message, such as "2 bars, first at line 12"."""
        count = format_count(int(rows.sum()), noun)
        return f"{count}, first at {self.locate_row(int(rows.argmax()))}"
