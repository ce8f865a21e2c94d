"""Each defect is reproduced in gym-trading-env, then checked in `RepairedTradingEnv`."""

import math
import subprocess
import sys

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import TimeLimit, TransformReward
from gymnasium.wrappers import vector as vector_wrappers

from cptrl.envs.from_gymnasium import as_batched
from cptrl.envs.trading_env import RepairedTradingEnv, import_trading_env
from cptrl.errors import InputError

TradingEnv = import_trading_env()
WALK = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, 400).cumsum())
CRASH = [100, 90, 40, 40, 40]


def make_dataframe(closes, **features):
    times = pd.date_range("2020-01-01", periods=len(closes), freq="h")
    return pd.DataFrame({"close": np.array(closes, dtype=float), **features}, index=times)


def make_library_env(closes, positions=(0, 1), **settings):
    frame = closes if isinstance(closes, pd.DataFrame) else make_dataframe(closes)
    return TradingEnv(frame, positions=list(positions), **settings)


def make_repaired_env(*arguments, **settings):
    return RepairedTradingEnv(make_library_env(*arguments, **settings))


def collect_rewards(env, actions, **reset):
    """Apply `actions` until the episode ends, repeating the last."""
    env.reset(**reset)
    rewards, done = [], False
    while not done:
        _, reward, terminated, truncated, _ = env.step(actions[min(len(rewards), len(actions) - 1)])
        rewards.append(reward)
        done = terminated or truncated
    return rewards


def compute_wealth(env, actions, **reset):
    return 1000 * np.exp(np.cumsum(collect_rewards(env, actions, **reset)))


def compute_batch_returns(env, episodes=2):
    generator, returns = torch.Generator(), 0
    step = env.reset(episodes, generator)
    for _ in range(env.horizon):
        step = env.step(step.state, torch.zeros(episodes, dtype=torch.int64), generator)
        returns += step.reward
    return returns.tolist()


def test_matches_library_without_interest_or_liquidation():
    frame = make_dataframe(WALK[:40], feature_row=np.arange(40))
    settings = {"trading_fees": 0.001, "windows": 3, "initial_position": 0}
    library_env, repaired_env = (
        make(frame, (-1, 0, 0.5, 2), **settings) for make in (make_library_env, make_repaired_env)
    )
    np.testing.assert_equal(repaired_env.reset(), library_env.reset())
    for action in np.random.default_rng(0).integers(4, size=36):
        (actual, *rest), (expected, *expected_rest) = (
            repaired_env.step(action),
            library_env.step(action),
        )
        assert (actual.tolist(), rest) == (expected.tolist(), expected_rest)


def test_opening_and_closing_fees_are_charged():
    without_fees = make_library_env([100, 110, 121], [1], trading_fees=0.01)
    assert compute_wealth(without_fees, [0]) == pytest.approx([1100, 1210])
    # 1000 buys 9.9 units, whose sale at 121 brings 99% of 1197.9.
    with_fees = make_repaired_env([100, 110, 121], [1], trading_fees=0.01)
    assert compute_wealth(with_fees, [0]) == pytest.approx([1089, 1185.921])
    assert with_fees.reset()[0].tolist() == [0, 0]
    assert with_fees.unwrapped.positions == [1]


def test_closing_a_short_charges_a_fee():
    units = 10 / 1.01
    cash = 1000 + units * 100 * 0.99
    env = make_repaired_env([100, 80], [-1], trading_fees=0.01)
    assert compute_wealth(env, [0]) == pytest.approx([cash - units * 80 / 0.99])


@pytest.mark.parametrize("position", [-1, 2])
def test_interest_accrues(position):
    settings = {"closes": [100] * 101, "positions": [position], "borrow_interest_rate": 0.001}
    assert compute_wealth(make_library_env(**settings), [0])[-1] == pytest.approx(999)
    assert compute_wealth(make_repaired_env(**settings), [0]) == pytest.approx(
        2000 - 1000 * 1.001 ** np.r_[1:101]
    )


