"""Stable-Baselines3's PPO on gym-trading-env, with a market's own bars, features and fees."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger, TensorBoardOutputFormat
from stable_baselines3.common.vec_env import VecNormalize

from cptrl import trading
from experiments.studies.attitudes.results import PeriodResults

_ENV_COUNT, _ROLLOUT_STEPS = 8, 2048


def train_ppo(market: trading.Market, seconds: float, seed: int, log_directory: Path | None) -> Any:
    """Run whole updates for at least `seconds`, normalising inputs and rewards as cptrl does."""
    deadline = time.perf_counter() + seconds
    env = VecNormalize(make_vec_env(lambda: trading.library_env(market), _ENV_COUNT))
    agent = PPO("MlpPolicy", env, n_steps=_ROLLOUT_STEPS // _ENV_COUNT, seed=seed, device="cpu")
    # The default logger leaves a temporary directory.
    agent.set_logger(
        Logger(None, [TensorBoardOutputFormat(str(log_directory))] if log_directory else [])
    )
    while not agent.num_timesteps or time.perf_counter() < deadline:
        agent.learn(_ROLLOUT_STEPS, reset_num_timesteps=False)
    agent.logger.close()
    return agent


def backtest_ppo(agent: Any, market: trading.Market) -> PeriodResults:
    """Roll out a backtest's periods as one batch, with sampled actions."""
    horizon, normalize = market.horizon, agent.get_vec_normalize_env().normalize_obs
    starts = range(0, len(market.prices) - horizon, horizon)
    envs = [trading.library_env(market.between(start, start + horizon + 1)) for start in starts]
    observations = np.array([env.reset()[0] for env in envs])
    returns, targets = np.zeros(len(envs)), np.zeros((len(envs), horizon))
    active_mask = np.ones(len(envs), dtype=bool)
    for bar in range(horizon):
        actions = agent.predict(normalize(observations))[0]
        for period in np.flatnonzero(active_mask):
            observations[period], reward, terminated, _, info = envs[period].step(actions[period])
            returns[period] += float(reward)
            targets[period, bar], active_mask[period] = info["position"], not terminated
    return PeriodResults(returns, targets)
