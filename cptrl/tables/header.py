"""Header and footer detection: titles, units and totals around the values."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile

import pandas as pd

from cptrl.errors import InputError
from cptrl.tables.notes import Note
from cptrl.tables.numbers import SPACES, is_number
from cptrl.tables.table import Table, normalize_name
from cptrl.utils.formatting import quote_value

SAMPLE_ROW_COUNT = 200
"""Number of leading rows from which the layout is inferred."""
_SAMPLE_CELL_COUNT = 64

Rows = list[list[str]]
NamePredicate = Callable[[str], bool]

_DATE_OR_TIME = re.compile(
    r"(?:[^\W\d]{3,9}[.,]?[ -]){0,2}\d+(?:st|nd|rd|th)?,?[-/.: ](?:[^\W\d]{3,9}\.?[-/ ,]+)?\d"
    r"[-\w/.:+ ]*(?:[, ] ?\d\d?:[-\w/.:+ ]*)?"
    r"|\d{4}[年년] ?\d\d?[月월].*"
)
_SUMMARY_LABEL = re.compile(
    "(grand|sub)?totals?|sum|summe|gesamt|mean|average|avg|median|count|合计"
)


def is_data_cell(text: str) -> bool:
    """Return whether `text` looks like a number, date or time rather than a name."""
    return is_number(text) or bool(_DATE_OR_TIME.fullmatch(re.sub(f"[{SPACES}]", " ", text)))


def sample_cells(row: list[str]) -> list[str]:
    """Return the first non-empty cells of `row`, which bounds the cost of very wide tables."""
    return list(islice(filter(None, row), _SAMPLE_CELL_COUNT))


def count_values(row: list[str]) -> int:
    """Count the numbers, dates and times among the first non-empty cells of `row`."""
    return sum(map(is_data_cell, sample_cells(row)))


def convert_to_text_rows(cells: pd.DataFrame) -> Rows:
    """Convert a small frame to rows of stripped strings, with "" for missing cells."""
    rows = cells.astype(object).where(cells.notna(), "").to_numpy()
    return [[str(cell).strip() for cell in row] for row in rows]


@dataclass(frozen=True)
class Layout:
    names: list[str]
    """Empty if the table has no header."""
    start: int
    """Index of the first data row."""
    notes: list[Note]
    header_rows: Rows
    """The other non-empty rows above the values."""

    def make_table(
        self,
        source: str,
        cells: pd.DataFrame,
        format_location: Callable[[int], str],
        decimal: str | None,
    ) -> Table:
        """Combine this header with `cells`. The arguments are fields of `Table`."""
        width = cells.shape[1]
        names, *rows = ((row + [""] * width)[:width] for row in (self.names, *self.header_rows))
        notes: list[str] = list(self.notes)
        return Table(source, names, cells, format_location, decimal, notes=notes, header_rows=rows)


def detect_layout(
    source: str, head: Rows, is_known: NamePredicate, header_line: int | None
) -> Layout:
    """Locate the header and the first data row.

    Args:
        source: File name for messages.
        head: The first `SAMPLE_ROW_COUNT` rows, as stripped strings.
        is_known: As for `read_table`.
        header_line: Line number of the header from 1, 0 for no header, or None to detect it.
    """
    value_counts = [count_values(row) for row in head]
    if not any(value_counts):  # read a table of text, so that the caller can name missing columns
        widths = [sum(map(bool, row)) for row in head]
        if header_line is None:
            header_line = widths.index(max(widths)) + 1 if widths else 0
        value_counts = [
            width * (row >= header_line and width > 1) for row, width in enumerate(widths)
        ]
    if not any(value_counts):
        raise InputError(
            f"{source}: found no rows of values (they must start by line {SAMPLE_ROW_COUNT}). "
            "Check that the export finished, or pass --separator or --encoding."
        )
    if header_line is None:
        header = _find_header(head, value_counts, is_known)
    else:
        header = header_line - 1 if header_line else None
    rows_below = range(0 if header is None else header + 1, len(head))
    # Under a header, even a malformed row is data, so that it is reported.
    min_value_count = _compute_min_value_count(value_counts) if header is None else 1
    start = next((row for row in rows_below if value_counts[row] >= min_value_count), None)
    if start is None:
        raise InputError(f"{source}: no values below line {rows_below.start}. Pass --header-line.")
    skipped_rows = [row for row in range(start) if row != header and any(head[row])]
    notes = [
        Note(f"Skipped line {row + 1}, above the values: {_quote_row(head[row])}.", "skipped_lines")
        for row in skipped_rows
    ]
    names = [] if header is None else head[header]
    for label, *rest in (head[row] for row in skipped_rows if row in rows_below):
        if names and not any(rest) and is_known(normalize_name(label)):
            names = [label, *names[1:]]  # under several header rows, pandas names the index last
    return Layout(names, start, notes, [head[row] for row in skipped_rows])


def _quote_row(row: list[str]) -> str:
    return quote_value(" ".join(row).strip())


def _compute_min_value_count(value_counts: list[int]) -> int:
    """Return the fewest values of a data row, as opposed to "Exported, 2024-01-31"."""
    median_count = sorted(filter(None, value_counts))[sum(map(bool, value_counts)) // 2]
    return min(median_count, max(2, median_count // 2))


def _find_header(head: Rows, value_counts: list[int], is_known: NamePredicate) -> int | None:
    """Return the row with the most known names, else the most varied row above the data."""
    min_value_count = _compute_min_value_count(value_counts)
    is_data = [count >= min_value_count for count in value_counts]
    words = ([cell for cell in sample_cells(row) if not cell[0].isdigit()] for row in head)
    known_counts = [sum(is_known(normalize_name(word)) for word in row) for row in words]
    best_row = max(range(len(head)), key=lambda row: known_counts[row] - value_counts[row])
    # A few lines of export details may look like data. A header never follows many of those.
    if known_counts[best_row] >= 2 and sum(is_data[:best_row]) <= 3:
        return best_row
    start, widths = is_data.index(True), [sum(map(bool, row)) for row in head]
    rows = [row for row in range(start) if widths[row] >= max(2, widths[start] - 1)]
    rows = [row for row in rows if known_counts[row] or not value_counts[row]]
    return max(rows, key=lambda i: (known_counts[i], len({*head[i]} - {""}), i), default=None)


def trim_table(table: Table) -> None:
    """Remove the empty rows of `table`, and any totals or comments below its values."""
    cells = table.cells
    if cells.iloc[:, -1].hasnans:  # only the first cell of an empty row can hold stray spaces
        first = cells[0][cells.iloc[:, 1:].isna().all(axis=1)].astype("string")
        cells = cells.drop(first.index[first.fillna("").str.strip() == ""])
    if cells.empty:
        raise table.make_error("found no rows of values.")
    is_footer_row = partial(_is_footer_row, convert_to_text_rows(cells.head(1))[0])
    footer = list(takewhile(is_footer_row, reversed(convert_to_text_rows(cells.tail(20)))))
    end = len(cells) - len(footer)
    for row_index, row in zip(cells.index[end:], reversed(footer), strict=True):
        text = f"Skipped {table.format_location(row_index)}, below the values: {_quote_row(row)}."
        table.add_note("skipped_lines", text)
    table.set_cells(cells[:end])


def _is_footer_row(first_row: list[str], row: list[str]) -> bool:
    """Return whether `row` is a total, or starts with text where `first_row` has a value."""
    index = next((column for column, cell in enumerate(row) if cell), 0)
    label, first_cell = row[index], first_row[index]
    has_date = any(is_data_cell(cell) and not is_number(cell) for cell in sample_cells(row))
    if has_date or label[:1].isdigit() or is_data_cell(label):
        return False
    if _SUMMARY_LABEL.fullmatch(normalize_name(label)) and label != first_cell:
        return True
    # Ids may mix numbers and text, as with subjects 1, 2 and "pilot".
    is_trial = is_number(first_cell) and 2 * count_values(row) >= count_values(first_row)
    return is_data_cell(first_cell) and not is_trial
