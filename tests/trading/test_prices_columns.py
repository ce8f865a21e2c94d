"""Choice of columns and symbols in price files."""

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from cptrl import InputError
from cptrl.trading.prices import inspect_prices, read_prices

TIMES = pd.date_range("2024-03-13", periods=3, name="time", unit="us")
ROWS = [[20.5, 22.0, 20.0, 21.0, 4100], [21.5, 23.0, 21.0, 22.0, 3900], [22.5, 24, 22, 23, 4500]]
BARS = pd.DataFrame(ROWS, TIMES, ["open", "high", "low", "close", "volume"], float)
ASSETS = {"AAA": BARS, "LOW": 3 * BARS}


@pytest.fixture
def write_csv(tmp_path):
    def write_csv(table, **options):
        text = table if isinstance(table, str) else table.to_csv(**options)
        (tmp_path / "prices.csv").write_text(text, encoding="utf-8")
        return tmp_path / "prices.csv"

    return write_csv


def assert_reads(source, expected, **options):
    assert_frame_equal(read_prices(source, **options), expected, check_freq=False)


@pytest.mark.parametrize(
    "names",
    [
        "1. open,2. high,3. low,4. close,5. volume",
        "PX_OPEN,PX_HIGH,PX_LOW,PX_LAST,PX_VOLUME",
        "XYZ.Open,XYZ.High,XYZ.Low,XYZ.Close,XYZ.Volume",
        "bidOpen,bidHigh,bidLow,bidClose,tradeVolume",
        "open_1,high_2,low_3,close_4,volume_5",
        "Open (CHF),High (CHF),Low (CHF),Close (CHF),Volume (shares)",
        "Opening Price,Day High,Day Low,Last Traded Price,Total Traded Volume",
        "adjOpen,adjHigh,adjLow,adjClose,adjVolume",
        "开盘价(元),最高价(元),最低价(元),收盘价(元),成交量(手)",
    ],
)
def test_roles_are_found_by_words(write_csv, names):
    others = ["Prev Close", "52 Week High", "Open Interest", "Value", "Close %", "Implied Vol"]
    table = BARS.set_axis(names.split(","), axis=1)
    table = pd.concat([pd.DataFrame(7.5, TIMES, others), table], axis=1)
    assert_reads(path := write_csv(table), BARS)
    listed = ", ".join(f'"{name}"' for name in others)
    assert f"Columns not used: {listed}." in inspect_prices(path).notes


@pytest.mark.parametrize("name", ["adjusted", "5. adjusted close", "Close_Adj", "Adj. Price"])
def test_adjusted_close_scales_the_other_prices(write_csv, name):
    expected = BARS * [0.5, 0.5, 0.5, 0.5, 1]
    assert_reads(write_csv(BARS.assign(**{name: BARS["close"] / 2})), expected)


def test_unadjusted_range_is_dropped_beside_a_lone_adjusted_close():
    table = BARS.assign(adj_close=BARS["close"] / 2).drop(columns="close")
    assert_reads(table, BARS[["close", "volume"]] * [0.5, 1])


@pytest.mark.parametrize("date_format", ["%Y年%m月%d日", "%Y%m%d", "%d %b %Y", None])
def test_lone_timestamp_column_is_found_under_any_name(write_csv, date_format):
    times = TIMES.strftime(date_format) if date_format else TIMES.asi8 // 1000
    table = BARS.reset_index(drop=True).assign(session=times, cap=[3e9, 1e9, 2e9])
    for source in (write_csv(table, index=False), table.set_index("session")):
        assert read_prices(source).index.tz_localize(None).tolist() == TIMES.tolist()


def test_time_of_day_under_any_name_completes_repeated_dates(write_csv):
    path = write_csv("date,slot,close\n2024-03-13,09:30,1.5\n2024-03-13,10:30,2.5\n")
    assert read_prices(path).index.hour.tolist() == [9, 10]


def test_live_first_row_is_named_by_its_line(write_csv):
    path = write_csv("date,close\n10:05,20.5\n2024/03/15,20.3\n2024/03/14,20.4\n")
    with pytest.raises(InputError, match='line 2: date is "10:05"'):
        read_prices(path)
    assert read_prices(path, skip_bad_rows=True)["close"].tolist() == [20.4, 20.3]


@pytest.mark.parametrize("placeholder", [0, -1, "-", "N/A", "unavailable"])
def test_placeholder_volume_is_dropped(write_csv, placeholder):
    assert_reads(write_csv(BARS.assign(volume=placeholder)), BARS.drop(columns="volume"))


def test_zero_volume_is_kept_in_a_slice_or_by_option(write_csv):
    table = BARS.assign(volume=[0.0, 0.0, 5.0])
    assert_reads(read_prices(table)[:2], table[:2])
    assert_reads(write_csv(table[:2]), table[:2], volume_column="volume")


