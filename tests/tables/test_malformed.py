"""Malformed choice and transition tables give correct rows or a one-line InputError."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cptrl import InputError
from cptrl.envs.finite.trajectory_log import read_decisions, read_transitions
from cptrl.inverse.data.trials import read_trials
from cptrl.inverse.settings import ChoiceTableSettings

INVALID_CELLS = [
    *("", " ", "n/a", "null", "inf", "NaN", "-1", "1e999", "9" * 30, "1,5", "True", "１２", "²"),
    *('"', '"a', "\n", "\r", "\0", "\t", ";", "\x1b[2J", "gain", "state", "😀"),
]
SUBJECTS = ["1", "1", "07", "07", "Zoë", "Zoë"]


def load_choices(source, skip=False):
    trials = read_trials(source, ChoiceTableSettings(skip_bad_rows=skip))
    gain, loss = trials.outcomes[:, 1].T
    return trials.subjects, gain, -loss, trials.probabilities[:, 1, 0], trials.choices


def load_decisions(source, skip=False):
    columns, _ = read_decisions(source, 9, 2, False, skip)
    return [
        columns[name] for name in ("subjects", "states", "actions", "weights") if name in columns
    ]


def load_transitions(source, skip=False):
    with warnings.catch_warnings(action="ignore"):
        observed, _ = read_transitions(source, skip_bad_rows=skip)
    return observed[:5]


TABLES = {
    load_choices: (
        ("subject", "gain", "loss", "probability", "choice"),
        [(subject, 10.5 + i, 3 + i, 0.25, i % 2) for i, subject in enumerate(SUBJECTS)],
    ),
    load_decisions: (
        ("subject", "state", "action", "weight"),
        [(subject, i, i % 2, 1.5) for i, subject in enumerate(SUBJECTS)],
    ),
    load_transitions: (
        ("state", "action", "next_state", "reward", "done"),
        [(i, i % 2, i + 1, i - 2.5, int(i == 5)) for i in range(6)],
    ),
}
READERS = st.sampled_from(list(TABLES))
DIALECTS = st.sampled_from([",.", ";,", "\t."])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("malformed") / "table.csv"


def format_table(reader, dialect, edits=()):
    names, rows = TABLES[reader]
    cells = [[str(cell).replace(".", dialect[1]) for cell in row] for row in (names, *rows)]
    for row, column, invalid_cell in edits:
        cells[row][column % len(names)] = invalid_cell
    return "\n".join(map(dialect[0].join, cells))


def try_read(reader, source, skip=False):
    """Return the rows, or None after a one-line InputError."""
    try:
        return list(zip(*(column.tolist() for column in reader(source, skip)), strict=True))
    except InputError as error:
        message = str(error)
    assert message.isprintable()
    return None


@settings(max_examples=40)
@given(
    READERS,
    DIALECTS,
    st.sampled_from(["", "Session 2\n\n"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
)
def test_every_locale_gives_the_same_rows(path, reader, dialect, title, newline, encoding):
    path.write_bytes(
        (title + format_table(reader, dialect)).replace("\n", newline).encode(encoding)
    )
    assert try_read(reader, path) == TABLES[reader][1]


@settings(max_examples=100)
@given(
    READERS,
    DIALECTS,
    st.integers(1, 6),
    st.integers(0, 4),
    st.sampled_from(INVALID_CELLS),
    st.booleans(),
)
def test_invalid_cell_does_not_affect_other_rows(
    path, reader, dialect, row, column, invalid_cell, skip
):
    path.write_bytes(format_table(reader, dialect, [(row, column, invalid_cell)]).encode())
    if (result := try_read(reader, path, skip)) is not None:
        intact = TABLES[reader][1][: row - 1] + TABLES[reader][1][row:]
        assert [x for x in result if x in intact] == intact
        assert len(result) <= 6


@settings(max_examples=80)
@given(
    READERS,
    DIALECTS,
    st.lists(
        st.tuples(st.integers(0, 6), st.integers(0, 4), st.sampled_from(INVALID_CELLS)), max_size=9
    ),
    st.integers(0, 200),
    st.booleans(),
)
def test_corrupt_table_gives_finite_numbers_or_input_error(
    path, reader, dialect, edits, truncated_length, skip
):
    path.write_bytes(format_table(reader, dialect, edits).encode()[: 200 - truncated_length])
    for row in try_read(reader, path, skip) or ():
        assert np.isfinite([x for x in row if not isinstance(x, str)]).all()


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.xz", "zip", "xlsx", "parquet"])
@settings(max_examples=15)
@given(fraction=st.floats(0, 0.99), byte=st.integers(0, 255))
def test_corrupt_archive_is_rejected_or_intact(path, suffix, fraction, byte):
    names, rows = TABLES[load_transitions]
    frame, path = pd.DataFrame(rows, columns=names), path.with_suffix(f".{suffix}")
    {"xlsx": frame.to_excel, "parquet": frame.to_parquet}.get(suffix, frame.to_csv)(path)
    assert try_read(load_transitions, path) == rows
    content = bytearray(path.read_bytes())
    path.write_bytes(content[: (offset := int(fraction * len(content)))])
    assert try_read(load_transitions, path) is None
    if suffix != "parquet":  # which has no checksum
        content[offset] = byte
        path.write_bytes(content)
        assert try_read(load_transitions, path) in (None, rows)


def test_unsupported_zip_method_is_rejected(path):
    pd.DataFrame({"a": [1]}).to_csv(path := path.with_suffix(".zip"))
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\1\2") + 10] = 9  # Deflate64, which Windows uses for large files
    path.write_bytes(content)
    with pytest.raises(InputError, match="compression method"):
        load_choices(path)


def test_unmatched_quotes_do_not_merge_rows(path):
    path.write_text('gain,loss,choice,remark\n1,2,0,"a\n3,4,1,"b\n5,6,1,c')
    with pytest.raises(InputError, match="line 2: a quote"):
        load_choices(path)


def test_one_long_line_is_not_parsed_as_a_row(path):
    path.write_text(json.dumps([1.5, 2, 0] * 20_000))
    with pytest.raises(InputError, match="too long for a table"):
        load_choices(path)
