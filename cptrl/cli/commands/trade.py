"""`cptrl trade`: train a trading agent, backtest it and write a report."""

from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import cptrl
from cptrl import trading
from cptrl.cli import torchrun
from cptrl.cli.config import parse_options
from cptrl.cli.output import print_results
from cptrl.cli.run_context import Run
from cptrl.cli.train_options import (
    TrainingOptions,
    create_agent,
    get_training_metrics,
    learn_and_save,
    learn_and_save_population,
)
from cptrl.errors import InputError
from cptrl.storage import run_directory
from cptrl.storage.files import write_json
from cptrl.trading.prices.datasets import DATASET_FILES, resolve_price_file
from cptrl.trading.prices.settings import ReadSettings
from cptrl.trading.settings import MarketSettings, StudySettings

if TYPE_CHECKING:
    from collections.abc import Sequence

    from cptrl.algorithms.cptpg.learner import CPTPG
    from cptrl.trading.evaluation.assets import Asset
    from cptrl.trading.evaluation.walk_forward import TrainingJob
    from cptrl.trading.simulator.market import Market

_STEPS_PER_BAR, _MIN_STEPS = 1000, 500_000
_MAX_STEPS = {"batched": 10_000_000, "gym-trading-env": 3_000_000}


@dataclass(frozen=True, kw_only=True)
class Options(TrainingOptions):
    """Train a trading agent, test it on later prices, and write a report.

    By default it trains for 1,000 steps per training bar, from 500,000 up to 10 million.
    """

    data: tuple[str, ...] = ("btc",)
    """Price files, or embedded markets: btc (hourly) or sp500 (daily). All are trained on, and
    the verdict is on the first."""
    engine: Literal["batched", "gym-trading-env"] = "batched"
    """The simulator used in training. Their accounting agrees; batched is far faster."""
    study: StudySettings = field(default_factory=StudySettings)
    market: MarketSettings = field(default_factory=MarketSettings)
    reading: ReadSettings = field(default_factory=ReadSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise InputError("--data requires at least one price file.")

    def list_input_files(self) -> list[Path]:
        price_files = [resolve_price_file(x) for x in self.data if x not in DATASET_FILES]
        return [*super().list_input_files(), *price_files]

    def with_absolute_paths(self) -> Self:
        data = tuple(
            x if x in DATASET_FILES else str(resolve_price_file(x).absolute()) for x in self.data
        )
        return replace(super().with_absolute_paths(), data=data)


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "cptrl trade")
    with options.create_run("trade") as run:
        run_command(options, run)


def run_command(options: Options, run: Run) -> None:
    """Train or resume every agent of the study in `run`, then write the report and metrics."""
    preference = cptrl.read_preference(options.preference)
    preference.validate_valuation("total")
    options.market.require_unit(preference.unit)
    paths = list(map(resolve_price_file, options.data))
    assets = trading.read_assets(
        paths, options.market, options.reading, options.study.test_start, run.keep_zero_volume
    )
    for name, market, notes in assets if run.is_main_process else ():
        print(f"Read {len(market.prices):,} bars from {name}.", *notes, sep="\n- ", flush=True)
    agents = _train_agents(options, run, assets)
    study = trading.run_study(assets, options.study, options.seed, lambda job: agents[job.name])
    if not run.is_main_process:
        return
    trader, metrics = study.chosen[-1], study.metrics
    if not (run.directory / run_directory.TRADER).exists():  # a resumed run may have saved it
        save_agent = not (run.directory / run_directory.AGENT).exists()
        replace(trader, reading=options.reading).save(run.directory, save_agent=save_agent)
    metrics["train"] |= get_training_metrics(trader.agent)
    trading.write_report(study, run.directory)
    write_json(run.directory / run_directory.METRICS, metrics)
    print(f"The train rows are the last iterate; the others, step {trader.agent.best_timestep:,}.")
    print_results(metrics, run.directory)


def _train_agents(options: Options, run: Run, assets: "Sequence[Asset]") -> "dict[str, CPTPG]":
    """Train every fold, seed and baseline, several as one population. Returns them by job name."""
    from cptrl.envs.from_gymnasium.factory import prepare_env  # these import torch
    from cptrl.trading.evaluation.walk_forward import plan_jobs
    from cptrl.utils.devices import select_device

    @cache  # agents that share an environment object are stepped together
    def prepare_market(market: "Market", engine: str = "batched") -> Any:
        env = market if engine == "batched" else trading.library_env(market)
        return prepare_env(env, None, select_device(options.device))

    jobs, agents, budgets = plan_jobs(assets, options.study, options.seed), {}, []
    parent = run.directory
    if len(jobs) > 1 and torchrun.is_launched():  # each process logs the members that it trains
        parent = Path(torchrun.all_gather_text("directory", str(parent.absolute()))[0])
    for job in jobs:
        directory = parent / "agents" / job.name if len(jobs) > 1 else parent
        agents[directory] = create_agent(
            _get_job_options(options, job),
            directory,
            prepare_market(job.training, options.engine),
            validation_env=prepare_market(job.validation),
        )
        default_steps = max(_STEPS_PER_BAR * job.training.bar_data.shape[1], _MIN_STEPS)
        budgets.append(options.steps or min(default_steps, _MAX_STEPS[options.engine]))
    if len(jobs) == 1:
        learn_and_save(agents[run.directory], budgets[0], run)
    else:
        if run.is_main_process:
            print(f"Training {len(jobs)} agents as one population.", flush=True)
        learn_and_save_population(agents, budgets, run)
    return {job.name: agent for job, agent in zip(jobs, agents.values(), strict=True)}


def _get_job_options(options: Options, job: "TrainingJob") -> Options:
    preference = "neutral" if job.baseline == "neutral" else options.preference
    learner = replace(options.learner, markov=options.learner.markov or job.baseline == "markov")
    return replace(options, seed=job.seed, preference=preference, learner=learner)
