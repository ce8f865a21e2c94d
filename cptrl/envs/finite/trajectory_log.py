"""Readers of logged transitions and decisions."""

import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cptrl.envs.finite.transitions import MAX_OUTCOMES, Transitions
from cptrl.tables.numbers import parse_numbers
from cptrl.tables.reader import Source, read_table
from cptrl.tables.settings import TableSettings
from cptrl.tables.table import Table, normalize_name
from cptrl.utils.formatting import quote_value
from cptrl.utils.validation import validate_integer

_SUBJECT_WORDS = ("subject", "subj", "participant", "person", "user", "respondent", "worker", "sub")
_ID_WORDS = ("", "id", "no", "nr", "num", "number", "code", "name", "index", "idx", "publicid")
SUBJECT_NAMES = (
    *(word + suffix for word in _SUBJECT_WORDS for suffix in _ID_WORDS),
    *(f"id{word}" for word in _SUBJECT_WORDS),
    *("subjects", "participants", "pid", "prolificpid", "prolificid", "ppt", "ppid"),
)
COUNT_NAMES = ("count", "counts", "frequency", "freq")
_REQUIRED_COLUMNS = ("state", "action", "next_state", "reward")
_COLUMN_ALIASES = {  # in order of preference
    "state": ("state", "observation", "obs", "s"),
    "action": ("action", "a"),
    "next_state": ("nextstate", "newstate", "nextobservation", "nextobs", "snext"),
    "reward": ("reward", "r"),
    "terminated": ("terminated", "terminal", "done"),
    "episode": ("episode", "episodeid", "trajectory"),
    "subject": SUBJECT_NAMES,
    "time": ("time", "step", "t"),
    "weight": ("weight",),
    "count": COUNT_NAMES,
}
_BOOLEAN_VALUES = {"true": 1, "yes": 1, "1": 1, "false": 0, "no": 0, "0": 0}


def read_transitions(
    log: Source,
    states: int | None = None,
    actions: int | None = None,
    skip_bad_rows: bool = False,
    **settings: Any,
) -> tuple[Transitions, Tensor]:
    """Read a table with one row per transition.

    Args:
        log: A file or DataFrame.
        states: The number of states. The default is inferred from the largest index.
        actions: The number of actions, if known.
        skip_bad_rows: Whether to drop invalid rows with a warning instead of raising.
        **settings: Fields of `TableSettings`.

    Returns:
        The transitions, and the number of episodes that start in each state, `[states]`.
    """
    for name, count in (("states", states), ("actions", actions)):
        validate_integer(name, 1 if count is None else count, 1, MAX_OUTCOMES)
    table = read_table(log, TableSettings(**settings), is_log_column)
    table.skip_bad_rows, table.notes = skip_bad_rows, []
    indices = find_columns(table, _COLUMN_ALIASES, _REQUIRED_COLUMNS)
    rewards = table.read_numbers(indices["reward"])
    table.reject_rows(np.isnan(rewards), indices["reward"], "not a number")
    columns = (
        _read_indices(table, indices["state"], "state", states),
        _read_indices(table, indices["action"], "action", actions),
        _read_indices(table, indices["next_state"], "state", states),
        rewards,
        _read_booleans(table, indices["terminated"])
        if "terminated" in indices
        else np.zeros_like(table.kept),
        _read_row_counts(table, indices).astype(float),
    )
    if not table.kept.any():
        raise table.make_error("no row is a complete transition.")
    for note in table.notes:
        warnings.warn(f"{table.source}: {note}", stacklevel=3)
    transitions = Transitions._make(torch.from_numpy(column[table.kept]) for column in columns)
    if "episode" in indices:
        is_start = ~table.cells[indices["episode"]][table.kept].ffill().duplicated().to_numpy()
    else:
        is_start = np.r_[True, transitions.terminated[:-1].numpy()]
    state_count = states or int(transitions.states.maximum(transitions.next_states).max()) + 1
    start_states = transitions.states[torch.from_numpy(is_start)]
    return transitions, start_states.bincount(minlength=state_count).double()


def read_decisions(
    log: Source,
    states: int,
    actions: int,
    has_time_column: bool,
    skip_bad_rows: bool,
    **settings: Any,
) -> tuple[dict[str, Any], list[str]]:
    """Read a table with one row per decision. Arguments are as for `read_transitions`.

    Returns:
        The columns as keyword arguments of `inverse.fit`, and the reader's notes.
    """
    table = read_table(log, TableSettings(**settings), is_log_column, SUBJECT_NAMES.__contains__)
    table.skip_bad_rows = skip_bad_rows
    indices = find_columns(table, _COLUMN_ALIASES, ("state", "action", *["time"] * has_time_column))
    sizes = {"state": states, "action": actions, **({"time": None} if has_time_column else {})}
    columns: dict[str, NDArray[Any]] = {
        f"{role}s": _read_indices(table, indices[role], role, count)
        for role, count in sizes.items()
    }
    if "weight" in indices:
        columns["weights"] = table.read_numbers(indices["weight"])
        table.reject_rows(
            ~(columns["weights"] >= 0), indices["weight"], "not a weight of 0 or more"
        )
        table.notes.append(f"Each decision is weighted by {table.format_label(indices['weight'])}.")
    if (counts := _read_row_counts(table, indices)).max(initial=1) > 1:
        columns["counts"] = counts
        table.add_note("columns", f"Read {table.format_label(indices['count'])} as counts.")
    if "subject" in indices:
        columns["subjects"] = read_subject_ids(table, indices["subject"])
    return {name: column[table.kept] for name, column in columns.items()}, table.notes


