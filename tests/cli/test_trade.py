import csv
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cptrl
from cptrl.cli import COMMANDS, main

QUICK = ["trade", "--steps", "4000", "--horizon", "16", "--hidden-size", "8"]
QUICK += ["--batch-episodes", "250"]  # one batch, since each draws a plot for TensorBoard


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_metrics(run):
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["train"].pop("steps_per_second") > 0
    return metrics


def test_trading_runs_as_a_module(tmp_path):
    command = [sys.executable, "-m", "experiments", "trading", *QUICK[1:], "--out", "run"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(word in process.stdout for word in ("test", "cash", "holding"))
    assert "steps/s" in process.stderr
    metrics = read_metrics(tmp_path / "run")
    closes = cptrl.trading.read_prices(cptrl.trading.embedded_file())["close"]
    buy_and_hold = math.log(closes.iloc[-1] / closes.iloc[round(0.8 * len(closes))] * 0.9995**2)
    assert metrics["test"]["baselines"]["holding"]["log_return"] == pytest.approx(
        buy_and_hold, abs=1e-6
    )
    assert cptrl.load("run").num_timesteps == metrics["train"]["steps"] >= 4000
    assert list((tmp_path / "run").glob("tensorboard/*/events*"))


def test_a_runs_config_reproduces_it_and_flags_override_the_config(
    make_prices, tmp_path, monkeypatch
):
    make_prices(500).to_csv("prices.csv")
    market_flags = [
        "--positions",
        "-1",
        "2",
        "--continuous",
        "--reference",
        "holding",
        "--capital",
        "1e4",
    ]
    assert main([*QUICK, "--data", "prices.csv", *market_flags, "--delay", "1", "--out", "a"]) == 0
    monkeypatch.chdir("a")
    assert main(["trade", "--config", "config.toml", "--out", "../b"]) == 0
    assert main(["trade", "--config", "config.toml", "--seed", "1", "--out", "../c"]) == 0
    first, same, other = (read_metrics(tmp_path / name) for name in "abc")
    assert first == same != other


def test_training_with_the_gym_trading_env_engine(tmp_path):
    small = ["--steps", "256", "--batch-episodes", "16", "--data", "sp500"]
    assert main([*QUICK, *small, "--engine", "gym-trading-env", "--out", "run"]) == 0
    assert read_metrics(tmp_path / "run")["train"]["steps"] >= 256


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--fee", "much"], "--fee"),
        (["--fee", "-1"], "fee must be"),
        (["--steps", "0"], "steps must be"),
        (["--fees", "1"], "--fees"),
        (["--policy", "lstm"], "lstm"),
        (["--device", "tpu"], "device must be"),
        (["--preference", "cvar:2"], "CVaR level"),
        (["--preference", "brave"], "brave"),
        (["--data", "absent.csv"], "absent.csv"),
        (["--data", "short.csv"], "needs at least"),
        (["--train-end", "last May"], "is not a date"),
        (["--train-end", "2019-06-01", "--test-start", "2019-01-01"], "validation gets 0"),
        (["--folds", "999"], "999 periods"),
        (["--data", "btc", "sp500"], "1 day apart"),
        (["--data", "btc", "short.csv"], "no whole period"),
        (["--data", "leaky.csv"], "gives away"),
        (["--engine", "gym-trading-env", "--delay", "1"], "--engine batched"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--config", "typo.toml"], "horizen"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_no_run(args, message, make_prices, tmp_path, capsys):
    make_prices(40).to_csv("short.csv")
    make_prices(500).assign(feature_x=lambda x: x["close"].shift(-1)).to_csv("leaky.csv")
    (tmp_path / "typo.toml").write_text("horizen = 3")
    assert main([*QUICK, "--out", "run", *args]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not (tmp_path / "run").exists()


def test_an_existing_run_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.toml").write_text("mine")
    assert main([*QUICK, "--out", "run"]) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert (tmp_path / "run" / "config.toml").read_text() == "mine"


def test_help_does_not_import_torch():
    commands = ", ".join(module for module, _ in COMMANDS.values())
    code = f"import sys, {commands}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_walk_forward_folds_concatenate_without_using_test_data(make_prices, tmp_path):
    prices = make_prices(1200)
    prices.to_csv("a.csv")
    make_prices(1100, seed=1)[5:].to_csv("b.csv")
    dates = ["--train-end", "2020-01-25", "--test-start", "2020-02-04"]
    study = [*QUICK, "--data", "a.csv", "b.csv", *dates, "--folds", "2", "--seeds", "2"]
    assert main([*study, "--compare", "neutral", "markov", "--out", "run"]) == 0
    metrics, rows = read_metrics(tmp_path / "run"), pd.read_csv("run/ledger.csv")
    ledger, (first, second) = rows[rows["file"] == "a.csv"], metrics["folds"]
    assert list(pd.to_datetime(ledger["time"])) == list(prices["2020-02-04":].index[:-1])
    assert first["train_end"] == "2020-01-25T00:00:00"
    assert first["test_end"] == second["test_start"] > second["train_end"] > first["train_end"]
    total = metrics["test"]["log_return"]
    assert total == pytest.approx(first["log_return"] + second["log_return"])
    assert total == pytest.approx(np.log(ledger["equity"].iloc[-1]))
    assert {"neutral", "markov"} < set(metrics["test"]["baselines"])
    assert cptrl.load("run/agents/fold_1_markov").settings.markov
    assert set(metrics["other_files"]) == {"b.csv"}
    assert metrics["seeds"]["0"]["sharpe"] != metrics["seeds"]["1"]["sharpe"]
    assert "Spread across seeds" in Path("run/report.html").read_text(encoding="utf-8")

    # Change the prices from inside the second fold's test span: earlier decisions must not change.
    prices.iloc[1100:] *= make_prices(100, seed=2).to_numpy() / 100
    prices.to_csv("a.csv")
    assert main([*study, "--out", "changed"]) == 0
    changed, unchanged_count = pd.read_csv("changed/ledger.csv"), 1100 - 34 * 24
    assert changed["target"][:unchanged_count].equals(rows["target"][:unchanged_count])
    assert not changed["log_return"].equals(rows["log_return"])


def test_a_few_hundred_daily_bars_are_enough(make_prices, tmp_path):
    make_prices(300).set_axis(pd.bdate_range("2020-01-01", periods=300)).to_csv("daily.csv")
    assert main(["trade", "--data", "daily.csv", "--steps", "1", "--out", "run"]) == 0
    test = read_metrics(tmp_path / "run")["test"]
    assert (test["bars"], test["periods"], test["edge"]) == (60, 9, False)


@pytest.fixture(scope="module")
def run_with_markup_names(make_prices, tmp_path_factory):
    """A run whose file and column are named like a formula and like markup."""
    directory = tmp_path_factory.mktemp("names")
    file = directory / "=1+1 <img id=mine> $_$.csv"
    make_prices(500).assign(**{"feature_<u id=mine>{{7*7}}": 1.0}).to_csv(file)
    assert main([*QUICK, "--data", str(file), "--out", str(directory / "run")]) == 0
    return directory / "run"


def test_names_are_escaped_in_the_report_and_ledger(run_with_markup_names):
    page = (run_with_markup_names / "report.html").read_text(encoding="utf-8")
    assert "=1+1 &lt;img id=mine&gt; $_$.csv" in page
    assert "feature_&lt;u id=mine&gt;{{7*7}}" in page
    assert "id=mine>" not in page
    assert all(address.startswith("data:") for address in re.findall('(?:src|href)="(.*?)"', page))
    with (run_with_markup_names / "ledger.csv").open() as file:
        assert {row["file"] for row in csv.DictReader(file)} == {"'=1+1 <img id=mine> $_$.csv"}


def test_a_browser_shows_the_report(run_with_markup_names, tmp_path):
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (browser := next(filter(shutil.which, names), None)):
        pytest.skip("needs Chromium or Chrome")
    # The report allows no script, so a page around it reads the rendered DOM.
    (tmp_path / "probe.html").write_text(
        f"""<iframe src="{(run_with_markup_names / "report.html").as_uri()}" onload="
        const page = this.contentDocument;
        document.body.textContent = JSON.stringify({{
            drawn: [...page.images].map(image => image.naturalWidth > 0),
            injected: page.querySelectorAll('#mine').length,
            first: page.body.innerText.split('\\n')[0],
            named: page.body.innerText.includes('<u id=mine>')}})"></iframe>"""
    )
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output([browser, *flags, (tmp_path / "probe.html").as_uri()], timeout=60)
    observed = json.loads(re.search(rb"<body>(.*)</body>", dom)[1])
    assert read_metrics(run_with_markup_names)["test"]["verdict"].startswith(
        observed.pop("first") + "."
    )
    assert observed == {"drawn": [True] * 3, "injected": 0, "named": True}
