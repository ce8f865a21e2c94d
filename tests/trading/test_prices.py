import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cptrl import InputError
from cptrl.trading.prices import inspect_prices, read_prices

DATA = Path(__file__).parents[2] / "data"
TIMES = pd.date_range("2024-01-11", periods=4, name="time", unit="us")
CLOSE = np.array([1010.5, 1020.25, 990.75, 1005.0])
BARS = pd.DataFrame(
    {"open": CLOSE - 1, "high": CLOSE + 2, "low": CLOSE - 3, "close": CLOSE, "volume": 1500.0},
    TIMES,
)
OHLCV = "{o},{h},{l},{c},{v}"
HEADER = "Date,Open,High,Low,Close,Volume\n"


@pytest.fixture
def write_csv(tmp_path):
    def write_csv(text):
        (tmp_path / "prices.csv").write_text(text, encoding="utf-8")
        return tmp_path / "prices.csv"

    return write_csv


def get_notes(source, **options):
    return "\n".join(inspect_prices(source, **options).notes)


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(
    ("header", "row", "zone"),
    [
        (HEADER, "{t:%F}," + OHLCV, None),
        ("Date,Open,High,Low,Close,Adj Close,Volume\n", "{t:%F},{o},{h},{l},{c},{c},{v}", None),
        (
            "Price,Close,High,Low,Open,Volume\nTicker,X-Y,X-Y,X-Y,X-Y,X-Y\nDatetime,,,,,\n",
            "{t:%F %T}+00:00,{c},{h},{l},{o},{v}",
            "UTC",
        ),
        ("", "{s}000," + OHLCV + ",{s}999,7.5,12,0", "UTC"),
        ("", "{s}," + OHLCV + ",3", "UTC"),
        ("", "{t:%Y.%m.%d,%H:%M}," + OHLCV, None),
        ("", "XYZ,{t:%F}," + OHLCV, None),
        (
            "UTC,example.org\nUnix Timestamp,Date,Open,High,Low,Close,Volume USD,Volume X\n",
            "{s}.0,{t:%F %I-%p},{o},{h},{l},{c},9,{v}",
            "UTC",
        ),
        (
            '\ufeff"Date","Price","Open","High","Low","Vol.","Change %"\n',
            '"{t:%m/%d/%Y}","{c:,}","{o:,}","{h:,}","{l:,}","1.50K","-0.40%"',
            None,
        ),
        (
            "<DATE>\t<TIME>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<TICKVOL>\t<VOL>\n",
            "{t:%Y.%m.%d\t%T}\t{o}\t{h}\t{l}\t{c}\t{v}\t0",
            None,
        ),
        (
            "<TICKER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>\n",
            "X,{t:%Y%m%d,%H%M%S}," + OHLCV,
            None,
        ),
        (
            "Date, Close/Last, Volume, Open, High, Low\n",
            "{t:%m/%d/%Y}, ${c}, {v}, ${o}, ${h}, ${l}",
            None,
        ),
        ("Local time,open,high,low,close,volume\n", "{t:%d.%m.%Y} 03:00 GMT+0300," + OHLCV, "UTC"),
        (
            "timeClose,timeOpen,open,high,low,close,volume,Plot,Plot\n",
            "{t:%F}T23:59:59.999Z,{t:%F}T00:00:00.000Z," + OHLCV + ",NaN,NaN",
            "UTC",
        ),
        ("Datum,Eröffnung,Hoch,Tief,Schluss,Volumen\n", "{t:%d.%m.%Y}," + OHLCV, None),
    ],
)
def test_export_layouts(write_csv, header, row, zone, newest_first):
    rows = [
        row.format(t=t, s=int(t.timestamp()), **dict(zip("ohlcv", values, strict=True)))
        for t, *values in BARS.itertuples()
    ]
    prices = read_prices(write_csv(header + "\n".join(rows[::-1] if newest_first else rows)))
    assert_frame_equal(prices, BARS.tz_localize(zone), check_freq=False)
    assert_frame_equal(read_prices(prices), prices)


