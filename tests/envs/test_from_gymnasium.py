import sys
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit, TransformObservation, TransformReward

from cptrl.envs.batched import BatchedEnv, get_capabilities
from cptrl.envs.from_gymnasium import as_batched
from cptrl.envs.from_gymnasium.horizon import MissingHorizonError
from cptrl.errors import InputError


class Countdown(gymnasium.Env):
    """Runs 1 to 6 steps, reuses its observation buffer, and ends with a NaN observation."""

    observation_space = spaces.Box(1, 6, (1,))
    action_space = spaces.Discrete(3, start=5)
    reward_per_step, closed = 1.0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(1, 7, size=1).astype(np.float32)
        return self.steps_left, self.get_info()

    def step(self, action):
        assert self.steps_left[0] > 0, "stepped after its end"
        assert self.get_mask()[action - 5], "given a masked action"
        self.steps_left -= 1
        ended = self.steps_left[0] == 0
        if ended:
            self.steps_left[0] = np.nan
        return self.steps_left, self.reward_per_step, ended, False, self.get_info()

    def get_mask(self):
        return np.ones(3, dtype=np.int8)

    def get_info(self):
        return {}

    def close(self):
        self.closed = True


class Masked(Countdown):
    def get_mask(self):
        return np.arange(3) == self.steps_left[0] % 3


class MaskInInfo(Masked):
    def get_info(self):
        return {"action_mask": self.get_mask().astype(np.int8)}


class MaskByMethod(Masked):
    def action_masks(self):
        return self.get_mask().tolist()


class Echo(gymnasium.Env):
    """Returns a constant observation and `mask`, and records its actions."""

    def __init__(self, observation_space=None, action_space=None, mask=None):
        self.observation_space = observation_space or spaces.Discrete(2)
        self.action_space = action_space or spaces.Discrete(2)
        self.observation, self.actions = None, []
        self.info = {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        self.observation = self.observation_space.sample()
        return self.observation, self.info

    def step(self, action):
        self.actions.append(action)
        return self.observation, 0, False, False, self.info


def make_limited_env(kind=Countdown):
    return TimeLimit(kind(), 10)


def make_vector_env(kind, mode, env=Countdown):
    factories = [lambda: make_limited_env(env)] * 4
    if kind == "sync":
        return SyncVectorEnv(factories, autoreset_mode=mode)
    if kind == "wrapped":
        return VectorWrapper(SyncVectorEnv(factories, autoreset_mode=mode, copy=False))
    return AsyncVectorEnv(factories, autoreset_mode=mode, shared_memory=kind == "async")


def collect_steps(env, episodes, seed=0, device="cpu"):
    """Return every `Step` of one batch, taking the first allowed action."""
    generator = torch.Generator(device).manual_seed(seed)
    steps = [env.reset(episodes, generator)]
    for _ in range(env.horizon):
        mask = steps[-1].action_mask
        choice = torch.zeros(episodes, device=device) if mask is None else mask.int().argmax(1)
        steps.append(env.step(steps[-1].state, choice.long() + env.action_space.start, generator))
        if steps[-1].done.all():
            break
    return steps


def compute_returns(steps):
    return sum(step.reward for step in steps[1:]).tolist()


def assert_whole_episodes(steps):
    lengths = steps[0].observation[:, 0]
    assert compute_returns(steps) == lengths.tolist()
    for time, step in enumerate(steps[1:], 1):
        assert step.reward.dtype == torch.float64
        assert torch.equal(step.done, lengths <= time)
        assert torch.equal(step.observation[:, 0], (lengths - time).clamp(min=1))


@pytest.mark.parametrize(
    "source_type", [make_limited_env, make_limited_env()], ids=["factory", "instance"]
)
def test_pool_runs_one_complete_episode_per_env(source_type, device):
    env = as_batched(source_type)
    assert isinstance(env, BatchedEnv)
    assert (env.horizon, env.max_episodes, env.slow) == (10, 64, True)
    for episodes in (3, 64, 1):
        steps = collect_steps(env, episodes, device=device)
        assert_whole_episodes(steps)
        assert steps[-1].observation.device.type == steps[-1].done.device.type == device.type


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "wrapped", "async", "async without shared memory"])
def test_vector_env_matches_pool(kind, mode):
    envs = make_vector_env(kind, mode, MaskInInfo)
    env, pool = as_batched(envs), as_batched(make_limited_env)
    assert (env.horizon, env.max_episodes) == (10, 4)
    for seed, episodes in enumerate([4, 2, 4, 1, 4, 3]):
        steps = collect_steps(env, episodes, seed)
        assert_whole_episodes(steps)
        assert compute_returns(steps) == compute_returns(collect_steps(pool, episodes, seed))
    env.close()
    assert not envs.closed
    envs.close()