def test_interest_on_a_short_is_owed_at_the_new_price():
    env = make_repaired_env([100, 120, 120], [-1, 0], borrow_interest_rate=0.01)
    assert compute_wealth(env, [0, 1]) == pytest.approx([2000 - 10.1 * 120] * 2)


@pytest.mark.parametrize("bottom", [40, 50, 50.4], ids=["in debt", "at zero", "below the floor"])
def test_liquidation_is_the_worst_outcome(bottom):
    assert collect_rewards(make_library_env(CRASH, [2]), [0]) == pytest.approx([math.log(0.8), 0])
    env = make_repaired_env([100, 90, bottom, 100], [2])
    assert compute_wealth(env, [0]) == pytest.approx([800, 10], rel=1e-14)
    env.reset()
    env.step(0)
    observation, _, terminated, _, info = env.step(0)
    assert terminated
    assert info["portfolio_valuation"] == 10
    assert np.isfinite(observation).all()


def test_the_closing_fee_cannot_take_wealth_below_the_floor():
    env = RepairedTradingEnv(make_library_env([100, 58], [1], trading_fees=0.1), ruin_floor=0.5)
    assert compute_wealth(env, [0]) == pytest.approx([500])


def compute_profit(history):
    return history["portfolio_valuation", -1] - history["portfolio_valuation", -2]


def test_liquidation_is_penalized_under_custom_reward():
    assert collect_rewards(
        make_repaired_env(CRASH, [2], reward_function=compute_profit), [0]
    ) == pytest.approx([-200, -790])
    clipped = make_repaired_env(
        CRASH, [2], reward_function=lambda history: max(compute_profit(history), -0.01)
    )
    assert sum(collect_rewards(clipped, [0])) == pytest.approx(math.log(0.01))
    with pytest.raises(InputError, match="returned 0 at liquidation"):
        collect_rewards(
            make_repaired_env(
                CRASH, [2], reward_function=lambda history: max(compute_profit(history), 0)
            ),
            [0],
        )


@pytest.mark.parametrize("index", [pd.DatetimeIndex, lambda times: times.astype(str)])
def test_a_newest_first_table_is_sorted(index):
    frame = make_dataframe([100, 110, 121])[::-1]
    frame.index = index(frame.index)
    assert compute_wealth(make_library_env(frame, [1]), [0])[-1] < 1000
    assert compute_wealth(make_repaired_env(frame, [1]), [0]) == pytest.approx([1100, 1210])


def add_change_feature(frame):
    return frame.assign(feature_change=frame.close.pct_change()).dropna()


def add_trend_feature(frame):
    return frame.assign(feature_trend=frame.close / frame.close.rolling(24).mean()).dropna()


@pytest.mark.parametrize("add_feature", [add_change_feature, add_trend_feature])
def test_features_computed_newest_first_raise(add_feature):
    with pytest.raises(InputError, match="gives away the next price"):
        make_repaired_env(add_feature(make_dataframe(WALK)[::-1]))
    causal_frame = add_feature(make_dataframe(WALK))
    with pytest.warns(UserWarning, match="has been sorted"):
        env = make_repaired_env(causal_frame[::-1])
    assert env.reset()[0].tolist() == pytest.approx([causal_frame.iloc[0, 1], 0, 0])


def test_seed_determines_start_without_using_global_rng():
    library_env, repaired_env = (
        make(WALK, max_episode_duration=5) for make in (make_library_env, make_repaired_env)
    )
    assert len({library_env.reset(seed=1)[1]["idx"] for _ in range(8)}) > 1
    before = np.random.get_state()
    first, repeated = (
        [repaired_env.reset(seed=seed)[1]["idx"] for seed in (1, None, None)] for _ in "12"
    )
    assert first == repeated
    assert len(set(first)) == 3
    np.testing.assert_equal(np.random.get_state(), before)


