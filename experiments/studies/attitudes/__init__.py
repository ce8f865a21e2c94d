"""Trading agents that differ only in their preference, against Stable-Baselines3's PPO."""

import itertools
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

import cptrl
from cptrl import trading
from cptrl.trading.prices.settings import ReadSettings
from cptrl.utility import Prospect
from cptrl.utils.validation import validate_number
from cptrl.weighting import TverskyKahneman
from experiments.common.profiling import time_call
from experiments.common.study import Study, StudyOptions, define_study
from experiments.studies.attitudes import results
from experiments.studies.attitudes.plots import plot_behavior, plot_scores
from experiments.studies.attitudes.results import SPANS, PeriodResults, Run

BUNDLED_DATASETS = ("btc", "sp500")
# Each component of Tversky and Kahneman's preference alone, then all three at three references.
ATTITUDES = {
    "neutral": cptrl.Preference(),
    "loss aversion": cptrl.Preference(Prospect(1, 1, loss_aversion=2.25)),
    "curvature": cptrl.Preference(Prospect(0.5, 0.5, loss_aversion=1)),
    "weighting": cptrl.Preference(None, TverskyKahneman(0.61), TverskyKahneman(0.69)),
    "TK": cptrl.Preference.tversky_kahneman(),
    "TK at -5%": cptrl.Preference.tversky_kahneman(reference=-0.05),
    "TK at +5%": cptrl.Preference.tversky_kahneman(reference=0.05),
}
Markets = dict[str, pd.DataFrame]


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Trading agents across loss aversion, curvature, weighting and reference point.

    Each trains on the first 60% of the bars, and is scored there and on the rest. With the extra
    `peers`, PPO trains for one neutral agent's share of the time, so run nothing else meanwhile.
    """

    data: tuple[str, ...] = BUNDLED_DATASETS
    """Price files, or the bundled btc and sp500. Each is studied on its own."""
    steps: float = 1e6
    """Training steps per run, which also set PPO's time."""
    reading: ReadSettings = field(default_factory=ReadSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_number("steps", self.steps, 1)
        if not 0 < len(self.data) == len({Path(file).name for file in self.data}):
            raise cptrl.InputError(f"--data must be files with distinct names, got {self.data}.")


@define_study("attitudes", Options)
def main(study: Study) -> None:
    markets = {Path(x).name: _read_prices(x, study.options.reading) for x in study.options.data}
    cases = list(itertools.product(markets, ATTITUDES))
    trained = study.run_populations(partial(_train_case, markets), cases)
    runs = {name: {x: trained[name, x] for x in ATTITUDES} for name in markets}
    if find_spec("stable_baselines3"):
        ppo_cases = [(x, np.median([run.seconds for run in runs[x]["neutral"]])) for x in markets]
        for (name, _), ppo_runs in study.run_cases(partial(_train_ppo, markets), ppo_cases).items():
            runs[name]["PPO"] = ppo_runs
    else:
        print('PPO was left out. To add it, run pip install ".[peers]".')
    for name, prices in markets.items():
        runs[name]["holding"] = [_run_buy_and_hold(prices)]

    scores = results.compute_scores(runs, ATTITUDES)
    results.add_returns(study, runs)
    study.report_table("agents", results.summarize_agents(runs))
    study.report_table("scores", scores.to_dict("records"))
    study.save_table("periods", results.list_periods(runs, study.seeds))
    study.save_figure(plot_behavior(runs))
    study.save_figure(plot_scores(scores), "scores")


def split_market(prices: pd.DataFrame) -> tuple[trading.Market, trading.Market]:
    """Return the training span and all later bars. No checkpoint selection needs validation."""
    market = trading.Market(prices)
    training = market.split()[0]
    return training, market.between(len(training.prices), len(prices))


def _read_prices(file: str, reading: ReadSettings) -> pd.DataFrame:
    source = trading.embedded_file(file) if file in BUNDLED_DATASETS else file
    inspection = trading.inspect_prices(source, reading)
    print(f"Read {len(inspection.prices):,} bars from {file}.", *inspection.notes, sep="\n- ")
    for name, span in zip(SPANS, split_market(inspection.prices), strict=True):
        first, last = span.prices.index[[0, -1]]
        periods = f"{(len(span.prices) - 1) // span.horizon} periods of {span.horizon}"
        print(f"- {name}: {first:%Y-%m-%d} to {last:%Y-%m-%d}, {periods}.")
    return inspection.prices


def _train_case(markets: Markets, study: Study, case: tuple[str, str]) -> list[Run]:
    name, attitude = case
    spans, runs = split_market(markets[name]), []
    log_directory = study.get_log_directory("/".join(case))
    if study.quick and attitude != "neutral":
        log_directory = None  # TensorBoard plots would take longer than the training
    arguments = spans[0], ATTITUDES[attitude], study.options.steps
    seconds, agents = time_call(study.train_agents, *arguments, log_directory=log_directory)
    for agent, seed in zip(agents, study.seeds, strict=True):
        backtests = [trading.backtest(trading.Trader.of(agent, seed=seed), span) for span in spans]
        span_results = [PeriodResults.from_ledger(x.ledger, x.market.horizon) for x in backtests]
        runs.append(
            Run(
                span_results, agent.num_timesteps, seconds / len(agents), backtests[-1].verdict.edge
            )
        )
    return runs


def _train_ppo(markets: Markets, study: Study, case: tuple[str, float], seed: int) -> Run:
    from experiments.studies.attitudes import ppo  # requires the extra `peers`

    name, time_limit = case
    spans, log_directory = split_market(markets[name]), study.get_log_directory(f"{name}/PPO", seed)
    seconds, agent = time_call(ppo.train_ppo, spans[0], time_limit, seed, log_directory)
    return Run([ppo.backtest_ppo(agent, span) for span in spans], agent.num_timesteps, seconds)


def _run_buy_and_hold(prices: pd.DataFrame) -> Run:
    spans = split_market(prices)
    # Every backtest has the same baseline.
    untrained = cptrl.CPTPG(spans[0], cptrl.Preference(), device="cpu")
    ledgers = [trading.backtest(untrained, span).baselines["holding"] for span in spans]
    return Run([PeriodResults.from_ledger(ledger, spans[0].horizon) for ledger in ledgers])