def test_native_vector_env_keeps_time_limit_and_ignores_later_episodes():
    env = as_batched(gymnasium.make_vec("CartPole-v1", 8, max_episode_steps=600))
    steps = collect_steps(env, 5)
    assert env.horizon == 600
    assert compute_returns(steps) == (1 + sum(~step.done for step in steps[1:])).tolist()
    assert torch.equal(steps[0].observation, collect_steps(env, 5)[0].observation)


def test_episodes_depend_only_on_the_generator_and_never_repeat():
    reused_env, generator = as_batched("CartPole-v1"), torch.Generator()
    starts = torch.cat([reused_env.reset(8, generator).observation for _ in range(5)])
    assert len(starts.unique(dim=0)) == 40
    for first, repeated in zip(
        collect_steps(as_batched("CartPole-v1"), 4), collect_steps(reused_env, 4), strict=True
    ):
        assert torch.equal(first.observation, repeated.observation)


def test_horizon_only_lowers_time_limit():
    assert as_batched("CartPole-v1").horizon == as_batched("CartPole-v1", 900).horizon == 500
    steps = collect_steps(as_batched(Countdown, horizon=2), 32)
    assert compute_returns(steps) == steps[0].observation[:, 0].clamp(max=2).tolist()
    assert steps[-1].done.all()


def test_batched_env_is_returned_or_wrapped_without_mutation():
    env = as_batched(make_limited_env)
    assert as_batched(env) is as_batched(env, 10) is as_batched(lambda: env) is env
    limited_env = as_batched(env, 2)
    assert (limited_env.horizon, env.horizon) == (2, 10)
    assert get_capabilities(limited_env) == get_capabilities(env)
    assert max(compute_returns(collect_steps(limited_env, 32))) == 2


def test_to_gymnasium_is_unwrapped_unless_a_wrapper_modifies_it():
    assert not getattr(as_batched("cptrl/HouseMoney-v0"), "slow", False)
    view = gymnasium.make("cptrl/HouseMoney-v0")
    assert as_batched(view) is view.unwrapped.batched
    assert as_batched(TimeLimit(view, 1)).horizon == 1
    altered = as_batched(TransformReward(view.unwrapped, lambda reward: 7.0))
    assert compute_returns(collect_steps(altered, 2)) == [14, 14]


def test_env_with_horizon_attribute_is_not_treated_as_batched():
    env = Countdown()
    env.horizon = 3
    assert_whole_episodes(collect_steps(as_batched(env, 10), 4))


@pytest.mark.parametrize("source_type", [lambda env: env, lambda env: lambda: env])
def test_instance_is_copied_and_not_mutated(source_type):
    user_env = make_limited_env()
    user_env.unwrapped.reward_per_step = 2.0
    env = as_batched(source_type(user_env))
    user_env.unwrapped.reward_per_step = 3.0
    steps = collect_steps(env, 8)
    env.close()
    assert compute_returns(steps) == (2 * steps[0].observation[:, 0]).tolist()
    assert not hasattr(user_env.unwrapped, "left")
    assert not user_env.unwrapped.closed


def test_copies_of_a_mujoco_env_keep_changes_made_after_construction():
    pytest.importorskip("mujoco")
    user_env = gymnasium.make("InvertedPendulum-v5", reset_noise_scale=0.0)
    user_env.unwrapped.model.opt.gravity[:] = (3, 0, -1)
    env, generator = as_batched(user_env), torch.Generator()
    step = env.step(env.reset(3, generator).state, torch.zeros(3, 1), generator)
    user_env.reset(seed=0)
    expected = user_env.step(np.zeros(1, dtype=np.float32))[0]
    assert abs(expected[2]) > 0.01
    assert step.observation.tolist() == [expected.tolist()] * 3


def make_env_with_lock():
    env = make_limited_env()
    env.unwrapped.lock = threading.Lock()
    return env


def make_env_with_closure():
    inner = make_limited_env()
    return TransformObservation(
        inner, lambda _: inner.unwrapped.steps_left, inner.observation_space
    )


@pytest.mark.parametrize("make", [make_env_with_lock, make_env_with_closure])
def test_uncopyable_instance_has_batch_size_one(make):
    user_env = make()
    with pytest.warns(UserWarning, match="cannot be copied"):
        env = as_batched(user_env)
    assert env.max_episodes == 1
    assert_whole_episodes(collect_steps(env, 1))
    env.close()
    assert not user_env.unwrapped.closed


def test_pool_grows_on_demand_and_closes_its_envs():
    created_envs = []
    env = as_batched(lambda: created_envs.append(Countdown()) or created_envs[-1], horizon=10)
    collect_steps(env, 5)
    collect_steps(env, 3)
    env.close()
    assert [sub_env.closed for sub_env in created_envs] == [True] * 5


