"""Steps per second on the standard workload: 1,024 episodes of 128 steps, and a GRU of 64."""

import math
import os
import statistics
import subprocess
import sys
from typing import Any

import cptrl
from experiments.common.parallel import run_in_subprocess
from experiments.common.profiling import time_call
from experiments.common.tables import Row

HORIZON = 128
_CASES = (("gru", 1024, 1), ("mlp", 1024, 1), ("gru", 256, 8), ("gru", 256, 1), ("gru", 8192, 1))


def run_benchmark(quick: bool) -> list[Row]:
    """Return the median of three interleaved runs per implementation, each in a new process."""
    rows: list[Row] = []
    for case in [("gru", 64, 1)] if quick else _CASES:
        runs = [
            [run_in_subprocess(x, *case) for x in (measure_workload, measure_jax_throughput)]
            for _ in range(1 if quick else 3)
        ]
        rate, peer = map(statistics.median, zip(*runs, strict=True))
        rows.append(build_row(describe_case(*case), rate, "JAX", peer))
        if case == _CASES[0]:
            rows.append(build_row("the same under torchrun", _measure_torchrun(), "JAX", peer))
            ppo_rate = run_in_subprocess(_measure_recurrent_ppo)
            rows.append(build_row("the same", rate, "RecurrentPPO", ppo_rate))
    return rows


def describe_case(policy: str, episode_count: int, agent_count: int) -> str:
    return f"{policy}, {f'{agent_count} agents of ' * (agent_count > 1)}{episode_count} episodes"


def build_row(case: str, rate: float, peer: str, peer_rate: float) -> Row:
    """Return a row that compares two throughputs, in steps per second."""
    return {
        "case": case,
        "steps/s": rate,
        "peer": peer,
        "its steps/s": peer_rate,
        "ratio": rate / peer_rate,
    }


def create_market(horizon: int = HORIZON) -> "cptrl.trading.Market":
    """Return the standard workload's market, the bundled hourly BTC-USD prices."""
    prices = cptrl.trading.read_prices(cptrl.trading.embedded_file())
    return cptrl.trading.Market(prices, horizon=horizon)


def create_standard_agent(
    episode_count: int, horizon: int = HORIZON, **settings: Any
) -> "cptrl.CPTPG":
    preference, settings = cptrl.Preference.tversky_kahneman(), {"device": "cpu", **settings}
    return cptrl.CPTPG(create_market(horizon), preference, batch_episodes=episode_count, **settings)


def create_standard_population(
    episode_count: int, agent_count: int, **settings: Any
) -> "cptrl.Population":
    preference, settings = cptrl.Preference.tversky_kahneman(), {"device": "cpu", **settings}
    arguments = create_market(), preference, range(agent_count)
    return cptrl.Population(*arguments, batch_episodes=episode_count, **settings)


def measure_workload(policy: str = "gru", episode_count: int = 1024, agent_count: int = 1) -> float:
    learner: cptrl.CPTPG | cptrl.Population = create_standard_agent(episode_count, policy=policy)
    if agent_count > 1:
        learner = create_standard_population(episode_count, agent_count, policy=policy)
    steps = episode_count * HORIZON * (20 if episode_count <= 1024 else 3)
    return agent_count * measure_throughput(learner.learn(1), steps)


def measure_throughput(
    agent: "cptrl.CPTPG | cptrl.Population", steps: int, stop_after: float = math.inf
) -> float:
    """Return one agent's steps per second in `agent.learn(steps)`, including logging.

    Training stops after `stop_after` steps, but keeps the schedules of a run of `steps`.
    """
    start_step = agent.num_timesteps
    seconds, _ = time_call(agent.learn, steps, lambda x: x.num_timesteps - start_step < stop_after)
    return (agent.num_timesteps - start_step) / seconds


def measure_jax_throughput(
    policy: str, episode_count: int, agent_count: int = 1, platform: str = "cpu"
) -> float:
    os.environ["JAX_PLATFORMS"] = platform
    from experiments.benchmarks.speed import jax_peer

    return jax_peer.measure_throughput(policy, episode_count, agent_count)


def _measure_torchrun() -> float:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=cpu"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    runs = [
        subprocess.check_output([*command, *loopback, "-m", __name__], env=environment)
        for _ in range(3)
    ]
    return statistics.median(map(float, runs))


def _measure_recurrent_ppo() -> float:
    """sb3-contrib on gym-trading-env: 64 environments, an LSTM of 64, one step on each batch."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv

    market, batch_size = create_market(), 64 * HORIZON
    env = DummyVecEnv([lambda: cptrl.trading.library_env(market)] * 64)
    network = {
        "lstm_hidden_size": 64,
        "net_arch": [],
        "shared_lstm": True,
        "enable_critic_lstm": False,
    }
    agent = RecurrentPPO(
        "MlpLstmPolicy",
        env,
        n_steps=HORIZON,
        batch_size=batch_size,
        n_epochs=1,
        policy_kwargs=network,
        device="cpu",
    )
    agent.set_logger(Logger(None, []))  # the default logger leaves a temporary directory
    agent.learn(batch_size)
    return 8 * batch_size / time_call(agent.learn, 8 * batch_size)[0]


if __name__ == "__main__":
    rate = measure_workload()
    if os.environ["RANK"] == "0":
        print(rate)
