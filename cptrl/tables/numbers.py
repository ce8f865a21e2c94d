"""Parsing of formatted numbers: 1,234.5, 1.234,5, $12, 65.59K or 4.96%."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₿])"
SPACES = " \u00a0\u202f\u2009"
_SUFFIX_EXPONENTS = {"K": 3, "k": 3, "M": 6, "B": 9, "T": 12, "%": -2}


def _build_number_pattern(decimal: str, thousands: str) -> str:
    # Groups must have three digits (or two, in India), so that "12,5" is never read as 125.
    group = f"[{thousands}{SPACES}'’]"
    integer_part = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    digits = f"(?:{integer_part}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    space = f"[{SPACES}]?"
    suffix = f"(?:[eE][-+]?[0-9]{{1,3}}|{space}[{''.join(_SUFFIX_EXPONENTS)}])?"
    prefix = f"(?:[-+−]?(?:{_CURRENCY}{space})?|{_CURRENCY}{space}[-−])"
    return f"{prefix}{digits}{suffix}(?:{space}{_CURRENCY})?"


_NUMBER_PATTERNS = {".": _build_number_pattern(".", ","), ",": _build_number_pattern(",", ".")}
_POINT_NUMBER, _COMMA_NUMBER = map(re.compile, _NUMBER_PATTERNS.values())


def is_number(text: str) -> bool:
    """Return whether `text` is a number with either decimal mark."""
    return bool(_POINT_NUMBER.fullmatch(text) or _COMMA_NUMBER.fullmatch(text))


def infer_decimal(texts: Iterable[str]) -> str | None:
    """Return the decimal mark that parses more of `texts`, or None for a tie."""
    point_margin = sum(
        bool(_POINT_NUMBER.fullmatch(text)) - bool(_COMMA_NUMBER.fullmatch(text)) for text in texts
    )
    return None if point_margin == 0 else "." if point_margin > 0 else ","


def find_ambiguous_cells(cells: pd.Series) -> NDArray[np.bool_]:
    """Return a mask of the text cells whose value depends on the decimal mark."""
    as_point, as_comma = parse_numbers(cells, "."), parse_numbers(cells, ",")
    return np.asarray((as_point != as_comma) & ~(np.isnan(as_point) & np.isnan(as_comma)))


def parse_numbers(cells: pd.Series, decimal: str) -> NDArray[np.float64]:
    """Parse `cells` with the `decimal` mark. A cell that is not a number gives NaN."""
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(np.float64, na_value=np.nan)
    if cells.dtype != object:
        return _parse_text(cells.astype("string"), decimal)
    # Workbooks mix text with numbers, which print with a point whatever the text uses.
    is_text = np.array([isinstance(cell, str) for cell in cells], dtype=bool)
    values = np.empty(len(cells))
    for rows, mark in ((is_text, decimal), (~is_text, ".")):
        values[rows] = _parse_text(cells[rows].map(str).astype("string"), mark)
    return values


def _parse_text(text: pd.Series, decimal: str) -> NDArray[np.float64]:
    text = text.str.strip()
    is_valid = text.str.fullmatch(_NUMBER_PATTERNS[decimal]).to_numpy(bool, na_value=False)
    normalized = text[is_valid].str.replace("−", "-").str.replace(_CURRENCY, "", regex=True)
    normalized = normalized.str.replace(
        f"[^-0-9eE{decimal}{''.join(_SUFFIX_EXPONENTS)}]", "", regex=True
    )
    for old, new in {
        decimal: ".",
        **{unit: f"e{n}" for unit, n in _SUFFIX_EXPONENTS.items()},
    }.items():
        normalized = normalized.str.replace(old, new)
    values = np.full(len(text), np.nan)
    values[is_valid] = normalized.to_numpy(object).astype(np.float64)
    return values
