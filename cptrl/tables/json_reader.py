"""JSON and JSON Lines: rows as arrays or objects, or an object of columns, at any depth."""

import json
from typing import Any

import pandas as pd

from cptrl.errors import InputError
from cptrl.tables.files import Content, get_size, open_content
from cptrl.tables.header import count_values, is_data_cell
from cptrl.tables.limits import CELL_BYTES, validate_size, validate_width
from cptrl.utils.formatting import format_list


def read_json(source: str, content: Content, sheet: str | None) -> pd.DataFrame:
    """Read the table in a JSON document. `sheet` is its key, if the document holds several."""
    with open_content(content) as file:
        text = file.read().decode("utf-8-sig").strip()
    document, end = json.JSONDecoder().raw_decode(text)
    if end < len(text):
        document = [json.loads(line) for line in text.split("\n") if line.strip()]
    labels, rows, is_transposed = _find_rows(source, document, sheet)

    is_keyed = isinstance(rows[0], dict)
    if not all(isinstance(row, dict if is_keyed else list) for row in rows):
        raise InputError(f"{source}: the JSON rows must be all arrays or all objects.")
    width = len({key for row in rows for key in row}) if is_keyed else max(map(len, rows))
    validate_width(source, len(rows) if is_transposed else width)
    validate_size(source, CELL_BYTES * len(rows) * width, get_size(content))
    if not is_keyed and any(len(row) != width for row in rows):
        index = next(i for i, row in enumerate(rows) if len(row) != len(rows[0]))
        cause = f"array {index + 1} has {len(rows[index])} values, but the first has {len(rows[0])}"
        raise InputError(f"{source}: {cause}. Fix or remove it.")

    if is_transposed:
        frame = pd.DataFrame(dict(zip(labels["index"], rows, strict=True)))
    elif not (labels or is_keyed or count_values([str(cell) for cell in rows[0]])):
        frame = pd.DataFrame(rows[1:], columns=rows[0])
    else:
        frame = pd.DataFrame(rows, **labels)
    if frame.index.dtype.kind == "O" and all(str(key).isdecimal() for key in frame.index):
        frame.index = frame.index.astype("int64")  # JSON keys are always strings
    return frame


def _find_rows(source: str, node: Any, sheet: str | None) -> tuple[dict[str, Any], list[Any], bool]:
    """Return the "index" and "columns" labels, the rows, and whether those are columns instead."""
    if isinstance(node, list) and node:
        return {}, node, False
    children = {key: x for key, x in (node or {}).items() if x and isinstance(x, list | dict)}
    if isinstance(children.get("data"), list) and isinstance(children.get("columns"), list):
        return {key: node.get(key) for key in ("index", "columns")}, node["data"], False
    if tables := [key for key, child in children.items() if _is_nested(child)]:
        key = tables[0] if len(tables) == 1 else sheet if sheet in tables else "data"
        if key not in tables:
            raise InputError(f"{source}: pass --sheet with one of {format_list(tables)}.")
        return _find_rows(source, children[key], sheet)
    if not children:
        raise InputError(f"{source}: the JSON document contains no table. Check the export.")
    is_transposed = not is_data_cell(next(iter(children)))
    return {"index": list(children)}, list(children.values()), is_transposed


def _is_nested(node: list[Any] | dict[str, Any]) -> bool:
    values = node.values() if isinstance(node, dict) else node
    return any(isinstance(value, list | dict) for value in values)
