"""Gymnasium wrappers either give the same episodes as stepping them directly, or raise by name."""

import math
from contextlib import closing

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import MaxAndSkipObservation, RepeatAction, TimeLimit

from cptrl import FiniteMDP, InputError
from cptrl.envs.batched import get_capabilities
from cptrl.envs.from_gymnasium import as_batched
from cptrl.envs.trading_env import RepairedTradingEnv, import_trading_env

GROWTH, FEE = 0.001, 0.01
SOURCES = {
    "instance": lambda make_env: make_env(),
    "factory": lambda make_env: make_env,
    "sync": lambda make_env: SyncVectorEnv([make_env] * 2),
    "wrapped": lambda make_env: VectorWrapper(SyncVectorEnv([make_env] * 2)),
    "async": lambda make_env: lambda: AsyncVectorEnv([make_env] * 2),
}


class CustomSkip(gymnasium.Wrapper):
    def __init__(self, env, count, warm_up_count=0):
        super().__init__(env)
        self.count, self.warm_up_count = count, warm_up_count

    def reset(self, **arguments):
        result = self.env.reset(**arguments)
        for _ in range(self.warm_up_count):
            self.env.step(0)
        return result

    def step(self, action):
        total_reward = 0.0
        for _ in range(self.count or self.np_random.integers(1, 5)):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total_reward += reward
            if terminated or truncated:
                break
        return observation, total_reward, terminated, truncated, info


def make_prices(start="2020-01-01", row_count=2000):
    times = pd.date_range(start, periods=row_count, freq="h")
    return pd.DataFrame({"close": np.exp(GROWTH * np.arange(row_count))}, times)


def make_trading_env(prices=None, positions=(1,), **settings):
    prices = make_prices() if prices is None else prices
    return import_trading_env()(prices, positions=list(positions), trading_fees=FEE, **settings)


def make_repaired_env(**settings):
    return RepairedTradingEnv(make_trading_env(**settings))


def run_episodes(env):
    """Return the length and the return of two episodes that always take action 0."""
    generator = torch.Generator().manual_seed(0)
    step, lengths, returns = env.reset(2, generator), torch.ones(2), 0
    for _ in range(env.horizon):
        step = env.step(step.state, torch.zeros(2, *env.action_space.shape), generator)
        lengths, returns = lengths + ~step.done, returns + step.reward
    return lengths.tolist(), returns.tolist()


def assert_holds_position(source, horizon, step_count, bar_count):
    with closing(as_batched(source, horizon)) as env:
        lengths, returns = run_episodes(env)
    assert lengths == [step_count] * 2
    assert returns == pytest.approx([bar_count * GROWTH + 2 * math.log(1 - FEE)] * 2)


@pytest.mark.parametrize("source", ["instance", "factory", "sync", "wrapped"])
@pytest.mark.parametrize("skip", [RepeatAction, MaxAndSkipObservation, CustomSkip])
def test_time_limit_above_frame_skip_counts_outer_steps(source, skip):
    env = SOURCES[source](lambda: TimeLimit(skip(make_trading_env(), 24), 30))
    assert_holds_position(env, None, 30, 720)


@pytest.mark.parametrize("skip", [RepeatAction, CustomSkip])
@pytest.mark.parametrize(
    ("make_env", "horizon", "step_count", "bar_count"),
    [
        (lambda skip: skip(make_trading_env(), 4), 5, 5, 20),
        (lambda skip: skip(TimeLimit(make_trading_env(), 30), 4), None, 8, 30),
        (lambda skip: skip(make_trading_env(max_episode_duration=30), 4), 99, 8, 30),
        (lambda skip: TimeLimit(skip(TimeLimit(skip(make_trading_env(), 2), 50), 3), 4), 9, 4, 24),
        (lambda skip: skip(TimeLimit(skip(make_trading_env(), 2), 10), 3), None, 4, 20),
        (lambda skip: TimeLimit(skip(make_repaired_env(), 4), 5), None, 5, 20),
        (lambda skip: RepairedTradingEnv(TimeLimit(skip(make_trading_env(), 4), 5)), None, 5, 20),
        (
            lambda skip: RepairedTradingEnv(skip(make_trading_env(max_episode_duration=30), 4)),
            None,
            8,
            30,
        ),
    ],
)
def test_frame_skip_at_any_depth(skip, make_env, horizon, step_count, bar_count):
    assert_holds_position(make_env(skip), horizon, step_count, bar_count)


