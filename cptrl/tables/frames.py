"""Conversion of a DataFrame, or of the typed cells of a file, to a `Table`."""

import pandas as pd

from cptrl.errors import InputError
from cptrl.tables.header import Layout, NamePredicate, trim_table
from cptrl.tables.limits import validate_width
from cptrl.tables.numbers import infer_decimal
from cptrl.tables.table import Table, normalize_name

_MIN_INTEGER_TIME = 10_000_000  # 20240131 and Unix times are larger; row numbers are smaller
_DECIMAL_SAMPLE_CELLS = 100_000


def read_frame(
    source: str, frame: pd.DataFrame, decimal: str | None, is_known: NamePredicate
) -> Table:
    """Convert `frame` to a table whose first columns are its index, unless that numbers the rows.

    Of multi-level column labels such as ("Close", "AAPL"), the level with the most known names
    gives the names, and the others become `Table.header_rows`.
    """
    if frame.empty:
        raise InputError(f"{source}: found no rows of values.")
    validate_width(source, frame.shape[1])
    index = frame.index
    is_row_number = (
        index.dtype.kind in "iu"
        and not is_known(normalize_name(str(index.name)))
        and index.min() < _MIN_INTEGER_TIME
    )
    levels = [] if is_row_number else list(map(index.get_level_values, range(index.nlevels)))
    columns: list[pd.Index | pd.Series] = [*levels, *(column for _, column in frame.items())]
    cells = pd.DataFrame({i: column.array for i, column in enumerate(columns)})

    header_levels = list(map(frame.columns.get_level_values, range(frame.columns.nlevels)))
    rows = [
        [_format_label(x) for x in (*[level.name] * len(levels), *level)] for level in header_levels
    ]
    name_row = max(rows, key=lambda row: sum(is_known(normalize_name(name)) for name in row))
    other_rows = [row for row in rows if row is not name_row]
    names = [next(filter(None, parts), "") for parts in zip(name_row, *other_rows, strict=True)]
    names[: len(levels)] = [_format_label(level.name) for level in levels]
    return build_table(source, cells, Layout(names, 0, [], other_rows), decimal)


def _format_label(label: object) -> str:
    # pandas numbers the columns that have no name.
    return "" if label is None or pd.api.types.is_integer(label) else str(label).strip()


def build_table(source: str, cells: pd.DataFrame, layout: Layout, decimal: str | None) -> Table:
    """Build a table from typed `cells`, inferring `decimal` from their strings if it is None."""
    cells = cells.infer_objects()
    for i, column in cells.items():
        if pd.api.types.infer_dtype(column) == "bytes":  # as some writers of Parquet store text
            cells[i] = column.str.decode("utf-8", "replace")
    columns = [column.dropna() for _, column in cells.items() if column.dtype.kind == "O"]
    samples = (column.head(_DECIMAL_SAMPLE_CELLS // max(len(columns), 10)) for column in columns)
    texts = (cell.strip() for sample in samples for cell in sample if type(cell) is str)
    table = layout.make_table(
        source, cells, lambda row: f"row {row + 1}", decimal or infer_decimal(texts)
    )
    trim_table(table)
    return table
