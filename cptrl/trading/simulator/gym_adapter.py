"""Converts a `Market` to a gym-trading-env environment."""

from typing import Any

import gymnasium

from cptrl.envs.trading_env import RepairedTradingEnv, import_trading_env
from cptrl.errors import InputError
from cptrl.trading.simulator.market import Market


def library_env(market: Market) -> gymnasium.Env[Any, Any]:
    """Return a `TradingEnv` with the prices, trading rules and observations of `market`."""
    settings = market.settings
    for name in ("continuous", "delay", "reference", "capital"):
        if getattr(settings, name):
            raise InputError(f"gym-trading-env does not support --{name}. Use --engine batched.")
    if len(market.assets) > 1:
        raise InputError("Several files need --engine batched.")
    env = import_trading_env()(
        market.features.add_prefix("feature_").assign(close=market.prices["close"]),
        positions=list(settings.positions),
        trading_fees=market.cost_rate,
        borrow_interest_rate=settings.interest,
        max_episode_duration=market.horizon,
    )
    return RepairedTradingEnv(env, settings.ruin_floor)
