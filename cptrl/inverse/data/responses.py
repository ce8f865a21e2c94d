"""Readers of responses: certainty equivalents, single choices, and choice counts or shares."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cptrl.envs.finite.trajectory_log import is_row_counter, read_counts
from cptrl.inverse.data.lotteries import Floats
from cptrl.tables.table import MISSING_VALUES, Table, normalize_name

ACCEPT_CODES = dict.fromkeys(("0", "no", "n", "false", "reject", "rejected"), 0)
ACCEPT_CODES |= dict.fromkeys(("1", "yes", "y", "true", "accept", "accepted", "acceptance"), 1)
ACCEPT_CODES |= dict.fromkeys(("sure", "safe", "certain"), 0)
ACCEPT_CODES |= dict.fromkeys(("gamble", "risky", "risk", "lottery"), 1)
_MISSING_RESPONSES = (*map(str.casefold, MISSING_VALUES), "n/a", "none", "timeout")
_SHARE_WORDS = "rate|share|proportion|prop|fraction|frac|percentage|percent|pct"
_COUNT_WORDS = "count|number|num|n|frequency|freq|chosen|chose|choice"
_FILLER_WORDS = "(?:choices?|chosen?|choosing|of|option)*"
_SHARE_TOLERANCE = 0.0051  # of a share rounded to two decimals
_MAX_INVALID_FRACTION, _MAX_ISOLATED_ROWS = 0.15, 2


def read_equivalents(table: Table, column: int) -> Floats:
    """Read certainty equivalents, with NaN for a missing response."""
    cells = table.cells[column].dropna().astype(str).str.strip()
    missing_values = cells[cells.str.casefold().isin(_MISSING_RESPONSES)].unique()
    return table.read_numbers(column, tuple(missing_values))


def read_choices(table: Table, column: int, codes: dict[str, int]) -> Floats:
    """Read the index of each chosen option, with NaN for a missing response.

    Args:
        codes: `ACCEPT_CODES`, or the index of each option letter. Lettered options may also be
            numbered from 1 or from 0.
    """
    cells = table.cells[column].astype("string").fillna("").str.strip().str.casefold()
    cells = cells.str.replace(r"(?<=\d)[.,]0+$", "", regex=True).str.replace("−", "-")
    cells = cells.str.replace(r"^(?:option|lottery|gamble)[ _]?(?=\w$)", "", regex=True)
    expected = "1 or 0, or yes or no" if codes is ACCEPT_CODES else " or ".join(codes)
    if codes is not ACCEPT_CODES:
        from_one, from_zero = ({str(i + first): i for i in codes.values()} for first in (1, 0))
        letters, codes = codes, max(codes, from_one, from_zero, key=lambda x: cells.isin(x).sum())
        if codes is not letters:
            expected = ", ".join(f"{x} for option {y}" for x, y in zip(codes, letters, strict=True))
            table.add_note("columns", f"Read {table.format_label(column)} as {expected}.")
    choices = np.asarray(cells.map(codes).astype(float), float)
    is_invalid = np.isnan(choices) & ~cells.isin([*_MISSING_RESPONSES, "-1"]).to_numpy()
    is_minus_one = (cells == "-1").to_numpy(bool)
    # Skipping the rows of a whole response category would bias the fit, so it is never offered.
    if is_minus_one.any() and len(np.unique(choices[~np.isnan(choices)])) < 2:
        advice = "write a rejection as 0" if codes is ACCEPT_CODES else f"write {expected}"
        row = int(is_minus_one.argmax())
        cause = "which means no response, but then only one option is ever chosen"
        raise table.make_error(f"{table.describe_cell(row, column)}, {cause}: {advice}.", row)
    if (count := is_invalid.sum()) > max(_MAX_ISOLATED_ROWS, _MAX_INVALID_FRACTION * len(cells)):
        row = int(is_invalid.argmax())
        cause = f"not {expected}, and neither are {count - 1:,} more rows"
        raise table.make_error(
            f"{table.describe_cell(row, column)}, {cause}. Recode that column.", row
        )
    table.reject_rows(is_invalid, column, f"not {expected}")
    return choices


def find_aggregate_columns(table: Table, codes: dict[str, int]) -> dict[int, tuple[int, bool]]:
    """Find columns such as `bRate`, `accept_share` or `n_a`.

    Returns:
        By column index, the option that it counts and whether it holds a share.
    """
    option = "|".join(x for x in codes if len(x) > 1 or codes is not ACCEPT_CODES)
    measure = f"(?:(?P<share>{_SHARE_WORDS})|{_COUNT_WORDS})"
    orders = [(f"(?P<option>{option})", measure), (measure, f"(?P<option>{option})")]
    if codes is ACCEPT_CODES:
        orders.append(("(?P<option>)", f"(?P<share>{_SHARE_WORDS})"))
    patterns = [re.compile(_FILLER_WORDS.join(["", *order, ""])) for order in orders]
    return {
        column: (codes.get(match["option"], 1), bool(match["share"]))
        for column, key in enumerate(map(normalize_name, table.names))
        for pattern in patterns
        if (match := pattern.fullmatch(key))
    }


def read_aggregates(
    table: Table, aggregates: dict[int, tuple[int, bool]], total_column: int | None, size: int
) -> Floats:
    """Read how often each of `size` options was chosen, `[rows, size]`; 0 if unanswered.

    One option may lack a column, and takes the rest of the total.
    """
    labels = " and ".join(map(table.format_label, aggregates))
    options = [option for option, _ in aggregates.values()]
    if len(set(options)) < len(options) or len(options) < size - 1:
        raise table.make_error(f"it needs one share or count column per option, but has {labels}.")
    values = np.stack([read_equivalents(table, column) for column in aggregates], -1)
    is_share = np.array([share for _, share in aggregates.values()])
    is_percent = [bool(re.search("(?i)percent|pct|%", table.names[x])) for x in aggregates]
    values = np.where(is_percent & (values > 1).any(0), values / 100, values)
    if total_column is not None and not is_row_counter(table, total_column):
        totals = read_counts(table, total_column).astype(float)
        labels += f", out of {table.format_label(total_column)}"
    elif len(options) == size and not is_share.any():
        totals = values.sum(-1)
    elif np.isin(values[~np.isnan(values)], (0, 1)).all():  # an indicator, such as chose_a
        totals = np.ones(len(values))
    else:
        raise table.make_error(
            f"{labels} needs the number of responses in each row, in a column n."
        )
    values = np.where(is_share, values * totals[:, None], values)
    tolerances = _SHARE_TOLERANCE * totals[:, None] * is_share
    values = np.where(abs(values - values.round()) <= tolerances, values.round(), values)
    remainder, slack = totals - values.sum(-1), 2 * tolerances.sum(-1)
    is_invalid = (values < 0).any(-1) | (remainder < -slack)
    is_invalid |= (remainder > slack) & is_share.all() & (len(options) == size)
    table.reject_rows(is_invalid, next(iter(aggregates)), "not a valid share or count of its row")
    table.add_note("columns", f"Counted the choices from {labels}.")
    counts: Floats = np.repeat(remainder.clip(min=0)[:, None], size, -1)
    counts[:, options] = values
    counts[np.isnan(remainder)] = 0
    return counts


def find_count_column(table: Table, columns: dict[str, int], keys: Any, responses: Floats) -> str:
    """Return the role of the column that says how often each row occurred, or "".

    Args:
        keys: Equal for rows of the same subject and stimulus, `[rows]`.
    """
    if "count" in columns and not is_row_counter(table, columns["count"]):
        return "count"
    # `n` and `weight` are counts only in a frequency table: one row per stimulus and response.
    rows = pd.DataFrame({"key": keys, "response": responses})
    if rows.duplicated().any() or rows["key"].duplicated(keep=False).mean() <= 0.5:
        return ""
    for role in ("total", "weight"):
        if role in columns and not is_row_counter(table, columns[role]):
            values = table.read_numbers(columns[role])
            if (values[table.kept] % 1 == 0).all():
                return role
    return ""