def test_bars_consumed_by_reset_do_not_count_towards_the_time_limit():
    env = as_batched(TimeLimit(CustomSkip(make_trading_env(), 2, warm_up_count=5), 10))
    lengths, returns = run_episodes(env)
    assert lengths == [10] * 2
    assert returns == pytest.approx([20 * GROWTH + math.log(1 - FEE)] * 2)


def test_liquidation_stops_a_frame_skip_beneath_the_repair():
    prices = make_prices(row_count=6).assign(close=[100, 40, 200, 200, 200, 200])
    env = RepairedTradingEnv(RepeatAction(make_trading_env(prices, [2]), 4))
    for _ in range(2):
        env.reset()
        _, reward, terminated, truncated, info = env.step(0)
        assert (terminated, truncated, info["idx"]) == (True, False, 1)
        assert reward == pytest.approx(math.log(0.01))


def test_varying_frame_skip_needs_max_episode_duration():
    with pytest.raises(InputError, match=r"CustomSkip advances a varying.*max_episode_duration"):
        run_episodes(as_batched(CustomSkip(make_trading_env(), None), 30))
    env = as_batched(lambda: CustomSkip(make_trading_env(max_episode_duration=40), None))
    assert run_episodes(env)[1] == pytest.approx([40 * GROWTH + 2 * math.log(1 - FEE)] * 2)


def test_frame_skip_in_another_process():
    def make_env(duration=20):
        return TimeLimit(RepeatAction(make_repaired_env(max_episode_duration=duration), 4), 5)

    assert_holds_position(SOURCES["async"](make_env), None, 5, 20)
    with (
        closing(AsyncVectorEnv([lambda: make_env(21)])) as env,
        pytest.raises(InputError, match="max_episode_duration to 20"),
    ):
        as_batched(env)


@pytest.mark.parametrize("source", ["instance", "async"])
@pytest.mark.parametrize(
    ("make_env", "step_count"),
    [
        (lambda: RepeatAction(gymnasium.make("MountainCar-v0"), 30), 7),
        (lambda: TimeLimit(RepeatAction(gymnasium.make("MountainCar-v0"), 4), 30), 30),
        (lambda: TimeLimit(RepeatAction(gymnasium.make("cptrl/Electricity-v0"), 5), 9), 3),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Box")  # electricity's action has no bounds
def test_horizon_counts_outer_steps(source, make_env, step_count):
    with closing(as_batched(SOURCES[source](make_env))) as env:
        assert env.horizon == step_count
        assert run_episodes(env)[0] == [step_count] * 2


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", ["NormalizeReward", "NormalizeObservation"])
def test_running_normalizer_raises_by_name(source, name):
    def make_env():
        return TimeLimit(getattr(wrappers, name)(gymnasium.make("CartPole-v1")), 5)

    with pytest.raises(InputError, match=name):
        as_batched(SOURCES[source](make_env))


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
@pytest.mark.parametrize("name", ["NormalizeReward", "NormalizeObservation"])
def test_vector_normalizer_raises_by_name(mode, name):
    env = getattr(wrappers.vector, name)(gymnasium.make_vec("CartPole-v1", 2, mode))
    with pytest.raises(InputError, match=name):
        as_batched(wrappers.vector.DictInfoToList(env))


def test_normalizer_in_a_registered_id_raises_by_name(monkeypatch):
    spec = wrappers.NormalizeReward(gymnasium.make("CartPole-v1")).spec
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", spec)
    with pytest.raises(InputError, match="NormalizeReward"):
        as_batched("CartPole-v1")


def test_frozen_observation_normalizer_is_a_fixed_transformation():
    env = wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    env.obs_rms.mean[:], env.obs_rms.var[:], env.update_running_mean = 1, 4, False
    actual = as_batched(env).reset(3, torch.Generator()).observation
    raw = as_batched("CartPole-v1").reset(3, torch.Generator()).observation
    assert torch.allclose(actual, (raw - 1) / 2)


def test_function_that_keeps_state_is_not_shared_between_copies():
    call_count = 0

    def count_calls(reward):
        nonlocal call_count
        call_count += 1
        return call_count

    with pytest.warns(UserWarning, match="cannot be copied"):
        env = as_batched(wrappers.TransformReward(gymnasium.make("CartPole-v1"), count_calls))
    assert env.max_episodes == 1


def collect_steps(source):
    env, generator = as_batched(source), torch.Generator()
    steps = [env.reset(3, generator)]
    steps[0].state.enable_truncation_tracking()
    for _ in range(env.horizon):
        mask = steps[-1].action_mask
        action = torch.zeros(3, *env.action_space.shape) if mask is None else mask.int().argmax(1)
        steps.append(env.step(steps[-1].state, action, generator))
    return [step[1:] for step in steps]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_list_info_gives_masks_and_final_observations(mode):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))

    def make_env():
        return gymnasium.make(taxi, max_episode_steps=4)

    env = wrappers.vector.RecordEpisodeStatistics(
        SyncVectorEnv([make_env] * 3, autoreset_mode=mode)
    )
    actual = collect_steps(wrappers.vector.DictInfoToList(env))
    torch.testing.assert_close(actual, collect_steps(make_env))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ClipAction", ()),
        ("RescaleAction", (0.0, 4.0)),
        ("ClipReward", (-1.0, 0.0)),
        ("TransformReward", (np.exp,)),
        ("FlattenObservation", ()),
        ("ReshapeObservation", ((3, 1),)),
        ("RescaleObservation", (0.0, 1.0)),
        ("DtypeObservation", (np.float64,)),
        ("RecordEpisodeStatistics", ()),
    ],
)
@pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:overflow")  # in Box
def test_vector_wrapper_matches_its_single_env_version(name, arguments):
    def make_env():
        return gymnasium.make("Pendulum-v1", max_episode_steps=4)

    actual = collect_steps(
        getattr(wrappers.vector, name)(SyncVectorEnv([make_env] * 3), *arguments)
    )
    expected = collect_steps(lambda: getattr(wrappers, name)(make_env(), *arguments))
    torch.testing.assert_close(actual, expected)


