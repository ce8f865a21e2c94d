"""Result tables, on the terminal and as CSV files."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from cptrl.tables.csv_escape import escape_formula

Row = dict[str, object]


def print_table(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    """Print `rows` with rounded numbers. A key that a row lacks is an empty cell."""
    columns = _list_columns(rows)
    table = Table(*columns, title=title, title_justify="left", box=None)
    for row in rows:
        table.add_row(*(_format_cell(row.get(column)) for column in columns))
    Console(markup=False, emoji=False, width=160).print(table, "")


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write `rows` at full precision to a CSV file, which must not exist."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = _list_columns(rows)
    lines: list[Sequence[object]] = [columns, *([row.get(x) for x in columns] for row in rows)]
    with path.open("x", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(
            [escape_formula(cell) if isinstance(cell, str) else cell for cell in line]
            for line in lines
        )


def _list_columns(rows: Sequence[Mapping[str, object]]) -> list[str]:
    return list({key: None for row in rows for key in row})


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and abs(value) < 1000:
        return f"{value:.4g}"
    return f"{value:.0f}" if isinstance(value, float) else str(value)
