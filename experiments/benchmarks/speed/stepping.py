"""Training throughput on Gymnasium environments, against stepping them with no learner."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

import cptrl
from experiments.benchmarks.speed.training import build_row, create_market, measure_throughput
from experiments.common.tables import Row

_ENV_COUNT = 64


def run_benchmark(quick: bool) -> list[Row]:
    """Time the first batches of a default run of three million steps."""
    market, steps = create_market(), 2000 if quick else 150_000
    factories: dict[str, Callable[[], gymnasium.Env[Any, Any]]] = {
        "gym-trading-env": partial(cptrl.trading.library_env, market),
        **{name: partial(gymnasium.make, name) for name in ("HalfCheetah-v5", "Hopper-v5")},
    }
    rows = []
    for name, factory in factories.items():
        baseline = _measure_env_throughput(factory, steps)
        for policy in ("gru", "mlp"):
            agent = cptrl.CPTPG(factory, cptrl.Preference.tversky_kahneman(), policy, device="cpu")
            measure_throughput(agent, 20 * steps, stop_after=1)
            rate = measure_throughput(agent, 20 * steps, stop_after=steps)
            rows.append(build_row(f"{name}, {policy}", rate, "no learner", baseline))
    return rows


def _measure_env_throughput(factory: Callable[[], gymnasium.Env[Any, Any]], steps: int) -> float:
    """Return the steps per second of `SyncVectorEnv` on pre-sampled actions."""
    envs = gymnasium.vector.SyncVectorEnv([factory] * _ENV_COUNT)
    envs.reset(seed=0)
    actions = [envs.action_space.sample() for _ in range(steps // _ENV_COUNT)]
    start_time = time.perf_counter()
    for action in actions:
        envs.step(action)
    return len(actions) * _ENV_COUNT / (time.perf_counter() - start_time)
