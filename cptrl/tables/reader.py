"""Dispatch on file type, from a path or a DataFrame to a `Table`."""

import os
from pathlib import Path

import pandas as pd

from cptrl.errors import InputError
from cptrl.tables.csv_reader import read_csv_table
from cptrl.tables.files import load_file, translate_errors
from cptrl.tables.frames import read_frame
from cptrl.tables.header import NamePredicate
from cptrl.tables.json_reader import read_json
from cptrl.tables.settings import TableSettings
from cptrl.tables.table import Table
from cptrl.tables.workbook_reader import read_workbook
from cptrl.utils.formatting import sanitize_text

Source = str | os.PathLike[str] | pd.DataFrame


def read_table(
    source: Source,
    settings: TableSettings | None = None,
    is_known: NamePredicate = lambda key: False,
    stays_text: NamePredicate = lambda key: False,
) -> Table:
    """Read a table, locating its header and its data rows.

    Args:
        source: A path or a DataFrame.
        settings: Format options. Those left unset are inferred.
        is_known: Whether a normalised column name is one that the caller expects. It guides header
            detection.
        stays_text: Whether a column of a text file, given by normalised name, holds ids that must
            not be parsed as numbers.

    Raises:
        InputError: If the source is unreadable, too large or holds no table.
    """
    settings = settings or TableSettings()
    if isinstance(source, pd.DataFrame):
        return read_frame("DataFrame", source, settings.decimal, is_known)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"source must be a path or a DataFrame, got {type(source).__name__}.")
    name = sanitize_text(os.fspath(source), 4096)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (never raises)
    file_type, content = load_file(name, path)
    if file_type == "text":
        return read_csv_table(name, content, settings, is_known, stays_text)
    if file_type == "xlsx":
        return read_workbook(name, content, settings, is_known)
    with translate_errors(name):
        if file_type == "JSON":
            frame = read_json(name, content, settings.sheet)
        else:
            from cptrl.tables.arrow_reader import read_arrow  # pyarrow is optional

            frame = read_arrow(name, content, file_type)
    return read_frame(name, frame, settings.decimal, is_known)