def test_workbooks_parquet_and_frames(tmp_path):
    BARS.to_excel(tmp_path / "p.xlsx", startrow=2)
    BARS.to_parquet(tmp_path / "p.parquet")
    two_levels = pd.concat({"XYZ": BARS.rename(columns=str.title)}, axis=1)
    unnamed = BARS.reset_index().set_axis(range(6), axis=1)
    for source in (*tmp_path.iterdir(), BARS.reset_index(), BARS.astype(str), two_levels, unnamed):
        assert_frame_equal(read_prices(source), BARS, check_freq=False)


def test_timezone_aware_frame_is_copied_and_converted_to_utc():
    source = BARS.tz_localize("America/New_York")
    prices = read_prices(source)
    assert prices.index[0].isoformat() == "2024-01-11T05:00:00+00:00"
    prices.iloc[0, 0] = 1.0
    assert source.iloc[0, 0] == BARS.iloc[0, 0] != 1.0


@pytest.mark.parametrize(
    ("name", "rows", "start", "last_close"),
    [
        ("coinbase-btc-usd-hourly", 20_111, "2017-07-01 11:00", 8035.88),
        ("sp500-daily", 5_031, "1999-01-04", 2506.850098),
    ],
)
def test_embedded_markets(name, rows, start, last_close):
    prices = read_prices(DATA / f"{name}.csv.gz")
    assert (len(prices), prices.index[0]) == (rows, pd.Timestamp(start))
    assert prices["close"].iloc[-1] == pytest.approx(last_close)


def test_single_series_is_the_close(write_csv):
    path = write_csv("DATE,SP500\n2024-01-11,10.5\n2024-01-12,.\n2024-01-15,11\n")
    assert read_prices(path).to_dict("list") == {"close": [10.5, 11]}
    assert "Left out 1 row, first at line 3: no prices" in get_notes(path)


@pytest.mark.parametrize("clocks", [("09:00", "10:00"), ("90000", "100000"), ("9", "10")])
def test_separate_time_of_day_column(write_csv, clocks):
    path = write_csv("Date,Time,Close\n" + "".join(f"2024-01-11,{clock},1.5\n" for clock in clocks))
    assert read_prices(path).index.hour.tolist() == [9, 10]


def test_adjusted_close_removes_splits(write_csv):
    path = write_csv("Date,High,Close,Adj Close\n2024-01-11,110,100,50\n2024-01-12,55,50,50\n")
    for options in ({}, {"close_column": "adj close"}):
        assert read_prices(path, **options).to_numpy().tolist() == [[55, 50], [55, 50]]
    assert "adjusted prices" in get_notes(path)
    assert read_prices(path, adjusted=False)["close"].tolist() == [100, 50]
    assert "check for a split" in get_notes(path, adjusted=False)


def test_options_choose_columns(write_csv):
    path = write_csv("when,Close,Close,Volume\n1704931200,1.5,2.5,3\n")
    with pytest.raises(InputError, match=r"columns 2 and 3.*--close-column"):
        read_prices(path, time_column="when")
    prices = read_prices(path, time_column="when", close_column="3", volume_column="none")
    assert prices.to_dict("list") == {"close": [2.5]}
    with pytest.raises(InputError, match='"bid" is not among its columns'):
        read_prices(path, close_column="bid")
    with pytest.raises(InputError, match="dayfirst is not an option"):
        read_prices(path, dayfirst=True)


def test_unnamed_columns_in_another_order_are_rejected(write_csv):
    path = write_csv(BARS[["low", "high", "open", "close"]].to_csv(header=False))
    with pytest.raises(InputError, match="--open-column"):
        read_prices(path)
    order = {"low_column": "2", "high_column": "3", "open_column": "4", "close_column": "5"}
    assert_frame_equal(read_prices(path, **order), BARS.iloc[:, :4], check_freq=False)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2024-01-12,1,2,1,n/a,5", 'Close is "n/a", not a positive price'),
        ("2024-01-12,1,2,1,halted,5", 'Close is "halted", not a number'),
        ("2024-01-12,1,2,1,,5", "Close is empty"),
        ("2024-01-12,1,2,1,0,5", "not a positive price"),
        ("2024-01-12,-1,2,1,2,5", "not a positive price"),
        ("2024-01-12,1,2,1,2,-5", "a negative volume"),
        (",1,2,1,2,5", "Date is empty"),
        (HEADER.strip(), 'Date is "Date"'),
    ],
)
def test_invalid_row_raises_unless_skipped(write_csv, row, cause):
    path = write_csv(f"{HEADER}2024-01-11,1,2,1,1.5,5\n{row}\n2024-01-13,1,2,1,1.75,5\n")
    with pytest.raises(InputError, match=f"prices.csv, line 3: .*{cause}.*--skip-bad-rows"):
        read_prices(path)
    inspection = inspect_prices(path, skip_bad_rows=True)
    assert inspection.prices["close"].tolist() == [1.5, 1.75]
    assert any("Left out 1 row, first at line 3" in note for note in inspection.notes)


