"""Latency of single calls in milliseconds: `advantages` and `predict`."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import cptrl
from experiments.common.tables import Row

Call = Callable[[], object]


def run_benchmark(quick: bool) -> list[Row]:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO

    preference, observation = cptrl.Preference.tversky_kahneman(), np.zeros(4, np.float32)
    returns = torch.randn(10**4 if quick else 10**6, generator=torch.Generator().manual_seed(0))
    sort_repeats, predict_repeats = (1, 10) if quick else (7, 2000)

    def bind_predict(policy: str) -> Call:
        agent = cptrl.CPTPG("CartPole-v1", preference, policy, device="cpu")
        return partial(agent.predict, observation, agent.predict(observation)[1], reward=1.0)

    ppo = partial(PPO("MlpPolicy", "CartPole-v1", device="cpu").predict, observation)
    lstm = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", device="cpu")
    recurrent = partial(lstm.predict, observation, lstm.predict(observation)[1])
    advantages = partial(preference.advantages, returns)
    return [
        _time_pair("advantages", advantages, "torch.sort", returns.sort, sort_repeats),
        _time_pair("predict, mlp", bind_predict("mlp"), "PPO", ppo, predict_repeats),
        _time_pair("predict, gru", bind_predict("gru"), "PPO", ppo, predict_repeats),
        _time_pair("predict, gru", bind_predict("gru"), "RecurrentPPO", recurrent, predict_repeats),
    ]


def _time_pair(case: str, call: Call, peer: str, peer_call: Call, repeats: int) -> Row:
    ms, peer_ms = (
        1000 * statistics.median(timeit.repeat(x, number=1, repeat=repeats))
        for x in (call, peer_call)
    )
    return {"case": case, "ms": ms, "peer": peer, "its ms": peer_ms, "ratio": peer_ms / ms}