@pytest.mark.parametrize("in_vector", [False, True])
def test_observations_keep_the_structure_of_their_space(in_vector):
    parts = (
        spaces.MultiDiscrete([3, 4]),
        spaces.MultiBinary(2),
        spaces.Box(0, 9, (2, 2), np.uint8),
    )
    space = spaces.Dict(cell=spaces.Discrete(4, start=-2), parts=spaces.Tuple(parts))
    user_env = SyncVectorEnv([lambda: Echo(space)] * 3)
    observation = collect_steps(
        as_batched(VectorWrapper(user_env) if in_vector else user_env, 2), 3
    )[-1].observation
    assert observation["cell"].dtype == torch.int64
    assert observation["cell"].tolist() == [
        sub_env.observation["cell"] for sub_env in user_env.envs
    ]
    assert isinstance(observation["parts"], tuple)
    for index, part in enumerate(observation["parts"]):
        assert part.tolist() == [
            sub_env.observation["parts"][index].tolist() for sub_env in user_env.envs
        ]


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Discrete(3, start=-1), -1),
        (spaces.MultiDiscrete([2, 3], dtype=np.int32, start=[4, 0]), [5, 2]),
        (spaces.MultiBinary(2), [1.0, 0.0]),
        (spaces.Box(-0.1, 0.1, (2,), np.float64), [0.1, -0.05]),
        (spaces.Box(0, 5, (1,), np.int64), [2.9999998]),
    ],
)
def test_actions_are_converted_to_their_space(space, action):
    user_env = SyncVectorEnv([lambda: Echo(action_space=space)])
    env, generator = as_batched(user_env, 1), torch.Generator()
    env.step(env.reset(1, generator).state, torch.tensor([action]), generator)
    (received,) = user_env.envs[0].actions
    assert received in space
    assert received.dtype == space.dtype
    assert received == pytest.approx(action)


@pytest.mark.parametrize("masked", [MaskInInfo, MaskByMethod])
@pytest.mark.parametrize("kind", ["pool", "wrapped", "async"])
def test_masks_follow_the_observation(kind, masked):
    source = (
        make_limited_env(masked)
        if kind == "pool"
        else make_vector_env(kind, AutoresetMode.DISABLED, masked)
    )
    for step in collect_steps(as_batched(source), 3):
        assert torch.equal(step.action_mask, torch.arange(3) == step.observation % 3)
    source.close()


def test_taxi_provides_a_mask_and_cart_pole_does_not():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    step = collect_steps(as_batched(taxi, 2), 4)[-1]
    get_expected_mask = gymnasium.make(taxi).unwrapped.action_mask
    assert step.action_mask.tolist() == [
        get_expected_mask(cell).tolist() for cell in step.observation.tolist()
    ]
    assert collect_steps(as_batched("CartPole-v1"), 1)[-1].action_mask is None


def reset_echo_env(**parts):
    return as_batched(Echo(**parts), 1).reset(1, torch.Generator())


def test_multi_discrete_masks_are_concatenated():
    mask = (np.array([0, 1]), np.array([1, 0, 1]))
    step = reset_echo_env(action_space=spaces.MultiDiscrete([2, 3]), mask=mask)
    assert step.action_mask.tolist() == [[False, True, True, False, True]]


def step_stale_batch():
    env, generator = as_batched(make_limited_env), torch.Generator()
    stale = env.reset(1, generator).state
    env.reset(1, generator)
    env.step(stale, torch.tensor([5]), generator)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: as_batched(42), "got int"),
        (lambda: as_batched(lambda: None), "got NoneType"),
        (lambda: as_batched(lambda size: Countdown()), "no arguments"),
        (lambda: as_batched("CartPoll-v1"), "CartPoll"),
        (lambda: as_batched("no_such_package:Env-v0"), "no_such_package"),
        (lambda: as_batched(Countdown), "horizon"),
        (lambda: as_batched(SyncVectorEnv([Countdown])), "horizon"),
        (lambda: as_batched("CartPole-v1", 0), "horizon must be"),
        (lambda: as_batched(make_limited_env).reset(65, torch.Generator()), "from 1 to 64"),
        (lambda: reset_echo_env(observation_space=spaces.Dict(name=spaces.Text(3))), "got Text"),
        (lambda: reset_echo_env(action_space=spaces.Dict(a=spaces.Discrete(2))), "got Dict"),
        (lambda: reset_echo_env(mask=[1, 1, 1]), "must have 2 entries"),
        (lambda: reset_echo_env(mask=[0, 0]), "allows no action"),
        (step_stale_batch, "one batch at a time"),
    ],
)
def test_invalid_input_raises_one_line_error(invalid_call, message):
    with pytest.raises(InputError, match=message) as caught:
        invalid_call()
    assert "\n" not in str(caught.value)


def test_missing_extra_error_names_the_package(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(InputError, match=r"install.*mujoco"):
        as_batched("InvertedPendulum-v5")


def test_missing_time_limit_has_its_own_exception_type():
    with pytest.raises(MissingHorizonError):
        as_batched(Countdown)