@pytest.mark.parametrize("placeholder", ["N/A", "#N/A N/A", "ND", "None"])
def test_holiday_placeholder_drops_its_row(write_csv, placeholder):
    path = write_csv(f"Date,USD,XXX,\n2024-03-15,1.5,140.5,\n2024-03-14,1.5,{placeholder},\n")
    inspection = inspect_prices(path, close_column="XXX")
    assert inspection.prices["close"].tolist() == [140.5]
    assert "Left out 1 row, first at line 3: no prices." in inspection.notes


def test_swapped_high_and_low_are_rejected(write_csv):
    path = write_csv(BARS.rename(columns={"high": "low", "low": "high"}))
    with pytest.raises(InputError, match=r"swapped.*--high-column 3 --low-column 4"):
        read_prices(path)
    assert_reads(path, BARS, high_column="3", low_column="4")


def test_close_outside_every_range_is_rejected():
    table = BARS.rename(columns={"close": "Final"}).assign(Value=82820.0)
    with pytest.raises(InputError, match='"Value" is outside the range'):
        read_prices(table)
    assert_reads(table, BARS, close_column="Final")
    with pytest.raises(InputError, match='"Value" is outside the range'):
        read_prices(table.drop(columns=["high", "low"]))


def build_long_table(name):
    return pd.concat(ASSETS, names=[name]).reset_index(name).sort_index()


def build_wide_table(template):
    parts = (x.rename(columns=lambda c, s=s: template.format(s, c)) for s, x in ASSETS.items())
    return pd.concat(parts, axis=1)


LEVELS = pd.concat(ASSETS, axis=1, names=["Ticker", "Price"])


@pytest.mark.parametrize(
    "table",
    [
        build_long_table("tic"),
        build_long_table("company"),
        pd.concat(ASSETS),
        build_wide_table("{}.{}"),
        build_wide_table("{1}_{0}").rename(columns=lambda x: x.replace("_LOW", " (LOW)")),
        LEVELS,
        LEVELS.swaplevel(axis=1).sort_index(axis=1),
    ],
)
@pytest.mark.parametrize("file_type", ["frame", "csv", "xlsx", "parquet"])
def test_symbol_selects_one_asset(tmp_path, table, file_type):
    source = table if file_type == "frame" else tmp_path / f"prices.{file_type}"
    if file_type == "xlsx":
        table.to_excel(source, merge_cells=table.index.nlevels == 1)
    elif file_type != "frame":
        getattr(table, f"to_{file_type}")(source)
    for options in ({}, {"repeated_times": "last"}):
        with pytest.raises(InputError, match=r'2 symbols: "AAA", "LOW". Pass --symbol'):
            read_prices(source, **options)
    with pytest.raises(InputError, match='"ZZZ" is not among its symbols: "AAA", "LOW"'):
        read_prices(source, symbol="ZZZ")
    for symbol, expected in ASSETS.items():
        assert_reads(source, expected, symbol=symbol.lower())


def test_consecutive_symbols_are_not_spliced(write_csv):
    path = write_csv(BARS.assign(Symbol=["000001", "000001", "000002"]))
    with pytest.raises(InputError, match='"000001", "000002"'):
        read_prices(path)
    assert_reads(path, BARS[:2], symbol="000001")
    assert_reads(path, BARS, symbol_column="none")


def test_consecutive_symbols_without_a_header_are_not_spliced(write_csv):
    path = write_csv("A,2024-03-13,1.5\nA,2024-03-14,1.5\nB,2024-03-15,9.5\nB,2024-03-16,9.5\n")
    with pytest.raises(InputError, match='2 symbols: "A", "B"'):
        read_prices(path)


def test_spellings_of_one_symbol_are_merged():
    assert_reads(BARS.assign(ticker=["AAA", "aaa", " AAA."]), BARS)


def test_column_without_a_symbol_is_shared():
    table = pd.DataFrame({"bid_close": 1.5, "ask_close": 2.5, "volume": 7.0}, TIMES)
    assert read_prices(table, symbol="ask").iloc[0].to_dict() == {"close": 2.5, "volume": 7}


def test_table_of_closes_is_read_by_symbol():
    table = pd.DataFrame({"A": 1.5, "C": 2.5, "V": 3.5, "LOW": 4.5}, TIMES)
    with pytest.raises(InputError, match="--symbol"):
        read_prices(table)
    for symbol in table:
        assert_reads(table, table[[symbol]].set_axis(["close"], axis=1), symbol=symbol)


def test_symbol_of_a_single_asset_is_checked():
    assert_reads(BARS, BARS, symbol="LOW")
    for table in (BARS.assign(ticker="AAA"), LEVELS[["AAA"]], BARS.add_prefix("AAA.")):
        assert_reads(table, BARS, symbol="AAA")
        with pytest.raises(InputError, match='not among its symbols: "AAA"'):
            read_prices(table, symbol="BBB")


def test_errors_do_not_advise_wrong_options(write_csv):
    with pytest.raises(InputError, match="same time") as error:
        read_prices(pd.concat([BARS, 2 * BARS]))
    assert "--repeated-times" not in str(error.value)
    with pytest.raises(InputError, match="not a number") as error:
        read_prices(write_csv(BARS.assign(close=[21.0, "halted", 23.0])))
    assert "--decimal" not in str(error.value)
