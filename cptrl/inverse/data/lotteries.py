"""Readers of the lotteries in a table of one-step trials."""

import re
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from cptrl.tables.table import Table

Floats = NDArray[np.float64]
Lottery = tuple[Floats, Floats]
"""Outcomes and probabilities, each `[trials, outcomes]`."""

_KIND = r"(?P<kind>x|outcome|payoff|amount|p|prob|probability)"
BRANCH_PATTERNS = [  # a_outcome_1 or outcome_a1; and without an option, outcome_1 or x_high
    re.compile(rf"(?:option_?)?(?P<option>[a-f])_?{_KIND}_?(?P<label>\d*)"),
    re.compile(rf"{_KIND}_?(?P<option>[a-f])_?(?P<label>\d*)"),
    re.compile(rf"(?P<option>){_KIND}(?:_?(?=\d)|_|$)(?P<label>\w*)"),
]
_PROBABILITY_SUM_TOLERANCE = 0.011  # accepts 3 × 0.33


def read_options(table: Table, columns: dict[str, int]) -> tuple[dict[str, Lottery], list[int]]:
    """Return the lotteries by option letter ("" if there is only one), and the columns read."""
    if "gain" in columns and "loss" in columns:
        roles = columns.keys() & {"gain", "loss", "probability", "loss_probability"}
        used = [columns[role] for role in roles]
        return {"": _read_gamble(table, columns)}, used
    # Column indices by option letter, branch label and whether the column is a probability.
    branches: dict[str, dict[str, dict[bool, int]]] = defaultdict(lambda: defaultdict(dict))
    for column, name in enumerate(table.names):
        key = re.sub(r"[\W_]+", "_", name.casefold()).strip("_")
        if match := next(filter(None, (x.fullmatch(key) for x in BRANCH_PATTERNS)), None):
            is_probability = match["kind"] in ("p", "prob", "probability")
            first = branches[match["option"]][match["label"]].setdefault(is_probability, column)
            if first != column:
                raise table.make_error(
                    f"{table.format_label(first)} and {table.format_label(column)} mean the same."
                )
    letters = sorted(key for key, x in branches.items() if any(False in y for y in x.values()))
    if not letters:
        return {}, []
    letters = [letter for letter in letters if letter] or [""]
    used = [x for key in letters for branch in branches[key].values() for x in branch.values()]
    return {key: _read_lottery(table, list(branches[key].values())) for key in letters}, used


def _read_lottery(table: Table, branches: list[dict[bool, int]]) -> Lottery:
    """The remaining probability goes to an outcome without one, or to 0 beside a lone outcome."""
    for branch in branches:
        if False not in branch:
            raise table.make_error(
                f"{table.format_label(branch[True])} has no matching outcome column."
            )
    if len(residual := [branch[False] for branch in branches if True not in branch]) > 1:
        raise table.make_error(
            f"{' and '.join(map(table.format_label, residual))} have no probabilities."
        )
    outcomes = np.stack([table.read_numbers(branch[False]) for branch in branches], -1)
    probabilities = np.zeros_like(outcomes)
    for i, branch in enumerate(branches):
        if True in branch:
            probabilities[:, i] = _read_probabilities(table, branch[True], np.isnan(outcomes[:, i]))
    remainder = (1 - probabilities.sum(-1)).round(12).clip(min=0)
    if residual:
        probabilities[:, [branch[False] for branch in branches].index(residual[0])] = remainder
    elif len(branches) == 1:
        outcomes = np.c_[outcomes, np.zeros_like(remainder)]
        probabilities = np.c_[probabilities, remainder]
    for i, branch in enumerate(branches):
        missing_mask = np.isnan(outcomes[:, i]) & (probabilities[:, i] > 0)
        table.reject_rows(missing_mask, branch[False], "not a number")
    for last in [branch[True] for branch in branches if True in branch][-1:]:
        invalid_mask = abs(probabilities.sum(-1) - 1) > _PROBABILITY_SUM_TOLERANCE
        table.reject_rows(invalid_mask, last, "and the lottery's probabilities do not sum to 1")
    return np.nan_to_num(outcomes), probabilities


def _read_gamble(table: Table, columns: dict[str, int]) -> Lottery:
    """Read a gain-or-loss gamble. Losses may be signed or unsigned, but not a mixture."""
    gain, loss = _read_amounts(table, columns["gain"]), _read_amounts(table, columns["loss"])
    table.reject_rows(gain < 0, columns["gain"], "but a gain is at least 0")
    opposite_mask = loss > 0 if (loss < 0).sum() > (loss > 0).sum() else loss < 0
    table.reject_rows(opposite_mask, columns["loss"], "unlike the other losses in sign")
    gain_probability, loss_probability = (
        _read_probabilities(table, columns[role], np.zeros_like(table.kept))
        if role in columns
        else None
        for role in ("probability", "loss_probability")
    )
    if gain_probability is None and loss_probability is None:
        table.add_note("columns", "With no probability column, each gamble counts as 50/50.")
    if gain_probability is None:
        gain_probability = (
            np.full_like(gain, 0.5) if loss_probability is None else 1 - loss_probability
        )
    outcomes, probabilities = np.c_[gain, -abs(loss)], np.c_[gain_probability, 1 - gain_probability]
    if loss_probability is None:
        return outcomes, probabilities
    remainder = (probabilities[:, 1] - loss_probability).round(12)  # the probability of 0
    reason = "and the gamble's probabilities sum to more than 1"
    table.reject_rows(remainder < -_PROBABILITY_SUM_TOLERANCE, columns["loss_probability"], reason)
    return np.c_[outcomes, 0 * gain], np.c_[
        gain_probability, loss_probability, remainder.clip(min=0)
    ]


def read_sure_option(table: Table, columns: dict[str, int]) -> Lottery:
    """Read the outcome of rejecting the lottery."""
    if "sure" in columns:
        amounts = _read_amounts(table, columns["sure"])
    else:
        amounts = np.zeros(len(table.kept))
        table.add_note("columns", "With no sure column, rejecting a gamble pays 0.")
    return amounts[:, None], np.ones((len(amounts), 1))


def _read_amounts(table: Table, column: int) -> Floats:
    table.reject_rows(np.isnan(amounts := table.read_numbers(column)), column, "not a number")
    return amounts


def _read_probabilities(table: Table, column: int, optional_mask: NDArray[np.bool_]) -> Floats:
    values = table.read_numbers(column)
    values = np.where(optional_mask & np.isnan(values), 0, values)
    table.reject_rows(~((values >= 0) & (values <= 1)), column, "not from 0 to 1, or 0% to 100%")
    return values
