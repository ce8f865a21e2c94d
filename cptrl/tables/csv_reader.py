"""Delimited text: dialect detection on the first rows, then parsing with pandas."""

import csv
import io
import re
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

from cptrl.errors import InputError
from cptrl.tables import header
from cptrl.tables.files import Content, get_size, open_content
from cptrl.tables.header import NamePredicate, Rows
from cptrl.tables.limits import validate_width
from cptrl.tables.notes import Note
from cptrl.tables.numbers import infer_decimal
from cptrl.tables.settings import TableSettings
from cptrl.tables.table import MISSING_VALUES, Table, normalize_name
from cptrl.utils.encoding import detect_encoding
from cptrl.utils.formatting import format_count

_BLOCK_BYTES = 1 << 18
_MAX_LINE_BYTES = 100_000
_MAX_PADDING_CELLS = 1_000_000


class _Summary(NamedTuple):
    has_quotes: bool
    has_null_bytes: bool
    line_count: int


@dataclass
class _TextFile:
    """Text and its dialect. `content` is a path if possible, which pandas reads in parallel."""

    source: str
    content: Content
    encoding: str = "utf-8"
    separator: str = ","

    def open_for_pandas(self) -> AbstractContextManager[Path | IO[bytes] | IO[str]]:
        # pandas miscounts skipped lines that end in a bare CR, so those are translated first.
        if re.search(rb"\r[^\n]", next(self.iter_blocks(), b"")):
            return io.TextIOWrapper(open_content(self.content), self.encoding)
        return (
            nullcontext(self.content)
            if isinstance(self.content, Path)
            else open_content(self.content)
        )

    def iter_blocks(self) -> Iterator[bytes]:
        with open_content(self.content) as file:
            yield from iter(partial(file.read, _BLOCK_BYTES), b"")

    def iter_records(
        self, separator: str | None = None, strict: bool = False
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield each row with its first line number; a quoted cell may span several lines."""
        with io.TextIOWrapper(open_content(self.content), self.encoding, newline="") as file:
            lines = chain([file.readline().removeprefix("\ufeff")], file)
            reader = csv.reader(
                lines, delimiter=separator or self.separator, skipinitialspace=True, strict=strict
            )
            line = 1
            try:
                for row in reader:
                    yield line, row
                    line = reader.line_num + 1
            except csv.Error:
                raise self.make_quote_error(line) from None

    def read_head(self, separator: str | None = None) -> Rows:
        rows = []
        for _, row in islice(self.iter_records(separator), header.SAMPLE_ROW_COUNT):
            validate_width(self.source, len(row))
            rows.append([cell.strip() for cell in row])
        return rows

    @cached_property
    def summary(self) -> _Summary:
        """Scan the file once."""
        has_quotes = has_null_bytes = False
        line_count = 0
        line_end = ord("\n" if b"\n" in next(self.iter_blocks(), b"") else "\r")
        for block in self.iter_blocks():
            has_quotes |= b'"' in block
            has_null_bytes |= b"\0" in block
            line_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == line_end))
        return _Summary(has_quotes, has_null_bytes, line_count)

    def format_location(self, row_index: int) -> str:
        if self.summary.has_quotes:
            return f"line {next(islice(self.iter_records(), row_index, None), (row_index + 1,))[0]}"
        return f"line {row_index + 1}"

    def make_quote_error(self, line: int) -> InputError:
        return InputError(f"{self.source}, line {line}: a quote is never closed. Fix that row.")

    def make_ragged_row_error(self, line: int, cell_count: int, width: int) -> InputError:
        return InputError(
            f"{self.source}, line {line}: {format_count(cell_count, 'cell')} where the table has "
            f"{width}. Fix or remove that row, or pass --separator or --header-line."
        )


def read_csv_table(
    source: str,
    content: Content,
    settings: TableSettings,
    is_known: NamePredicate,
    stays_text: NamePredicate,
) -> Table:
    """Read delimited text, detecting whatever `settings` leaves unset.

    Args:
        source: File name for messages.
        content: Path of an uncompressed file, or its bytes.
        settings: Encoding, separator, decimal mark and header line.
        is_known: As for `read_table`.
        stays_text: As for `read_table`.
    """
    text = _TextFile(source, content)
    sample = next(text.iter_blocks(), b"")
    if max(map(len, sample.splitlines()), default=0) > _MAX_LINE_BYTES:
        raise InputError(
            f"{source}: a line is over {_MAX_LINE_BYTES:,} bytes, too long for a table. "
            "Export it as CSV."
        )
    text.encoding = settings.encoding or _detect_encoding(source, sample)
    try:
        text.separator = settings.delimiter or _detect_separator(text)
        return _read_rows(text, settings, is_known, stays_text)
    except UnicodeError:
        raise InputError(f"{source}: invalid {text.encoding} text. Pass --encoding.") from None


def _detect_encoding(source: str, sample: bytes) -> str:
    if len(sample) == _BLOCK_BYTES:  # end on a whole line, and on a whole UTF-16 character
        sample = sample[: (sample.rfind(b"\n") + 1) // 2 * 2 or None]
    if (encoding := detect_encoding(sample)) is None:
        raise InputError(f"{source}: the text is not Unicode or cp1252. Pass --encoding.")
    return encoding


def _detect_separator(text: _TextFile) -> str:
    """Return the separator that yields the most values. Space is last: dates contain it."""
    heads = {x: [row for row in text.read_head(x) if len(row) > 1] for x in "\t;,|"}
    scores = {x: sum(map(header.count_values, rows)) for x, rows in heads.items()}
    if not any(scores.values()) and not any(map(header.count_values, text.read_head(" ")[1:])):
        scores = {x: sum(map(len, rows)) for x, rows in heads.items()}  # a table of text
    return max(scores, key=scores.__getitem__) if any(scores.values()) else " "


def _read_rows(
    text: _TextFile, settings: TableSettings, is_known: NamePredicate, stays_text: NamePredicate
) -> Table:
    head = text.read_head()
    _validate_shape(text, max(map(len, head), default=0))
    layout = header.detect_layout(text.source, head, is_known, settings.header_line)
    body = head[layout.start :]
    sample = [cell for row in body for cell in header.sample_cells(row)]
    decimal = settings.decimal or _detect_decimal(sample, text.separator)
    _validate_no_null_bytes(text)
    # Without a decimal mark the cells are read as text, and it is inferred from all rows.
    dtypes = {i: str for i, name in enumerate(layout.names) if stays_text(normalize_name(name))}
    cells = _parse_cells(text, layout.start, max(map(len, [layout.names, *body])), decimal, dtypes)
    _validate_quotes(text, cells)
    if decimal is None:
        decimal = infer_decimal(pd.unique(cells.fillna("").to_numpy().ravel()))
    if (text.encoding, text.separator, decimal or ".") != ("utf-8", ",", "."):
        dialect = f"{text.separator!r} between cells and {decimal or '.'!r} as the decimal mark"
        layout.notes.insert(0, Note(f"Read as {text.encoding}, with {dialect}.", "format"))
    table = layout.make_table(text.source, cells, text.format_location, decimal)
    header.trim_table(table)
    named_width = max((i + 1 for i, name in enumerate(table.names) if name), default=len(body[0]))
    _validate_row_widths(text, table.cells, named_width, max(named_width, len(layout.names)))
    return table


def _validate_shape(text: _TextFile, width: int) -> None:
    """Reject a table that would be mostly padding, since pandas pads every line to `width`."""
    if (line_count := text.summary.line_count) * width > _MAX_PADDING_CELLS + get_size(
        text.content
    ):
        raise InputError(
            f"{text.source}: most of its {line_count:,} lines are empty or have fewer than "
            f"{width:,} cells. Check the file, or pass --separator."
        )


def _detect_decimal(sample: list[str], separator: str) -> str | None:
    """Infer the mark, or assume "." if commas separate cells or a cell like 1234 is ungrouped."""
    has_ungrouped_integer = any(cell.isdecimal() and len(cell) > 3 for cell in sample)
    has_comma = any(re.search(r"\d,\d", cell) for cell in sample)
    assume_point = not has_comma and (separator == "," or has_ungrouped_integer)
    return infer_decimal(sample) or ("." if assume_point else None)


def _validate_no_null_bytes(text: _TextFile) -> None:
    """Reject the null bytes of an interrupted write, at which pandas would truncate a cell."""
    if b"\0" not in "a".encode(text.encoding) and text.summary.has_null_bytes:
        line = next((line for line, row in text.iter_records() if "\0" in "".join(row)), 1)
        raise InputError(
            f"{text.source}, line {line}: the row contains null bytes. "
            "Fix that row, or pass --encoding."
        )


def _validate_quotes(text: _TextFile, cells: pd.DataFrame) -> None:
    """Reject two unmatched quotes, which merge the rows between them into one cell."""
    columns = (column.astype("string") for _, column in cells.items() if column.dtype.kind == "O")
    if text.summary.has_quotes and any(
        column.str.contains("\n", regex=False).any() for column in columns
    ):
        deque(text.iter_records(strict=True), 0)


def _parse_cells(
    text: _TextFile, start: int, width: int, decimal: str | None, dtypes: dict[int, type[str]]
) -> pd.DataFrame:
    try:
        suppressed = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
        with suppressed, text.open_for_pandas() as content:
            cells = pd.read_csv(
                content,
                sep=text.separator,
                encoding=text.encoding,
                compression=None,
                skiprows=start,
                header=None,
                names=range(width),
                decimal=decimal or ".",
                dtype=(dtypes or None) if decimal else str,
                skipinitialspace=True,
                skip_blank_lines=False,  # so that row indices give line numbers
                keep_default_na=False,
                na_values=MISSING_VALUES,
            )
    except (pd.errors.ParserError, pd.errors.EmptyDataError, OverflowError):
        line = 1
        for line, row in islice(text.iter_records(), start, None):
            if len(row) > width:
                raise text.make_ragged_row_error(line, len(row), width) from None
        raise text.make_quote_error(line) from None
    return cells.set_axis(pd.RangeIndex(start, start + len(cells)))


def _validate_row_widths(
    text: _TextFile, cells: pd.DataFrame, min_width: int, max_width: int
) -> None:
    """Reject a row with too few or too many cells, whose values would be misaligned."""
    short_rows = cells.index[cells[min_width - 1].isna()]
    long_rows = cells.index[cells.iloc[:, max_width:].notna().any(axis=1)]
    if len(suspect_rows := np.union1d(short_rows, long_rows)) == 0:
        return
    if (
        len(long_rows) == 0 and not text.summary.has_quotes
    ):  # counting is much faster than a second parse
        separator_count = sum(block.count(text.separator.encode()) for block in text.iter_blocks())
        separator_count -= sum(len(row) - 1 for row in text.read_head()[: cells.index[0]] if row)
        if separator_count == (cells.index[-1] + 1 - cells.index[0]) * (cells.shape[1] - 1):
            return
    suspect_indices = set(suspect_rows.tolist())
    for row_index, (line, row) in enumerate(text.iter_records()):
        if row_index in suspect_indices and (len(row) < min_width or row_index in long_rows):
            raise text.make_ragged_row_error(line, len(row), min_width)
