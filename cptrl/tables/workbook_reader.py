"""xlsx workbooks, read row by row so that a stray cell does not set the size of the table."""

import warnings
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pandas as pd

from cptrl.errors import InputError
from cptrl.tables import header
from cptrl.tables.files import Content, get_size, open_content, translate_errors, validate_zip_size
from cptrl.tables.frames import build_table
from cptrl.tables.limits import CELL_BYTES, validate_size, validate_width
from cptrl.tables.notes import Note
from cptrl.tables.settings import TableSettings
from cptrl.tables.table import MISSING_VALUES, Table
from cptrl.utils.formatting import format_list, quote_value

_MAX_SHEET_ROWS = 1 << 20
_MAX_COLUMN_GAP = 100
"""Cells beyond this many empty columns are not part of the table."""
_ERROR_VALUES = ("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_EMPTY_VALUES = frozenset((None, *MISSING_VALUES, *_ERROR_VALUES))


def read_workbook(
    source: str, content: Content, settings: TableSettings, is_known: header.NamePredicate
) -> Table:
    """Read the sheet that `settings.sheet` names, or else the only one that holds a table."""
    suppressed = warnings.catch_warnings(action="ignore", category=UserWarning)  # about styles
    with translate_errors(source), suppressed, open_content(content) as file:
        import openpyxl  # type: ignore[import-untyped]

        validate_zip_size(source, content)
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        reader = _SheetReader(source, get_size(content))
        titles = [settings.sheet]
        if settings.sheet is None:
            titles = [x for x, sheet in sheets.items() if reader.has_table(sheet)] or [*sheets]
        if len(titles) != 1 or (title := titles[0]) not in sheets:
            raise InputError(f"{source}: pass --sheet with one of {format_list(sheets)}.")
        rows = dict(reader.iter_rows(sheets[title], _MAX_SHEET_ROWS))

    notes = [Note(f"Read sheet {quote_value(title)}.", "format")]
    used = sorted({column for row in rows.values() for column in row})
    gaps = (left for left, right in pairwise(used) if right - left > _MAX_COLUMN_GAP)
    width = next(gaps, max(used, default=0)) + 1
    if used and used[-1] >= width:
        notes.append(Note(f"Skipped stray cells far right of column {width}.", "skipped_lines"))
    validate_width(source, width)
    validate_size(source, CELL_BYTES * len(rows) * width, get_size(content))
    values = [[row.get(column, np.nan) for column in range(width)] for row in rows.values()]
    cells = pd.DataFrame(values, list(rows), range(width), dtype=object)
    head = header.convert_to_text_rows(cells.reindex(range(header.SAMPLE_ROW_COUNT)))
    layout = header.detect_layout(source, head, is_known, settings.header_line)
    layout.notes[:0] = notes
    return build_table(source, cells.loc[layout.start :], layout, settings.decimal)


class _SheetReader:
    """Counts the cells that it visits, which include the empty ones left of a stray cell."""

    def __init__(self, source: str, stored_bytes: int) -> None:
        self.source, self.stored_bytes, self.cell_count = source, stored_bytes, 0

    def iter_rows(self, sheet: Any, row_count: int) -> Iterator[tuple[int, dict[int, object]]]:
        """Yield the index and the values by column of each non-empty row, up to `row_count`."""
        sheet.reset_dimensions()  # or every row is padded to the declared width
        for index, row in enumerate(islice(sheet.iter_rows(values_only=True), row_count)):
            if not row:
                continue
            self.cell_count += len(row)
            validate_size(self.source, CELL_BYTES * self.cell_count, self.stored_bytes)
            if values := {i: value for i, value in enumerate(row) if value not in _EMPTY_VALUES}:
                yield index, values

    def has_table(self, sheet: Any) -> bool:
        rows = (row.values() for _, row in self.iter_rows(sheet, header.SAMPLE_ROW_COUNT))
        return any(header.count_values([str(x).strip() for x in row]) > 1 for row in rows)