def test_the_duration_is_the_number_of_steps():
    assert len(collect_rewards(make_library_env(WALK, max_episode_duration=5), [0])) == 4
    assert len(collect_rewards(make_library_env(WALK, max_episode_duration=np.int64(5)), [0])) > 5
    for duration in (1, 5, np.int64(5), 399):
        assert (
            len(collect_rewards(make_repaired_env(WALK, max_episode_duration=duration), [0]))
            == duration
        )


def test_every_start_is_possible_including_the_last():
    env = make_repaired_env(WALK[:8], [1], windows=2, max_episode_duration=4)
    assert {env.reset(seed=seed)[1]["idx"] for seed in range(30)} == {1, 2, 3}
    assert compute_wealth(env, [0], options={"start": 3}) == pytest.approx(
        1000 * WALK[4:8] / WALK[3]
    )
    with pytest.raises(InputError, match="start must be a whole number from 1 to 3"):
        env.reset(options={"start": 4})


def test_windows_hold_positions_from_this_episode_only():
    for make, has_stale_positions in ((make_library_env, True), (make_repaired_env, False)):
        env = make(WALK[:20], [1], windows=4, max_episode_duration=8)
        earlier = [(collect_rewards(env, [0]), env.reset()[0][:-1].any())[1] for _ in range(30)]
        assert any(earlier) == has_stale_positions


def test_observations_are_copies():
    for make, overwritten in ((make_library_env, True), (make_repaired_env, False)):
        env = make(WALK)
        env.reset()
        first_observation = env.step(1)[0]
        env.reset()
        env.step(0)
        assert (first_observation[0] == 0) == overwritten


def test_prints_nothing_keeps_metrics_and_allocates_one_episode(capsys):
    env = make_repaired_env(WALK, max_episode_duration=5)
    env.unwrapped.add_metric("rows", len)
    collect_rewards(env, [1])
    assert capsys.readouterr().out == ""
    assert env.unwrapped.get_metrics()["rows"] == env.unwrapped.historical_info.height == 6


def test_the_users_functions_and_subclass_see_rows_of_the_whole_table():
    class RecordingEnv(TradingEnv):
        def reset(self, **arguments):
            result = super().reset(**arguments)
            self.initial_state = self._idx, len(self.df)
            return result

    row = [lambda history: history["idx", -1]]
    env = RepairedTradingEnv(RecordingEnv(make_dataframe(WALK), dynamic_feature_functions=row))
    assert [*env.reset(options={"start": 70})[0], *env.step(0)[0]] == [70, 71]
    assert env.unwrapped.initial_state == (70, 400)


@pytest.mark.parametrize(
    "preprocess", [add_change_feature, lambda frame: add_change_feature(frame[::-1])]
)
def test_many_datasets_are_sorted_before_their_features_and_chosen_by_seed(tmp_path, preprocess):
    make_dataframe([1, 2, 4, 8])[::-1].to_pickle(tmp_path / "doubling.pkl")
    make_dataframe([1, 3, 9, 27, 81])[::-1].to_pickle(tmp_path / "tripling.pkl")
    settings = {"dataset_dir": str(tmp_path / "*.pkl"), "preprocess": preprocess, "positions": [1]}
    env = as_batched(gymnasium.make("MultiDatasetTradingEnv", **settings))
    assert env.horizon == 3
    first = compute_batch_returns(env, 8)
    assert first == compute_batch_returns(env, 8)
    assert set(np.exp(first).round(9)) == {4, 27}
    assert set(env.reset(8, torch.Generator()).observation[:, 0].tolist()) == {1, 2}


def make_crash_env():
    return make_library_env(CRASH, [2])


def double_rewards(env):
    return TransformReward(env, lambda reward: 2 * reward)