def test_missing_values_are_filled_from_the_same_bar(write_csv):
    path = write_csv(f"{HEADER}2024-01-11,0,,,1.5,N/A\n2024-01-12,3,,1,2,5\n2024-01-13,3,4,1,2,5\n")
    assert read_prices(path).to_numpy()[:2].tolist() == [[1.5, 1.5, 1.5, 1.5, 0], [3, 3, 1, 2, 5]]
    assert "No high in 2 bars, first at line 2" in get_notes(path)


def test_repeated_times(write_csv):
    text = "Date,Close\n2024-01-11,1.5\n2024-01-12,2\n2024-01-11,"
    assert "first at line 4: a repeated time" in get_notes(write_csv(text + "1.5"))
    path = write_csv(text + "1.75")
    with pytest.raises(InputError, match=r"line 4.*same time as line 2.*--repeated-times"):
        read_prices(path)
    assert read_prices(path, repeated_times="first")["close"].tolist() == [1.5, 2]
    assert read_prices(path, repeated_times="last")["close"].tolist() == [1.75, 2]


def test_feature_warm_up_rows_are_dropped():
    source = BARS.assign(**{"Feature_=A b": [np.nan, 1, -2, 3], "other": 1})
    prices = read_prices(source)
    assert list(prices) == [*BARS, "feature_=A b"]
    assert prices["feature_=A b"].tolist() == [1, -2, 3]
    assert "Left out 1 row" in get_notes(source)
    with pytest.raises(InputError, match="row 2: feature_x is empty"):
        read_prices(BARS.assign(feature_x=[1, np.nan, 2, 3]))


def test_anomalies_are_reported_and_unchanged():
    times = pd.date_range("2024", periods=203, freq="h").delete([50, 51, 52])
    source = pd.DataFrame({"high": 100.0, "close": 100.0, "volume": 2.0}, times)
    source.loc[times[120] :, "volume"] = 20_000.0
    source.loc[times[[10, 20]], "close"] = [101.0, 82.0]
    inspection = inspect_prices(source)
    np.testing.assert_array_equal(inspection.prices, source)
    _, invalid_bars, gaps, volume = inspection.notes
    assert "1 impossible bar" in invalid_bars
    assert f"The longest is 4 hours, after {times[49]}" in gaps
    assert f"change unit at {times[120]}" in volume


def test_notes_are_strings_with_a_kind(write_csv):
    notes = inspect_prices(
        write_csv("Title\nDate,Close\n2024-01-13,9\n2024-01-12,\n2024-01-11,1")
    ).notes
    expected = ["skipped_lines", "columns", "dropped_rows", "repair", "anomaly"]
    assert json.loads(json.dumps(notes)) == list(notes)
    for copied in (notes, copy.deepcopy(notes), pickle.loads(pickle.dumps(notes))):
        assert copied == notes
        assert [note.kind for note in copied] == expected


def test_weekends_are_not_gaps():
    assert "gap" not in get_notes(pd.DataFrame({"close": 1.0}, pd.bdate_range("2024", periods=30)))


@pytest.mark.parametrize("name", ["absent.csv", "absent.xlsx", "absent.parquet", "."])
def test_missing_file_gives_one_line_error(tmp_path, name):
    with pytest.raises(InputError, match=r"^[^\n]*: cannot be read \([^\n]*$"):
        read_prices(tmp_path / name)


def test_settings_load_without_pandas_or_torch():
    code = "import sys, cptrl.trading.prices.settings; print({'pandas', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
