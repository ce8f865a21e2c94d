"""Walk-forward evaluation over folds and seeds. Nothing is selected on test data."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from cptrl.algorithms.cptpg.learner import CPTPG
from cptrl.errors import InputError
from cptrl.trading.evaluation.assets import Asset
from cptrl.trading.evaluation.backtests import Backtest, BacktestSegment
from cptrl.trading.evaluation.metrics import replace_non_finite
from cptrl.trading.evaluation.splits import Fold, compute_segment_starts, plan_folds
from cptrl.trading.prices.bars import find_bar_index
from cptrl.trading.settings import StudySettings
from cptrl.trading.simulator.market import Market
from cptrl.trading.trader import Trader


class TrainingJob(NamedTuple):
    """One agent to train. `fold` counts from 1."""

    training: Market
    validation: Market
    fold: int
    seed: int
    baseline: str | None = None
    """The entry of `StudySettings.compare` to train as a baseline, or None for the main agent."""

    @property
    def name(self) -> str:
        return f"fold_{self.fold}_{self.baseline or f'seed_{self.seed}'}"


@dataclass(eq=False)
class WalkForwardResult:
    """The traders of a walk-forward run, one for each fold in every list, and their backtests."""

    assets: Sequence[Asset]
    folds: list[Fold]
    by_seed: dict[int, list[Trader]]
    by_baseline: dict[str, list[Trader]]

    @cached_property
    def chosen(self) -> list[Trader]:
        """For each fold, the trader of the seed with the highest validation value."""
        by_fold = zip(*self.by_seed.values(), strict=True)
        return [max(traders, key=lambda x: x.agent.best_value) for traders in by_fold]

    @cached_property
    def tests(self) -> list[Backtest]:
        """The backtest over all folds of each asset with enough test bars, in order."""
        tests = [test for x in self.assets if (test := self._backtest_asset(x))]
        for name, traders in self.by_baseline.items():
            tests[0].extra_baselines[name] = _replace_traders(tests[0], traders).ledger
        return tests

    @cached_property
    def seeds(self) -> dict[int, Backtest]:
        """Each seed's backtest on the first asset. Empty if there is only one seed."""
        by_seed = self.by_seed if len(self.by_seed) > 1 else {}
        return {seed: _replace_traders(self.tests[0], x) for seed, x in by_seed.items()}

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """metrics.json. `train` (the last iterate) and `validation` are those of the last fold."""
        trader, (test, *other_tests) = self.chosen[-1], self.tests
        last_iterate = replace(trader, policy=copy.deepcopy(trader.agent.last_policy).cpu())
        training, validation = self.folds[-1].split_market(self.assets[0].market)
        return {
            "train": Backtest(training, [BacktestSegment(last_iterate)]).summarize_metrics(),
            "validation": Backtest(validation, [BacktestSegment(trader)]).summarize_metrics(),
            "test": test.metrics,
            "folds": list(map(replace_non_finite, self._compute_fold_metrics())),
            "seeds": {str(seed): _compute_agent_metrics(x) for seed, x in self.seeds.items()},
            "other_files": {x.name: _compute_agent_metrics(x) for x in other_tests},
        }

    def _backtest_asset(self, asset: Asset) -> Backtest | None:
        prices = asset.market.prices
        market = asset.market.between(find_bar_index(prices, self.folds[0].test_start), len(prices))
        if len(market.prices) <= market.horizon:
            return None
        segments = map(BacktestSegment, self.chosen, compute_segment_starts(market, self.folds))
        return Backtest(market, list(segments), asset.name, asset.notes)

    def _compute_fold_metrics(self) -> list[dict[str, Any]]:
        test = self.tests[0]
        stops = [*(segment.start_index for segment in test.segments[1:]), len(test.ledger)]
        return [
            {
                "train_end": fold.train_end.isoformat(),
                "test_start": fold.test_start.isoformat(),
                "test_end": test.market.prices.index[stop].isoformat(),
                "seed": trader.seed,
                "chosen_step": trader.agent.best_timestep,
                "log_return": float(test.ledger["log_return"].iloc[start:stop].sum()),
            }
            for fold, (trader, start), stop in zip(self.folds, test.segments, stops, strict=True)
        ]


def run_study(
    assets: Sequence[Asset],
    settings: StudySettings,
    seed: int,
    train: Callable[[TrainingJob], CPTPG],
) -> WalkForwardResult:
    """Train one agent for each fold and seed, and for each fold and baseline.

    Args:
        assets: The assets to train on. The first determines the folds and the verdict.
        settings: Split dates, and the numbers of folds and seeds.
        seed: The first seed.
        train: Trains the agent of one job.

    Returns:
        The trained agents, with their backtests computed on first access.
    """
    primary, traders = assets[0].market, defaultdict(list)
    folds = plan_folds(primary, settings)
    for job in plan_jobs(assets, settings, seed):
        test_start = find_bar_index(primary.prices, folds[job.fold - 1].test_start)
        trader = Trader.of(train(job), primary.between(0, test_start), job.seed)
        traders[job.baseline or job.seed].append(trader)
    by_seed = {x: traders[x] for x in range(seed, seed + settings.seeds)}
    return WalkForwardResult(assets, folds, by_seed, {x: traders[x] for x in settings.compare})


def plan_jobs(assets: Sequence[Asset], settings: StudySettings, seed: int) -> list[TrainingJob]:
    """Return the jobs of `run_study`, in its order. The jobs of one fold share their markets."""
    primary, jobs = assets[0].market, []
    folds = plan_folds(primary, settings)
    for asset in assets:
        if find_bar_index(asset.market.prices, folds[0].train_end) <= primary.horizon:
            raise InputError(f"{asset.name} has no whole period to train on before {folds[0][0]}.")
    for fold_number, fold in enumerate(folds, 1):
        splits = zip(*(fold.split_market(asset.market) for asset in assets), strict=True)
        training, validation = (first.concatenate_assets(others) for first, *others in splits)
        job = TrainingJob(training, validation, fold_number, seed)
        jobs += [job._replace(seed=seed + offset) for offset in range(settings.seeds)]
        jobs += [job._replace(baseline=x) for x in dict.fromkeys(settings.compare)]
    return jobs


def _replace_traders(test: Backtest, traders: list[Trader]) -> Backtest:
    starts = [segment.start_index for segment in test.segments]
    return Backtest(test.market, list(map(BacktestSegment, traders, starts)))


def _compute_agent_metrics(test: Backtest) -> dict[str, Any]:
    return {**test.compute_metrics(test.ledger), "edge": test.verdict.edge}