@pytest.mark.parametrize(
    ("make_source", "scale"),
    [
        (lambda: make_crash_env, 1),
        (make_crash_env, 1),
        (lambda: gymnasium.make("TradingEnv", df=make_dataframe(CRASH), positions=[2]), 1),
        (lambda: double_rewards(TimeLimit(make_crash_env(), 99)), 2),
        (lambda: RepairedTradingEnv(make_crash_env(), ruin_floor=0.001), 1.5),
        (lambda: SyncVectorEnv([make_crash_env] * 2), 1),
        (
            lambda: vector_wrappers.TransformReward(
                SyncVectorEnv([make_crash_env] * 2), lambda r: 2 * r
            ),
            2,
        ),
        (lambda: AsyncVectorEnv([lambda: RepairedTradingEnv(make_crash_env())] * 2), 1),
    ],
)
def test_every_source_type_is_repaired(make_source, scale):
    env = as_batched(make_source())
    assert env.horizon == 4
    assert compute_batch_returns(env) == pytest.approx([scale * math.log(0.01)] * 2)


@pytest.mark.parametrize(
    "make_source", [lambda env: env, lambda env: SyncVectorEnv([lambda: env] * 2)]
)
def test_user_env_is_not_mutated(make_source):
    user_env = double_rewards(make_library_env(WALK, max_episode_duration=5))
    assert as_batched(make_source(user_env)).horizon == 5
    assert user_env.env is user_env.unwrapped
    assert len(collect_rewards(user_env, [0])) == 4


@pytest.mark.parametrize(("limit", "horizon"), [(3, None), (99, 3)])
def test_truncated_episode_pays_closing_fee(limit, horizon):
    env = as_batched(
        TimeLimit(make_library_env([100] * 20, [1], trading_fees=0.01), limit), horizon
    )
    assert env.horizon == 3
    assert compute_batch_returns(env) == pytest.approx([2 * math.log(0.99)] * 2)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: as_batched(AsyncVectorEnv([make_crash_env])), r"RepairedTradingEnv\(TradingEnv"),
        (
            lambda: as_batched(AsyncVectorEnv([lambda: make_repaired_env(WALK)]), 3),
            "max_episode_duration",
        ),
        (lambda: RepairedTradingEnv(gymnasium.make("CartPole-v1")), "must be a TradingEnv"),
        (lambda: RepairedTradingEnv(make_repaired_env(WALK)), "not yet repaired"),
        (lambda: RepairedTradingEnv(make_crash_env(), ruin_floor=0), "ruin_floor"),
        (lambda: make_repaired_env(WALK, max_episode_duration=400), "needs 401 rows"),
        (lambda: make_repaired_env(WALK, max_episode_duration=2.5), "max_episode_duration"),
        (lambda: make_repaired_env([100, 0, 100]), "positive"),
        (
            lambda: make_repaired_env(make_dataframe([1, 2], feature_x=[np.nan, 1])),
            "feature_x has missing",
        ),
    ],
)
def test_invalid_input_raises(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()


FILTER_SCRIPT = """
import sys, warnings
import gym_trading_env, gymnasium, pandas as pd
from cptrl.envs.from_gymnasium import as_batched
from cptrl.envs.trading_env import import_trading_env

def make():
    return gymnasium.make("TradingEnv", df=pd.DataFrame({"close": [1.0, 2.0]}))

for use in (make, import_trading_env, lambda: as_batched(make), lambda: as_batched(make())):
    sys.modules.pop("gym_trading_env.environments", None)
    with warnings.catch_warnings():
        before = list(warnings.filters)
        use()
        print(warnings.filters == before)

warnings.simplefilter("error")
as_batched(make)
print(warnings.filters[0][0])
"""


def test_library_warning_filter_is_removed_and_user_filter_is_kept():
    run = subprocess.run([sys.executable, "-c", FILTER_SCRIPT], capture_output=True, text=True)
    assert run.stdout.split() == ["False", "True", "True", "True", "error"], run.stderr
