"""Identification of the columns in a table of one-step trials."""

import copy
import re

from cptrl.envs.finite.trajectory_log import COUNT_NAMES, SUBJECT_NAMES, find_columns
from cptrl.inverse.settings import ChoiceTableSettings
from cptrl.tables.table import Table

COLUMN_ALIASES = {  # in order of preference
    "subject": SUBJECT_NAMES,
    "choice": (
        *("choice", "chosen", "accept", "accepted", "respcat", "response", "decision"),
        *("chose", "resp", "answer", "gambled", "gamble"),
    ),
    "equivalent": ("certaintyequivalent", "cashequivalent", "ce", "mediance"),
    "gain": ("gain", "win", "gains"),
    "loss": ("loss", "lose", "losses"),
    "probability": (
        *("probability", "prob", "p", "pgain", "pwin", "probgain", "probwin"),
        *("gainprobability", "winprobability", "gainprob", "winprob"),
    ),
    "loss_probability": ("ploss", "plose", "probloss", "problose", "lossprobability", "lossprob"),
    "sure": ("sure", "certain", "safe", "cert", "sureamount", "certainamount", "safeamount"),
    "weight": ("weight",),
    "count": COUNT_NAMES,
    "total": ("n", "total", "ntotal", "ntrials", "trials", "nsubjects", "nparticipants", "nobs"),
}
_QUALIFIERS = {"amount", "amt", "value", "val", "magnitude", "mag", "size", "option", "potential"}
_QUALIFIERS |= {"risky", "gamble", "lottery", "bet", "usd", "eur", "gbp", "dollars", "points"}
_MIN_TRIALS_PER_ID = 5
_MAX_CODES = 6


def split_words(name: str) -> list[str]:
    """Split snake case, camel case or spaced words, omitting bracketed text such as a unit."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[(\[][^()\[\]]*[)\]]", " ", name)
    return re.findall(r"[^\W_]+", name.casefold())


def find_trial_columns(table: Table, settings: ChoiceTableSettings) -> dict[str, int]:
    """Map roles to column indices: by option, by exact alias, or by alias without qualifiers."""
    columns = find_columns(table, COLUMN_ALIASES)
    if settings.subject_column:
        columns["subject"] = table.find_column(settings.subject_column, "--subject-column")
    if settings.answer_column:
        columns.pop("equivalent", None)
        columns["choice"] = table.find_column(settings.answer_column, "--answer-column")
    elif _is_gamble_id(table, columns):
        del columns["choice"]
    roles = {"gain", "loss", "probability", "loss_probability", "sure"} - columns.keys()
    if not {"choice", "equivalent"} & columns.keys():
        roles |= {"choice", "equivalent"}
    stripped = copy.copy(table)
    stripped.names = [
        ""
        if i in columns.values()
        else "".join(x for x in split_words(name) if x not in _QUALIFIERS)
        for i, name in enumerate(table.names)
    ]
    columns |= find_columns(stripped, {role: COLUMN_ALIASES[role] for role in sorted(roles)})
    if "subject" not in columns and (id_column := find_columns(table, {"subject": ["id"]})):
        # Unlike a row or stimulus id, a subject's id is constant over consecutive rows.
        ids = table.cells[id_column["subject"]]
        if (ids != ids.shift()).sum() * _MIN_TRIALS_PER_ID <= len(ids):
            columns |= id_column
    return columns


def _is_gamble_id(table: Table, columns: dict[str, int]) -> bool:
    """Return whether a column named gamble identifies the lottery instead of holding choices."""
    if "choice" not in columns or split_words(table.names[columns["choice"]]) != ["gamble"]:
        return False
    return "equivalent" in columns or table.cells[columns["choice"]].nunique() > _MAX_CODES
