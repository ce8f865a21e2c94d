"""Seconds per command and call on synthetic inputs, at a typical size and at ten times it."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

import cptrl
from cptrl import inverse, tabular, trading
from cptrl.envs import problems
from experiments.benchmarks import simulated
from experiments.common.profiling import time_call
from experiments.common.tables import Row

Case = tuple[str, str, Callable[[], object]]
"""A name, the input size, and the function to time."""


def run_benchmark(quick: bool) -> list[Row]:
    """Time each case once, in an empty directory."""
    rows: dict[str, Row] = {}
    scales = {"seconds": 0.1} if quick else {"seconds": 1, "at ten times the size": 10}
    for column, scale in scales.items():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            for name, size, function in _generate_cases(scale):
                rows.setdefault(name, {"case": name, "size": size})[column] = time_call(function)[0]
    return list(rows.values())


def _generate_cases(scale: float) -> Iterator[Case]:
    bar_count, subject_count, steps = (round(scale * size) for size in (20_000, 20, 1_000_000))
    tk, prices = cptrl.Preference.tversky_kahneman(), simulated.generate_prices(bar_count)
    choices = simulated.generate_choices(tk, 0.2, subject_count, 250, np.random.default_rng(0))
    prices.to_csv("prices.csv")
    choices.to_csv("choices.csv", index=False)
    bars_label, steps_label = f"{bar_count:,} bars", f"{steps:,} steps"
    subjects_label = f"{subject_count} x 250 choices"

    yield "import torch", "", _bind_python("-c", "import torch")
    yield "import cptrl", "", _bind_python("-c", "import cptrl")
    yield "cptrl trade --help", "", _bind_command("trade --help")
    yield "cptrl inspect", bars_label, _bind_command("inspect prices.csv")
    trade = f"trade --data prices.csv --steps {steps} --out run"
    yield "cptrl trade", f"{bars_label}, {steps_label}", _bind_command(trade)
    yield "cptrl backtest", bars_label, _bind_command("backtest run --data prices.csv")
    yield "cptrl act", bars_label, _bind_command("act run --data prices.csv")
    yield "cptrl export", "", _bind_command("export run")
    train = f"train --env CartPole-v1 --steps {steps // 50}"
    yield "cptrl train, CartPole", f"{steps // 50:,} steps", _bind_command(train)
    train = f"train --learner q --env cptrl/GridWorld-v0 --steps {steps}"
    yield "cptrl train --learner q, grid world", steps_label, _bind_command(train)
    yield "cptrl fit", subjects_label, _bind_command("fit choices.csv")

    # Warm up: the first call imports libraries, which the commands above already timed.
    trader = trading.Trader.load("run")
    grid, agent = problems.grid_world(), problems.grid_agents()[3]
    trading.write_report(trading.backtest(trader, prices[:500]), "first")
    inverse.fit_choices(choices[:250], tk)
    live, result = trading.LiveTrader(trader, "live.json"), trading.backtest(trader, prices)
    live.act(prices[:-2])
    yield "cptrl.load", "", lambda: cptrl.load("run")
    yield "backtest and write_report", bars_label, lambda: trading.write_report(result, "report")
    yield "LiveTrader.act, all history", bars_label, lambda: live.act(prices[:-1])
    yield "LiveTrader.act, newest bar", "", lambda: live.act(prices[-1:])
    yield "QLearning.learn", steps_label, lambda: tabular.QLearning(grid, agent).learn(steps)
    yield "fit_choices", subjects_label, lambda: inverse.fit_choices(choices, tk)


def _bind_python(*args: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, *args], check=True, capture_output=True)


def _bind_command(line: str) -> Callable[[], object]:
    """Return a function that runs a `cptrl` command in a new process."""
    return _bind_python("-m", "cptrl.cli", *line.split())