def is_log_column(key: str) -> bool:
    """Return whether the normalised column name `key` is an alias of a log column."""
    return any(key in aliases for aliases in _COLUMN_ALIASES.values())


def is_decision_log(table: Table) -> bool:
    """Return whether `table` has a state column and an action column."""
    keys = set(map(normalize_name, table.names))
    return all(keys.intersection(_COLUMN_ALIASES[role]) for role in ("state", "action"))


def read_subject_ids(table: Table, column: int) -> NDArray[Any]:
    """Read subject ids. Text is not parsed as numbers, so 007 and 7 are distinct subjects."""
    cells = table.cells[column].convert_dtypes()
    if cells.dtype.kind not in "iu":
        cells = cells.astype("string").str.strip().replace("", None)
    table.reject_rows(cells.isna().to_numpy(), column, "not a subject id")
    if cells.dtype.kind not in "iu":
        cells = _merge_spellings(table, cells)
    return cells.to_numpy(object)


def _merge_spellings(table: Table, ids: "pd.Series[str]") -> "pd.Series[str]":
    """Replace a rare variant of an id, in case, spacing or Unicode form, by its usual spelling."""
    counts, usual_ids, replacements = ids.value_counts(), dict[str, str](), {}
    for subject in counts.index:
        key = " ".join(unicodedata.normalize("NFKC", subject).casefold().split())
        if (usual := usual_ids.setdefault(key, subject)) != subject:
            names = f"{quote_value(subject)} and {quote_value(usual)}"
            if 2 * counts[subject] > counts[usual]:
                raise table.make_error(
                    f"the subject ids {names} differ only in case or spacing. Spell them alike if"
                    " they are one subject, or else rename one."
                )
            replacements[subject] = usual
            table.add_note("repair", f"Read {names} as one subject.")
    return ids.replace(replacements)


def read_counts(table: Table, column: int) -> NDArray[np.int64]:
    """Read how many times each row was observed."""
    counts = table.read_numbers(column)
    is_valid = (counts >= 0) & (counts < 2**53) & (counts % 1 == 0)
    table.reject_rows(~is_valid, column, "not a count: an integer of at least 0")
    return np.where(is_valid, counts, 0).astype(np.int64)


def is_row_counter(table: Table, column: int) -> bool:
    """Return whether a column numbers the rows: most of its steps are +1."""
    steps = np.diff(parse_numbers(table.cells[column], table.decimal or "."))
    return len(steps) > 2 and bool((steps == 1).mean() > 0.6)


def _read_row_counts(table: Table, indices: dict[str, int]) -> NDArray[np.int64]:
    """Read the count column of a frequency table. In a step-by-step log it is something else."""
    keys = [column for role, column in indices.items() if role != "count"]
    if "count" not in indices or "episode" in indices or table.cells[keys].duplicated().any():
        return np.ones(len(table.kept), np.int64)
    counts = read_counts(table, indices["count"])
    table.kept &= counts > 0
    return counts


def find_columns(
    table: Table, roles: Mapping[str, Sequence[str]], required: Sequence[str] = ()
) -> dict[str, int]:
    """Map each role to the index of the column that matches its first alias present."""
    keys, indices = list(map(normalize_name, table.names)), {}
    for role, aliases in roles.items():
        if alias := next((alias for alias in aliases if alias in keys), None):
            if keys.count(alias) > 1:
                raise table.make_error(f"more than one column is named {alias}. Rename the others.")
            indices[role] = keys.index(alias)
        elif role in required:
            raise table.make_error(
                f"it needs a column named {role}, but has {table.format_columns()}."
            )
    return indices


def _read_indices(table: Table, column: int, kind: str, count: int | None) -> NDArray[np.int64]:
    numbers = table.read_numbers(column)
    is_valid = (numbers >= 0) & (numbers < (count or MAX_OUTCOMES)) & (numbers % 1 == 0)
    valid_range = f"0 to {count - 1}" if count else "0, 1, 2 and so on"
    table.reject_rows(~is_valid, column, f"an unknown {kind}: indices are {valid_range}")
    return np.where(is_valid, numbers, 0).astype(np.int64)


def _read_booleans(table: Table, column: int) -> NDArray[np.bool_]:
    strings = table.cells[column].astype(str).str.strip().str.lower()
    flags: pd.Series[Any] = strings.str.replace(r"[.,]0+$", "", regex=True).map(_BOOLEAN_VALUES)
    table.reject_rows(flags.isna().to_numpy(), column, "neither true nor false")
    return (flags == 1).to_numpy()
