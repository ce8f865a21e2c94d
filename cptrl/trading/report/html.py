"""Writes report.html and ledger.csv. User-supplied names are escaped in both."""

import csv
import math
import os
from dataclasses import asdict
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from cptrl.errors import InputError
from cptrl.storage import files, preference_file, run_directory
from cptrl.tables.csv_escape import escape_formula
from cptrl.trading.evaluation.annualization import estimate_bars_per_year
from cptrl.trading.evaluation.backtests import Backtest
from cptrl.trading.evaluation.metrics import compute_equity
from cptrl.trading.evaluation.walk_forward import WalkForwardResult
from cptrl.trading.prices.bars import format_duration, merge_time_ranges
from cptrl.trading.report import plots


def write_report(result: Backtest | WalkForwardResult, out: str | os.PathLike[str]) -> None:
    """Write `report.html` and `ledger.csv`.

    Args:
        result: The result of `backtest` or `run_study`.
        out: The output directory. It must not contain a finished run.
    """
    if (Path(out) / run_directory.METRICS).exists():
        raise InputError(f"{out} contains a run's report, and a run is never overwritten.")
    tests = [result] if isinstance(result, Backtest) else result.tests
    page = _render_page(tests[0], None if isinstance(result, Backtest) else result)
    files.write_atomically(Path(out) / run_directory.REPORT, page.encode(errors="replace"))
    rows = pd.concat(map(_create_csv_rows, tests)).to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
    files.write_atomically(Path(out) / run_directory.LEDGER, rows.encode(errors="replace"))


def _render_page(test: Backtest, study: WalkForwardResult | None) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": _format_number, "time": _format_time}
    trader, seeds = test.segments[0].trader, list(study.seeds.values()) if study else []
    return templates.get_template("report.html.jinja").render(
        test=test,
        metrics=test.metrics,
        study=study,
        trader=trader,
        settings=asdict(test.market.settings),
        preference=preference_file.describe_preference(test.preference),
        bar_length=format_duration(pd.Timedelta(seconds=trader.bar_seconds)),
        bars_per_year=estimate_bars_per_year(test.market.prices, test.market.assets[0].history),
        in_sample_range=merge_time_ranges(trader.get_data_ranges()),
        equity_plot=plots.plot_equity(test, seeds),
        position_plot=plots.plot_positions(test),
        outcome_plot=plots.plot_outcomes(test),
    )


def _format_number(value: float | None, format_spec: str) -> str:
    if value is None or math.isnan(value):
        return "–"
    return format(value, format_spec).replace("-", "−").replace("inf", "∞") if value else "0"


def _format_time(time: str | pd.Timestamp) -> str:
    return pd.Timestamp(time).strftime("%Y-%m-%d %H:%M").removesuffix(" 00:00")


def _create_csv_rows(test: Backtest) -> pd.DataFrame:
    rows = test.ledger.reset_index().assign(
        equity=compute_equity(test.ledger)[1:],
        holding_log_return=test.baselines["holding"]["log_return"].to_numpy(),
    )
    rows.insert(0, "file", escape_formula(test.name))
    rows.insert(2, "period", np.arange(len(rows)) // test.market.horizon)
    return rows
