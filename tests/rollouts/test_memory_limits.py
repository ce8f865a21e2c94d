import gc
import tracemalloc

import gymnasium
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformAction, TransformObservation

import cptrl
from cptrl import InputError, Preference
from cptrl.envs import problems
from cptrl.rollouts import memory_estimate
from cptrl.tabular import QLearning
from cptrl.utils import devices

ELECTRICITY, RIDE_SHARING, NEUTRAL = problems.Electricity(), problems.ride_sharing(), Preference()


@pytest.fixture(autouse=True)
def limit_memory(monkeypatch):
    for module in (devices, memory_estimate):
        monkeypatch.setattr(module, "get_memory_capacity", lambda device: 10**8)


def make_huge_observation_env():
    return TransformObservation(gymnasium.make("FrozenLake-v1"), int, Discrete(10**12))


def make_huge_action_env():
    return TransformAction(gymnasium.make("FrozenLake-v1"), int, Discrete(10**12))


def make_long_horizon_env():
    return gymnasium.make("Pendulum-v1", max_episode_steps=10**12)


@pytest.mark.parametrize(
    ("request_", "setting"),
    [
        (
            lambda: cptrl.CPTPG(ELECTRICITY, NEUTRAL, batch_episodes=10**10).learn(1),
            "batch_episodes",
        ),
        (lambda: cptrl.CPTPG(ELECTRICITY, NEUTRAL).learn(1e24), "batch_episodes"),
        (lambda: cptrl.CPTPG("CartPole-v1", NEUTRAL, batch_episodes=10**10).learn(1), "batch_epis"),
        (lambda: cptrl.CPTPG(make_long_horizon_env, NEUTRAL).learn(1), "horizon"),
        (lambda: cptrl.CPTPG(ELECTRICITY, NEUTRAL, batch_episodes=10**4).learn(1), "chunk_steps"),
        (lambda: cptrl.CPTPG(make_huge_action_env, NEUTRAL), "action"),
        (lambda: cptrl.CPTPG(make_huge_observation_env, NEUTRAL), "observation"),
        (lambda: cptrl.SPSA(ELECTRICITY, NEUTRAL, batch_episodes=10**12).learn(1), "episodes"),
        (
            lambda: cptrl.evaluate(cptrl.CPTPG(ELECTRICITY, NEUTRAL), ELECTRICITY, 10**12),
            "episodes",
        ),
        (lambda: QLearning(RIDE_SHARING, NEUTRAL, copies=10**12).learn(1), "copies"),
        (lambda: QLearning(make_huge_observation_env, NEUTRAL), "CPTPG"),
    ],
)
def test_oversized_requests_raise_with_the_setting_to_lower(request_, setting):
    with pytest.raises(InputError, match=setting):
        request_()


def test_a_long_horizon_is_accepted_if_episodes_are_short():
    agent = cptrl.CPTPG(lambda: gymnasium.make("CartPole-v1", max_episode_steps=10**5), NEUTRAL)
    assert agent.learn(100).num_timesteps >= 100


@pytest.mark.parametrize("learner", [cptrl.CPTPG, QLearning])
def test_training_retains_no_earlier_batches(learner, tmp_path):
    def measure_memory():
        gc.collect()
        tensors = sum(type(x) is torch.Tensor for x in gc.get_objects())
        return tensors, tracemalloc.get_traced_memory()[0]

    def record_memory(agent):
        if agent.num_timesteps > 1000 * (1, 5, 99)[len(measurements)]:
            tracemalloc.start()
            measurements.append(measure_memory())

    measurements = []
    try:
        learner(RIDE_SHARING, NEUTRAL, device="cpu").learn(
            6000, record_memory, checkpoint=tmp_path / "agent"
        )
    finally:
        tracemalloc.stop()
    (tensors, _), (later_tensors, allocated_bytes) = measurements
    assert later_tensors <= tensors + 10
    assert allocated_bytes < 200_000
