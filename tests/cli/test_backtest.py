import json

import pandas as pd
import pytest

from cptrl.cli import main


@pytest.fixture(scope="module")
def run(make_prices, tmp_path_factory):
    """Trained on the column `bid`, which only an option makes the close."""
    directory = tmp_path_factory.mktemp("backtest")
    prices = make_prices(600).assign(
        bid=make_prices(600, seed=1)["close"], volume=lambda x: x.index.hour + 1.0
    )
    prices.to_csv(directory / "prices.csv")
    prices.drop(columns="volume").to_csv(directory / "no-volume.csv")
    prices[::4].to_csv(directory / "four-hourly.csv")
    quick = ["--steps", "4000", "--horizon", "16", "--hidden-size", "8", "--close-column", "bid"]
    data = ["--data", str(directory / "prices.csv")]
    assert main(["trade", *data, *quick, "--out", str(directory / "run")]) == 0
    return directory / "run"


def read_test_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())["test"]


def test_backtest_repeats_the_runs_own_test_from_any_directory(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["--data", str(run.parent / "prices.csv"), "--start", read_test_metrics(run)["start"]]
    assert main(["backtest", str(run), *data, "--out", "again"]) == 0
    assert read_test_metrics(tmp_path / "again") == read_test_metrics(run)
    assert pd.read_csv("again/ledger.csv").equals(pd.read_csv(run / "ledger.csv"))


def test_in_sample_bars_are_reported_as_overlapping(run, capsys):
    assert main(["backtest", str(run), "--data", str(run.parent / "prices.csv")]) == 0
    assert "overlap" in capsys.readouterr().out
    assert "overlap" in (run / "backtest_1" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("run --data no-volume.csv", 'needs "volume"'),
        ("run --data four-hourly.csv", "4 hours apart"),
        ("run --data prices.csv --start 2021-01-01", "There are 0 bars"),
        ("run --data prices.csv --out run", "never overwritten"),
        ("absent --data prices.csv", "not a finished run"),
    ],
)
def test_bad_input_gives_one_line(run, args, message, capsys, monkeypatch):
    monkeypatch.chdir(run.parent)
    assert main(["backtest", *args.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
