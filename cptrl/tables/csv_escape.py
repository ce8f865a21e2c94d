"""Formula escaping for user text in CSV output."""

import re

_FORMULA_PREFIX = re.compile(r"[\t\r]|\s*[-=+@]")


def escape_formula(cell: str) -> str:
    """Prefix `cell` with `'` if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if _FORMULA_PREFIX.match(cell) else cell
