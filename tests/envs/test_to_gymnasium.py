import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from cptrl import InputError
from cptrl.envs.batched import Step
from cptrl.envs.finite import FiniteMDP
from cptrl.envs.problems import casino, scaling_grid
from cptrl.envs.registration import register
from cptrl.envs.to_gymnasium import ToGymnasium

register()


@pytest.mark.filterwarnings("ignore:.*Box")  # electricity's action and demand have no bounds
@pytest.mark.parametrize("name", [name for name in gymnasium.registry if name.startswith("cptrl/")])
def test_registered_problems_pass_the_checker(name):
    env = gymnasium.make(name)
    check_env(env.unwrapped)
    assert env.unwrapped.batched.horizon in (env.spec.max_episode_steps, None)


def test_registering_does_not_load_torch():
    code = "import sys, cptrl.envs.registration as r; r.register(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_episodes_terminate_or_are_truncated():
    casino_env, grid_env = ToGymnasium(casino()), ToGymnasium(scaling_grid(3))
    casino_env.reset(seed=0)
    grid_env.reset(seed=0)
    assert casino_env.step(0)[1:4] == (0, True, False)
    done_flags = [grid_env.step(0)[2:4] for _ in range(30)]
    assert done_flags == [(False, False)] * 29 + [(False, True)]
    with pytest.raises(gymnasium.error.ResetNeeded):
        grid_env.step(0)


def test_masks_are_reported_and_only_out_of_space_actions_raise():
    env = ToGymnasium(FiniteMDP.from_outcomes([{1: [(1, 1, 5)]}, []]))
    _, info = env.reset(seed=0)
    assert env.action_space.sample(info["action_mask"]) == 1
    with pytest.raises(InputError, match="must be in Discrete"):
        env.step(2)
    assert env.step(0)[1] == 5


class Echo:
    observation_space = spaces.Dict(last=spaces.Tuple([spaces.MultiDiscrete([2, 3])]))
    action_space = spaces.MultiDiscrete([2, 3])
    horizon = 4

    def reset(self, episodes, generator):
        return Step(None, {"last": (torch.zeros(episodes, 2),)})

    def step(self, state, action, generator):
        return Step(None, {"last": (action,)}, action.sum(-1))


def test_nested_observations_are_converted():
    env = ToGymnasium(Echo())
    check_env(env, skip_render_check=True)
    env.reset()
    observation, reward, *_ = env.step(np.array([1, 2]))
    assert (observation["last"][0].tolist(), reward) == ([1, 2], 3)
