"""Reader of one-step trials: choices between lotteries, or certainty equivalents."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cptrl.envs.finite.trajectory_log import (
    SUBJECT_NAMES,
    is_log_column,
    read_counts,
    read_subject_ids,
)
from cptrl.inverse.data import responses as readers
from cptrl.inverse.data.columns import COLUMN_ALIASES, find_trial_columns, split_words
from cptrl.inverse.data.lotteries import BRANCH_PATTERNS, Floats, read_options, read_sure_option
from cptrl.inverse.settings import ChoiceTableSettings
from cptrl.tables.numbers import parse_numbers
from cptrl.tables.reader import Source, read_table
from cptrl.tables.table import Table, normalize_name
from cptrl.utils.formatting import format_count

_SURE_WORDS = {"sure", "certain", "cert", "safe", "fixed", "guaranteed"}
_PROBABILITY_WORDS = {"p", "prob", "probability", "chance", "odds"}
_DOMAIN_WORDS = {"domain", "type", "valence", "sign"}
_MIN_REJECTIONS = 5


class Trials(NamedTuple):
    """The trials that have a response."""

    outcomes: Floats
    """`[trials, options, outcomes]`, like `probabilities`."""
    probabilities: Floats
    choices: NDArray[np.int64] | None
    equivalents: Floats | None
    subjects: NDArray[Any] | None
    weights: Floats
    counts: Floats
    """How often each trial was observed with this response."""
    unanswered_count: int
    notes: list[str]


def read_decision_table(source: Source, settings: ChoiceTableSettings) -> Table:
    """Read a table of trials or trajectories, keeping subject ids as text."""
    explicit_names = [x for x in (settings.answer_column, settings.subject_column) if x]
    known_names = {
        *map(normalize_name, explicit_names),
        *(alias for aliases in COLUMN_ALIASES.values() for alias in aliases),
    }

    def is_known(key: str) -> bool:
        is_branch = any(pattern.fullmatch(key) for pattern in BRANCH_PATTERNS)
        return key in known_names or is_log_column(key) or is_branch

    text_names = {*SUBJECT_NAMES, "id", *map(normalize_name, explicit_names)}
    table = read_table(source, settings, is_known, text_names.__contains__)
    table.skip_bad_rows = settings.skip_bad_rows
    return table


def read_trials(source: Source, settings: ChoiceTableSettings) -> Trials:
    """Read a file or DataFrame in one of the one-step layouts of docs/inverse.md."""
    table = read_decision_table(source, settings)
    columns = find_trial_columns(table, settings)
    options, lottery_columns = read_options(table, columns)
    is_accept_layout, lotteries = "" in options, [*options.values()]
    codes = (
        {name: i for i, name in enumerate(options)} if {*options} - {""} else readers.ACCEPT_CODES
    )
    aggregates = {} if "equivalent" in columns else readers.find_aggregate_columns(table, codes)
    if "choice" in columns:  # --answer-column may name an aggregate, but `chose_risky` is a choice
        aggregates = {
            column: (option, is_share)
            for column, (option, is_share) in aggregates.items()
            if column == columns["choice"] and (is_share or not is_accept_layout)
        }
    _check_required_columns(table, columns, bool(options), bool(aggregates))
    used = {*lottery_columns, *aggregates}
    used |= {columns[x] for x in columns.keys() & {"subject", "weight", "choice", "equivalent"}}
    if "equivalent" in columns:
        if len(lotteries) > 1:
            raise table.make_error(
                f"a certainty equivalent needs one lottery, got {len(lotteries)}."
            )
    elif is_accept_layout:
        _check_accept_layout(table, columns, lottery_columns, used)
        used |= {columns["sure"]} if "sure" in columns else set()
        lotteries.insert(0, read_sure_option(table, columns))
    elif len(lotteries) < 2:
        raise table.make_error("a choice needs a second option, in columns such as b_outcome_1.")
    width = max(outcomes.shape[-1] for outcomes, _ in lotteries)
    outcomes, probabilities = (
        np.stack([np.pad(x, ((0, 0), (0, width - x.shape[-1]))) for x in arrays], 1)
        for arrays in zip(*lotteries, strict=True)
    )
    subjects = read_subject_ids(table, columns["subject"]) if "subject" in columns else None

    if aggregates:
        count_role = "total" if "total" in columns else "count"
        counts = readers.read_aggregates(table, aggregates, columns.get(count_role), len(lotteries))
    else:
        if "equivalent" in columns:
            responses = readers.read_equivalents(table, columns["equivalent"])
            counts = ~np.isnan(responses)[:, None] * 1.0
        else:
            responses = readers.read_choices(table, columns["choice"], codes)
            counts = (responses[:, None] == np.arange(len(lotteries))) * 1.0
        stimuli = pd.DataFrame(np.c_[outcomes, probabilities].reshape(len(counts), -1))
        keys = pd.util.hash_pandas_object(stimuli.assign(subject=subjects), index=False)
        if count_role := readers.find_count_column(table, columns, keys, responses):
            counts = counts * read_counts(table, columns[count_role])[:, None]
            table.add_note("columns", f"Read {table.format_label(columns[count_role])} as counts.")
    used |= {columns[count_role]} if count_role in columns else set()
    weights = np.ones(len(counts))
    if "weight" in columns and count_role != "weight":
        weights = table.read_numbers(columns["weight"])
        table.reject_rows(~(weights > 0), columns["weight"], "not a weight above 0")
        table.add_note(
            "columns", f"Each trial is weighted by {table.format_label(columns['weight'])}."
        )
    if is_accept_layout and "equivalent" not in columns and "gain" not in columns:
        _check_realised_outcomes(table, lottery_columns, outcomes[:, 0, 0], counts)
    _check_unused_columns(table, used, outcomes)

    rows, choices = (counts * table.kept[:, None]).nonzero()
    if not len(rows):
        raise table.make_error("no trial has a response, so there is nothing to fit.")
    if subjects is not None and (dropped := set(subjects[table.kept]) - set(subjects[rows])):
        count = format_count(len(dropped), "subject")
        table.add_note("dropped_rows", f"Left out {count} with no response.")
    is_unanswered = ~counts.any(-1) if aggregates else np.isnan(responses)
    return Trials(
        outcomes[rows],
        probabilities[rows] / probabilities[rows].sum(-1, keepdims=True),
        None if "equivalent" in columns else choices,
        responses[rows] if "equivalent" in columns else None,
        None if subjects is None else subjects[rows],
        weights[rows],
        counts[rows, choices],
        int(is_unanswered[table.kept].sum()),
        table.notes,
    )


def _check_required_columns(
    table: Table, columns: dict[str, int], has_lotteries: bool, has_aggregates: bool
) -> None:
    missing = []
    if not has_lotteries:
        missing.append(
            "lotteries, in columns such as gain and loss, or a_outcome_1, a_probability_1,"
            " a_outcome_2 and b_outcome_1"
        )
    if ("choice" in columns or has_aggregates) == ("equivalent" in columns):
        missing.append(
            "one response column, named choice or certainty_equivalent or given to --answer-column"
        )
    if missing:
        alternative = " Trajectories need state and action." * (len(missing) == 2)
        raise table.make_error(
            f"it needs {', and '.join(missing)}, but has {table.format_columns()}.{alternative}"
        )


def _check_accept_layout(
    table: Table, columns: dict[str, int], lottery_columns: list[int], used: set[int]
) -> None:
    """Raise where a default sure amount or probability would replace a column of the table."""
    labels = " and ".join(map(table.format_label, sorted(lottery_columns)))
    is_gamble = {"gain", "loss"} <= columns.keys()
    if "sure" not in columns and not is_gamble and len(lottery_columns) <= 2:
        raise table.make_error(
            f"the lottery was read from {labels}, but a sure column or a second outcome is missing."
            f" Among {table.format_columns()}, name what was offered outcome_1, probability_1"
            " and sure, and remove any column of the payoff received."
        )
    has_probability = not is_gamble or bool({"probability", "loss_probability"} & columns.keys())
    for role, words, is_present in (
        ("sure", _SURE_WORDS, "sure" in columns),
        ("probability", _PROBABILITY_WORDS, has_probability),
    ):
        for column, name in enumerate(table.names):
            if not is_present and column not in used and words.intersection(split_words(name)):
                raise table.make_error(
                    f"the lottery was read from {labels}, and a {role} column is missing. Rename"
                    f" {table.format_label(column)} to {role} if it is that, or else remove it."
                )


def _check_realised_outcomes(
    table: Table, lottery_columns: list[int], sure_amounts: Floats, counts: Floats
) -> None:
    """Raise for a lottery column that equals the sure amount whenever that was chosen."""
    is_rejected, is_accepted = (counts * table.kept[:, None]).T > 0
    for column in lottery_columns:
        is_equal = parse_numbers(table.cells[column], table.decimal or ".") == sure_amounts
        if (
            is_rejected.sum() >= _MIN_REJECTIONS
            and is_equal[is_rejected].mean() > 0.95
            and (~is_equal[is_accepted]).sum() > 0.2 * is_accepted.sum()
        ):
            raise table.make_error(
                f"{table.format_label(column)} was read as part of the lottery, but it is the"
                " payoff received: it equals the sure amount whenever that is chosen. Remove it,"
                f" and among {table.format_columns()} name what was offered"
                " outcome_1, probability_1 and outcome_2."
            )


def _check_unused_columns(table: Table, used: set[int], outcomes: Floats) -> None:
    """List the unused columns, and raise if one marks trials without any loss as losses."""
    unused = [i for i, name in enumerate(table.names) if name and i not in used]
    for column in unused:
        if _DOMAIN_WORDS.intersection(split_words(table.names[column])):
            labels = table.cells[column].astype(str).str.strip().str.casefold()
            is_loss = labels.isin(["loss", "losses"]).to_numpy()
            if is_loss.any() and not (outcomes[is_loss] < 0).any():
                row = int(is_loss.argmax())
                cause = "but no such row has a negative amount. Write losses with a minus sign"
                raise table.make_error(f"{table.describe_cell(row, column)}, {cause}.", row)
    if unused:
        table.add_note(
            "columns", f"Columns not used: {', '.join(map(table.format_label, unused))}."
        )
