"""A trained agent with the market configuration that it needs, stored as trader.json."""

import copy
import json
import os
from dataclasses import asdict, dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from cptrl.algorithms.cptpg.learner import CPTPG
from cptrl.algorithms.registry import load
from cptrl.envs.batched import get_capabilities
from cptrl.errors import InputError
from cptrl.policies.actor_critic import Policy
from cptrl.preference import Preference
from cptrl.storage import files, preference_file, run_directory
from cptrl.tables.reader import Source
from cptrl.tables.table import normalize_name
from cptrl.trading.evaluation.ledger import (
    compute_episode_outcomes,
    simulate_constant_position,
    simulate_strategy,
)
from cptrl.trading.evaluation.strategies import PolicyStrategy
from cptrl.trading.features.indicators import FEATURE_WINDOW, list_feature_inputs
from cptrl.trading.prices import Inspection, bars, inspect_prices
from cptrl.trading.prices.settings import ReadSettings
from cptrl.trading.settings import MarketSettings
from cptrl.trading.simulator.market import Market
from cptrl.utils.formatting import quote_value
from cptrl.utils.validation import validate_integer, validate_number


@dataclass(frozen=True, eq=False)
class Trader:
    """An agent, and what it needs to trade new prices. Create one with `of` or `load`."""

    agent: CPTPG
    policy: Policy
    """On the CPU, like `preference`, so that decisions do not depend on the device."""
    preference: Preference
    settings: MarketSettings
    columns: list[str]
    """The price columns that the features are computed from."""
    features: list[str]
    bar_seconds: float
    seen: tuple[str, str]
    """The range of the training and validation markets. `agent.data_ranges` may hold more."""
    best_constant: float | Literal["unknown"]
    """The constant position with the highest in-sample CPT value, if in-sample bars were given."""
    seed: int
    reading: ReadSettings = field(default_factory=ReadSettings)
    has_complete_ranges: bool = True
    """Whether `get_data_ranges` covers everything that the agent was trained or selected on."""

    @classmethod
    def of(cls, agent: CPTPG, seen: Market | None = None, seed: int = 0) -> Self:
        """Create a trader from a copy of an agent's current policy.

        Args:
            agent: A trained agent.
            seen: The market over the training and validation bars. Required unless the agent's
                `env` or `validation_env` is a `Market`.
            seed: Seed of the action noise in backtests and live decisions.
        """
        markets = [x for x in (seen, agent.env, agent.validation_env) if isinstance(x, Market)]
        if not markets:
            raise InputError("The agent has no Market. Use Trader.of(agent, market), or its run.")
        market = markets[0].between(0, len(markets[0].prices)).cpu()
        preference = copy.deepcopy(agent.preference).cpu()
        ranges, in_sample = [x for m in markets for x in m.get_data_ranges()], market
        if recorded := agent.data_ranges:
            # `cptrl.load` can attach a market that the agent was never trained on.
            overlapping = [x for x in recorded if any(bars.has_overlap(x, y) for y in ranges)]
            ranges = (seen.get_data_ranges() if seen else overlapping) or recorded[:1]
            indices = max((bars.find_bar_range(market.prices, x) for x in recorded), key=len)
            in_sample = market if seen else market.between(indices.start, indices.stop)
        # Without `seen`, the training dates are known only if the environment reported them.
        has_dates = recorded and get_capabilities(agent.env).get_data_ranges()
        is_complete = bool(seen or has_dates or not agent.num_timesteps)
        return cls(
            agent,
            copy.deepcopy(agent.policy).cpu(),
            preference,
            market.settings,
            list_feature_inputs(market.prices),
            list(market.features.columns),
            bars.estimate_bar_seconds(market.prices),
            bars.merge_time_ranges(ranges),
            _find_best_constant(in_sample, preference),
            seed,
            has_complete_ranges=is_complete and agent.has_complete_data_ranges,
        )

    @classmethod
    def load(cls, run: str | os.PathLike[str]) -> Self:
        """Load the trader of the run directory `run`, on the CPU."""
        path = Path(run) / run_directory.TRADER
        if not path.is_file():
            raise InputError(f"{run} is not a finished run of cptrl trade: it has no {path.name}.")
        with files.open_versioned_json(path, "trader") as config:
            agent = load(run, device="cpu")
            config["settings"] = MarketSettings(**config["settings"])
            config["reading"] = ReadSettings(**config["reading"])
            trader = cls(agent, agent.policy, agent.preference, **config)
            if not _has_valid_config(trader):
                raise InputError(f"It is damaged, or belongs to another {run_directory.AGENT}.")
            return trader

    def get_data_ranges(self) -> list[bars.TimeRange]:
        """Return every time range known to have been used for training or model selection."""
        return [self.seen, *self.agent.data_ranges]

    def check_out_of_sample(self, time_range: bars.TimeRange) -> str | None:
        """Return why a backtest over `time_range` may be in-sample, or None if it is not."""
        if overlapping := [x for x in self.get_data_ranges() if bars.has_overlap(x, time_range)]:
            first, last = map(pd.Timestamp, bars.merge_time_ranges(overlapping))
            return (
                f"These dates overlap the agent's training or validation data ({first} to {last}),"
                " so the result is in-sample."
            )
        if not self.has_complete_ranges:
            return (
                "The agent has no complete record of its training dates, so these may overlap"
                " them. Backtest its run directory, or train a new agent on a Market."
            )
        return None

    def is_compatible(self, market: Market) -> bool:
        """Return whether `market` defines observations, actions and rewards as in training."""
        get_rules = attrgetter("positions", "continuous", "horizon", "reference", "capital")
        expected = (get_rules(self.settings), self.features, self.policy.horizon)
        return expected == (get_rules(market.settings), list(market.features), market.horizon)

    def save(self, run: str | os.PathLike[str], *, save_agent: bool = True) -> None:
        """Write the files that `load`, `cptrl backtest`, `act` and `export` read.

        Args:
            run: The run directory. It must not contain a finished run.
            save_agent: False if training has just written this agent there.
        """
        directory = Path(run)
        if any((directory / x).exists() for x in (run_directory.TRADER, run_directory.METRICS)):
            raise InputError(f"{run} contains a run, and a run is never overwritten.")
        if save_agent:
            self.agent.save(directory / run_directory.AGENT)
        preference_file.write_preference(self.preference, directory / run_directory.PREFERENCE)
        files.write_versioned_json(directory / run_directory.TRADER, "trader", self.get_config())

    def get_config(self) -> dict[str, Any]:
        """Return the content of trader.json: every field but the agent, policy and preference."""
        config = {k: v for k, v in vars(self).items() if k not in ("agent", "policy", "preference")}
        config |= {"settings": asdict(self.settings), "reading": asdict(self.reading)}
        return dict(json.loads(json.dumps(config, default=lambda x: x.item())))

    def read_prices(self, source: Source, reading: ReadSettings | None = None) -> Inspection:
        """Read the agent's columns from `source`, and validate the bar length.

        The non-default options of `reading` override the run's reader options.
        """
        defaults = asdict(ReadSettings())
        options = {k: v for k, v in asdict(reading).items() if v != defaults[k]} if reading else {}
        settings, needs_volume = (
            _select_read_settings(self.reading, source),
            "volume" in self.columns,
        )
        inspection = inspect_prices(source, settings, keep_zero_volume=needs_volume, **options)
        prices = inspection.prices
        name = "The prices" if isinstance(source, pd.DataFrame) else str(source)
        if needs_volume and "volume" not in prices and self._has_constant_volume():
            prices = inspect_prices(prices.assign(volume=0.0), keep_zero_volume=True).prices
        if missing := [column for column in self.columns if column not in prices]:
            raise InputError(f"{name}: the agent needs {', '.join(map(quote_value, missing))} too.")
        # A few bars may have no trades, but a whole look-back window of zeros is a placeholder.
        is_placeholder = (
            needs_volume and len(prices) >= FEATURE_WINDOW and not prices["volume"].any()
        )
        if is_placeholder and not self._has_constant_volume():
            raise InputError(f'{name}: the agent needs "volume", which is 0 in every bar.')
        bars.validate_bar_length(prices, self.bar_seconds, name)
        return replace(inspection, prices=prices[self.columns])

    def _has_constant_volume(self) -> bool:
        """Return whether the volume feature never varied in training, as with all-zero volume."""
        count, total, squares = self.policy.scaler.sums[:, self.features.index("volume"), 0]
        return bool(count > 0 and squares / count - (total / count) ** 2 < 1e-9)

    def simulate_ledger(self, market: Market, deterministic: bool = False) -> pd.DataFrame:
        """Return the policy's ledger on `market`, with argmax actions if `deterministic`."""
        seed = None if deterministic else self.seed
        return simulate_strategy(market, PolicyStrategy(self.policy, market, seed))