@pytest.mark.filterwarnings("ignore:.*batched single observation space")
def test_vector_wrapper_must_update_the_single_space():
    space = gymnasium.spaces.Box(-9, 9, (2, 1))
    env = gymnasium.make_vec("CartPole-v1", 2)
    with pytest.raises(InputError, match="Pass single_observation_space"):
        as_batched(wrappers.vector.TransformObservation(env, lambda x: x[:, :1], space))


@pytest.mark.parametrize("wrap", [wrappers.NormalizeReward, lambda env: RepeatAction(env, 2)])
def test_transition_table_does_not_silently_drop_a_wrapper(wrap):
    env = wrap(gymnasium.make("FrozenLake-v1"))
    with pytest.raises(InputError, match=type(env).__name__):
        FiniteMDP.from_gymnasium(env)


@pytest.mark.parametrize("source", SOURCES)
def test_trading_env_reports_its_data_range(source):
    def make_env():
        return RepeatAction(make_repaired_env(prices=make_prices(row_count=25)), 2)

    with closing(as_batched(SOURCES[source](make_env))) as env:
        ranges = get_capabilities(as_batched(env, 3)).get_data_ranges()
    assert ranges == [("2020-01-01T00:00:00", "2020-01-02T00:00:00")]


@pytest.mark.parametrize(
    ("convert", "offset"),
    [
        (lambda prices: prices[::-1], ""),
        (lambda prices: prices.tz_localize("Asia/Tokyo"), "+09:00"),
        (lambda prices: prices.to_period("h"), ""),
        (lambda prices: prices.set_axis(prices.index.astype(str)), ""),
        (lambda prices: prices.assign(symbol="X").reset_index(), ""),
    ],
)
def test_data_range_is_read_from_any_time_index_or_column(convert, offset):
    env = as_batched(make_trading_env(convert(make_prices(row_count=25))))
    assert env.get_data_ranges() == [
        (f"2020-01-01T00:00:00{offset}", f"2020-01-02T00:00:00{offset}")
    ]


def test_every_dataset_is_reported(tmp_path):
    starts = [f"{year}-01-01T00:00:00" for year in range(2001, 2004)]
    for index, start in enumerate(starts):
        make_prices(start, 5).to_pickle(tmp_path / f"{index}.pkl")
    remaining = iter(starts * 22)
    for source in (
        gymnasium.make("MultiDatasetTradingEnv", dataset_dir=str(tmp_path / "*.pkl")),
        lambda: make_trading_env(make_prices(next(remaining), 5)),
    ):
        assert [start for start, _ in as_batched(source).get_data_ranges()] == starts
    assert as_batched("CartPole-v1").get_data_ranges() == []
    assert (
        as_batched(make_trading_env(make_prices().reset_index(drop=True))).get_data_ranges() == []
    )
