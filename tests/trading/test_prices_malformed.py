"""Malformed price files give valid prices or a one-line InputError."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cptrl import InputError
from cptrl.trading.prices import inspect_prices

TIMES = pd.date_range("2023-12-28 09:30", periods=6, freq="25h")
CLOSES = [1010.5, 1020.25, 990.75, 1005.0, 998.5, 1001.25]
INVALID_CELLS = [
    *("", " ", "n/a", "null", "inf", "-1", "0", "1e999", "9" * 30, "1,5", "1.234", "True", "１２"),
    *('"', '""', "\n", "\r", "\0", "\t", ";", "Close", "Date", "Time", "feature_x", "\x1b[2J"),
    *("25:00", "09:30", "31/02/2024", "0001-01-01", "2024-01-01T00:00Z", "Jan", "٣", "²"),
]
OPTIONS = {
    "skip_bad_rows": st.booleans(),
    "day_first": st.booleans(),
    "header_line": st.integers(0, 9),
    "decimal": st.sampled_from(".,"),
    "encoding": st.sampled_from(["ascii", "utf-16", "cp1252"]),
    "date_format": st.sampled_from(["ms", "serial", "%Y-%m-%d %H:%M", "%d%d", "%Q", "mixed", ""]),
    "time_column": st.sampled_from("123"),
    "clock_column": st.sampled_from("123"),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("malformed") / "prices.csv"


@st.composite
def draw_table(draw):
    """Draw rows of cells and their separator, in a random locale."""
    separator, decimal = draw(st.sampled_from([",.", ";.", ";,", "\t.", "\t,"]))
    date_formats = [
        "%Y-%m-%d %H:%M",
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%y %I:%M %p",
        "%Y%m%d%H%M",
        "%d %b %Y %R",
    ]
    translation = str.maketrans({".": decimal, ",": draw(st.sampled_from(["", " ", "'"]))})
    rows = [
        [time, f"{close + 1:,}".translate(translation), f"{close:,}".translate(translation), "1500"]
        for time, close in zip(
            TIMES.strftime(draw(st.sampled_from(date_formats))), CLOSES, strict=True
        )
    ]
    return [["Date", "High", "Close", "Volume"], *draw(st.permutations(rows))], separator


def try_read(source, **options):
    """Return prices that satisfy the reader's invariants, or None after a one-line InputError."""
    try:
        inspection = inspect_prices(source, **options)
    except InputError as error:
        lines, prices = [str(error)], None
    else:
        lines, prices = inspection.notes, inspection.prices
        assert prices.index.is_monotonic_increasing
        assert prices.index.is_unique
        assert np.isfinite(prices.to_numpy()).all()
        assert prices["close"].min() > 0
    assert all(line.isprintable() for line in lines)
    return prices


@settings(max_examples=50)
@given(
    draw_table(),
    st.sampled_from(["", "Prices of 2024\n\n", "Exported;2024-05-31\n"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_every_locale_gives_the_same_prices(path, table, title, newline, encoding):
    rows, separator = table
    path.write_bytes((title + newline.join(map(separator.join, rows))).encode(encoding))
    prices = try_read(path)
    assert prices["close"].to_dict() == dict(zip(TIMES, CLOSES, strict=True))


@settings(max_examples=100)
@given(draw_table(), st.integers(1, 6), st.integers(0, 3), st.sampled_from(INVALID_CELLS))
def test_invalid_cell_does_not_affect_other_rows(path, table, row, column, invalid_cell):
    rows, separator = table
    edited_close = float(rows[row][2].replace(",", ".").replace(" ", "").replace("'", ""))
    rows[row][column] = invalid_cell
    path.write_bytes("\n".join(map(separator.join, rows)).encode())
    if (prices := try_read(path)) is not None:
        intact = {t: close for t, close in zip(TIMES, CLOSES, strict=True) if close != edited_close}
        assert intact.items() <= prices["close"].to_dict().items()


@settings(max_examples=100)
@given(
    draw_table(),
    st.lists(
        st.tuples(st.integers(0, 6), st.integers(0, 3), st.sampled_from(INVALID_CELLS)), max_size=9
    ),
    st.integers(0, 400),
    st.lists(st.sampled_from(list(OPTIONS)), max_size=2).flatmap(
        lambda names: st.fixed_dictionaries({name: OPTIONS[name] for name in names})
    ),
)
def test_corrupt_table_raises_only_input_error(path, table, edits, truncated_length, options):
    rows, separator = table
    for row, column, invalid_cell in edits:
        rows[row][column] = invalid_cell
    path.write_bytes("\n".join(map(separator.join, rows)).encode()[: 400 - truncated_length])
    for source in (path, pd.DataFrame(rows[1:], columns=rows[0])):
        prices = try_read(source, **options)
        assert prices is None or len(prices) <= len(rows) + len(edits)


@settings(max_examples=50)
@given(st.binary(max_size=80), st.sampled_from(["csv", "gz", "zip", "xz", "xlsx", "parquet"]))
def test_arbitrary_bytes_are_rejected(path, content, suffix):
    (path := path.with_suffix(f".{suffix}")).write_bytes(content)
    assert try_read(path) is None


@pytest.mark.parametrize(
    "column",
    [
        [None] * 6,
        [[1, 2]] * 6,
        [b"\xff"] * 6,
        np.full(6, 1_700_000_000_000_000, "datetime64[s]"),
        pd.to_timedelta(range(1, 7), "D"),
    ],
)
@pytest.mark.parametrize("name", ["date", "close"])
def test_column_of_another_type_is_rejected(name, column):
    assert try_read(pd.DataFrame({"date": TIMES, "close": CLOSES} | {name: column})) is None


def test_text_stored_as_bytes_is_read():
    frame = pd.DataFrame({"date": [str(time).encode() for time in TIMES], "close": CLOSES})
    assert try_read(frame)["close"].to_dict() == dict(zip(TIMES, CLOSES, strict=True))
