"""Time zones of price files."""

import pandas as pd
import pytest

from cptrl import InputError
from cptrl.trading.prices import read_prices

DATES = pd.bdate_range("2024-03-25", "2024-04-12")  # clocks change in London and in Sydney


def write_csv(directory, times):
    (path := directory / "prices.csv").write_text(
        "Date,Close\n" + "".join(f"{time},{index + 1.5}\n" for index, time in enumerate(times))
    )
    return path


@pytest.mark.parametrize("hour", [0, 10])
@pytest.mark.parametrize(
    "zone", ["Asia/Tokyo", "Australia/Sydney", "Pacific/Auckland", "Europe/London", "US/Eastern"]
)
def test_daily_bars_keep_their_local_date(tmp_path, zone, hour):
    times = (DATES + pd.Timedelta(hours=hour)).tz_localize(zone)
    results = [read_prices(pd.DataFrame({"close": 1.5}, times))]
    for date_format in ("%F %T%z", "%d.%m.%Y %H:%M GMT%z", f"%Y%m%d %T {zone}"):
        results.append(read_prices(write_csv(tmp_path, times.strftime(date_format))))
    results.append(read_prices(write_csv(tmp_path, times), date_format="%Y-%m-%d %H:%M:%S%z"))
    results.append(read_prices(results[0]))
    for prices in results:
        assert prices.index.date.tolist() == DATES.date.tolist()
        assert prices.index.equals(results[0].index)


def test_intraday_bars_keep_their_instant(tmp_path):
    times = pd.date_range("2024-01-11", periods=30, freq="h", tz="Asia/Tokyo")
    for source in (pd.DataFrame({"close": 1.5}, times), write_csv(tmp_path, times)):
        assert read_prices(source).index.tolist() == times.tolist()


def test_continuous_market_on_the_viewer_clock_keeps_its_instant(tmp_path):
    times = pd.date_range("2024-06-03", periods=14, tz="Europe/Helsinki")
    prices = read_prices(write_csv(tmp_path, times.strftime("%d.%m.%Y %T GMT%z")))
    assert prices.index.tolist() == times.tolist()


@pytest.mark.parametrize("step", [1, -1])
def test_named_zone_resolves_the_repeated_hour(tmp_path, step):
    times = pd.date_range("2024-11-03 03:00", periods=6, freq="h", tz="UTC")[::step]
    cells = times.tz_convert("US/Eastern").strftime("%Y%m%d %T US/Eastern")
    expected = {time: index + 1.5 for index, time in enumerate(times)}
    assert read_prices(write_csv(tmp_path, cells))["close"].to_dict() == expected


@pytest.mark.parametrize("time", ["02:30:00 US/Eastern", "04:30:00", "04:30:00 Mars/Olympus"])
def test_time_without_a_valid_zone_is_rejected(tmp_path, time):
    path = write_csv(tmp_path, ["20240310 01:30:00 US/Eastern", f"20240310 {time}"])
    with pytest.raises(InputError, match="line 3"):
        read_prices(path)
