import json
import subprocess
import sys

import pytest

import cptrl
from cptrl.cli import main
from cptrl.trading import Market, Trader, backtest


@pytest.fixture(scope="module")
def trader(make_prices):
    """Continuous positions, so that any difference in the inputs changes the target."""
    market = Market(make_prices(200), horizon=3, continuous=True)
    return Trader.of(cptrl.CPTPG(market, cptrl.Preference(), hidden_size=8).learn(2000))


@pytest.fixture
def prices(trader, make_prices, tmp_path, monkeypatch):
    """Return prices, and save a run in the working directory."""
    monkeypatch.chdir(tmp_path)
    trader.save("run")
    prices = make_prices(300)
    prices[:201].to_csv("prices.csv")
    return prices


def test_separate_processes_reproduce_the_backtest(prices):
    command = [sys.executable, "-m", "cptrl.cli", "act", "run", "--data", "prices.csv", "--json"]
    decisions = []
    for bar in range(200, 203):
        prices[: bar + 1].to_csv("prices.csv")
        decisions.append(json.loads(subprocess.check_output(command)))
    ledger = backtest("run", prices, start=decisions[0]["time"]).ledger[:3]
    assert [x["target"] for x in decisions] == pytest.approx(list(ledger["target"]), abs=1e-5)
    assert [x["period_bar"] for x in decisions] == [0, 1, 2]


def test_a_repeated_call_gives_the_same_decision(prices, capsys):
    outputs = []
    for _ in range(2):
        assert main(["act", "run", "--data", "prices.csv"]) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert "2020-01-09T08:00:00" in outputs[0]
    assert "days old" in outputs[0]
    prices[:201].assign(close=lambda x: x["close"].round(2)).to_csv("prices.csv")
    assert main(["act", "run", "--data", "prices.csv"]) == 0
    assert f"is now {prices['close'].iloc[200]:.2f}".rstrip("0") in capsys.readouterr().out


@pytest.mark.parametrize("name", ["live.json", "trader.json"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"version": 1}', "damaged"),
        ('{"version": 2}', "Upgrade"),
    ],
)
def test_a_damaged_file_gives_one_line(prices, name, content, message, tmp_path, capsys):
    (tmp_path / "run" / name).write_text(content)
    assert main(["act", "run", "--data", "prices.csv"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert message in line


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("live.json", {"times": [], "bars": []}),
        ("live.json", {"targets": [0.123]}),
        ("trader.json", {"bar_seconds": "x"}),
        ("trader.json", {"best_constant": None}),
        ("trader.json", {"seed": -1}),
        ("trader.json", {"seen": ["2020-01-01"]}),
        ("trader.json", {"columns": None}),
        ("trader.json", {"columns": ["close", "volume"]}),
        ("trader.json", {"settings": {"horizon": 4, "continuous": True}}),
    ],
)
def test_a_file_with_a_wrong_value_gives_one_line(prices, name, change, tmp_path, capsys):
    file, command = tmp_path / "run" / name, ["act", "run", "--data", "prices.csv"]
    assert name == "trader.json" or main(command) == 0
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert "is damaged" in line