type TraderSource = Trader | CPTPG | str | os.PathLike[str]


def resolve_trader(source: TraderSource) -> Trader:
    """Convert a trader, an agent or a run directory to a `Trader`."""
    if isinstance(source, Trader):
        return source
    return Trader.load(source) if isinstance(source, str | os.PathLike) else Trader.of(source)


def _has_valid_config(trader: Trader) -> bool:
    """Return whether the fields of trader.json define a market that the policy can trade."""
    try:
        validate_integer("seed", trader.seed, 0)
        validate_number("bar_seconds", trader.bar_seconds, 1e-6, 1e9)
        if trader.best_constant != "unknown":
            validate_number("best_constant", trader.best_constant, -100, 100)
        first, last = (pd.Timestamp(time).asm8 for time in trader.seen)
        market = Market(pd.DataFrame(1.0, [first, last], trader.columns), trader.settings)
        trader.policy.validate_spaces(market.observation_space, market.action_space)
    except InputError:
        return False
    return trader.is_compatible(market) and isinstance(trader.has_complete_ranges, bool)


def _select_read_settings(reading: ReadSettings, source: Source) -> ReadSettings:
    """Drop the file-format options for a DataFrame, which may have been read with them already."""
    if not isinstance(source, pd.DataFrame):
        return reading
    names = {normalize_name(str(name)) for name in source}
    options = {
        option: value
        for option, value in asdict(reading).items()
        if option in ("adjusted", "symbol", "repeated_times", "skip_bad_rows")
        or (option.endswith("_column") and value and normalize_name(value) in names)
    }
    return ReadSettings(**options)


def _find_best_constant(market: Market, preference: Preference) -> float | Literal["unknown"]:
    if len(market.prices) <= market.horizon:
        return "unknown"
    positions = market.settings.positions
    if market.settings.continuous:
        positions = (*positions, *np.linspace(min(positions), max(positions), 9).tolist())
    outcomes = {
        x: compute_episode_outcomes(market, simulate_constant_position(market, x))
        for x in positions
    }
    values = {x: preference.value(y).item() for x, y in outcomes.items() if y.isfinite().all()}
    return max(positions, key=lambda position: values.get(position, -np.inf))  # -inf: bankrupt
