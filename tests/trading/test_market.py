import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._pytree import tree_map

from cptrl import CPTPG, InputError, Preference
from cptrl.envs.trading_env import import_trading_env
from cptrl.trading import Market, embedded_file, library_env, read_prices


def create_market(closes, **settings):
    times = pd.date_range("2020-01-01", periods=len(closes))
    return Market(pd.DataFrame({"close": closes}, times), horizon=len(closes) - 1, **settings)


def run_episode(market, actions, start=0, device="cpu"):
    """Return the observations and rewards of one episode."""
    market, generator = market.to(device), torch.Generator(device)
    steps = [market.reset_at(torch.tensor([start], device=device))]
    for action in actions:
        steps.append(market.step(steps[-1].state, torch.tensor([action], device=device), generator))
    observations = torch.cat([step.observation for step in steps]).numpy(force=True)
    return observations, np.array([step.reward.item() for step in steps[1:]])


def test_holding_pays_the_fee_to_enter_and_to_leave(device):
    _, rewards = run_episode(
        create_market([100, 110, 99], positions=(1,), fee=0.01), [0, 0], device=device
    )
    assert np.exp(rewards) == pytest.approx([0.99 * 1.1, 0.9 * 0.99])


def test_a_position_drifts_until_its_target_changes():
    observations, rewards = run_episode(
        create_market([100, 120, 60], positions=(-1, 2), fee=0), [0, 0]
    )
    assert np.exp(rewards.cumsum()) == pytest.approx([0.8, 1.4])
    assert observations[1, -2:] == pytest.approx([-1, -1.2 / 0.8])


@pytest.mark.parametrize("position", [-1, 2])
def test_interest_accrues_on_what_is_borrowed(position):
    market = create_market([100] * 101, positions=(position,), fee=0, interest=0.001)
    assert math.exp(run_episode(market, [0] * 100)[1].sum()) == pytest.approx(
        2 - 1.001**100, rel=1e-5
    )


@pytest.mark.parametrize("crash", [50.2, 50, 10])
def test_liquidation_is_the_worst_outcome_and_is_final(crash):
    market = create_market([100, crash, 500, 900], positions=(2,), ruin_floor=0.01)
    observations, rewards = run_episode(market, [0, 0, 0])
    assert rewards == pytest.approx([math.log(0.01), 0, 0])
    assert not observations[2:, -2:].any()


@pytest.mark.parametrize("noise", [0.01, 0.15])
@pytest.mark.parametrize("interest", [0, 0.002])
def test_both_engines_have_the_same_accounting(make_prices, noise, interest, device):
    settings = {"positions": (-2, -0.5, 0, 1, 3), "fee": 0.003, "interest": interest}
    market = Market(make_prices(300, noise=noise), horizon=40, **settings)
    env, rng, liquidation_count = library_env(market), np.random.default_rng(0), 0
    for start in (0, 77, 150, 259):
        actions = rng.integers(5, size=20).repeat(2)
        observations, rewards = run_episode(market, actions, start, device)
        observation, _ = env.reset(options={"start": start})
        for time, action in enumerate(actions):
            assert observation == pytest.approx(observations[time], rel=1e-4, abs=1e-6)
            observation, reward, terminated, truncated, _ = env.step(action)
            assert reward == pytest.approx(rewards[time], rel=1e-4, abs=1e-6)
            assert truncated == (time == 39)
            if terminated:
                assert not rewards[time + 1 :].any()
                liquidation_count += 1
                break
    assert bool(liquidation_count) == (noise > 0.1)


def test_rewards_match_unpatched_gym_trading_env_without_interest(make_prices):
    prices, positions = make_prices(60), [-1, 0, 0.5, 2]
    actions = np.random.default_rng(1).integers(4, size=50)
    env = import_trading_env()(prices, positions, trading_fees=0.002, initial_position=0)
    env.reset()
    _, rewards = run_episode(Market(prices, positions=positions, fee=0.002, horizon=55), actions)
    assert rewards == pytest.approx([env.step(action)[1] for action in actions], abs=1e-6)


def test_later_bars_change_no_earlier_feature():
    prices = read_prices(embedded_file())[:600]
    changed = prices.copy()
    changed.iloc[400:] *= 3
    assert torch.equal(Market(prices).bar_data[:, :400], Market(changed).bar_data[:, :400])


def test_splits_are_chronological_and_episodes_stay_inside_them(make_prices):
    prices = make_prices(100)
    splits = Market(prices, horizon=5).split()
    assert pd.concat([split.prices for split in splits])["close"].equals(prices["close"])
    assert [len(split.prices) for split in splits] == [60, 20, 20]
    starts = splits[1].reset(1000, torch.Generator().manual_seed(0)).state.bar_index
    assert (starts.min(), starts.max() + 5) == (0, 19)


def test_too_few_bars_and_invalid_settings_are_rejected(make_prices):
    with pytest.raises(InputError, match="needs at least 645"):
        Market(make_prices(500), horizon=128).split()
    for settings in (
        {"fee": -0.1},
        {"fee": 0.5},
        {"positions": (1, 1)},
        {"horizon": 0},
        {"delay": 8, "horizon": 8},
        {"reference": "cash"},
        {"capital": 0},
        {"positions": (1,), "continuous": True},
    ):
        with pytest.raises(InputError, match="must"):
            Market(make_prices(), **settings)


def test_concatenated_states_step_as_their_parts_do(make_prices):
    market = Market(make_prices(100), horizon=3, delay=1, capital=100)
    generator, action = torch.Generator().manual_seed(0), torch.tensor([2, 0])
    older = market.step(market.reset(2, generator).state, action, generator).state
    parts = [older, market.reset(2, generator).state]
    combined = tree_map(lambda *tensors: torch.cat(tensors), *parts)
    for _ in range(2):  # the older episodes close in the second step
        steps = [market.step(part, action, generator) for part in parts]
        step = market.step(combined, action.repeat(2), generator)
        assert step.reward.tolist() == pytest.approx(torch.cat([x.reward for x in steps]).tolist())
        parts, combined = [x.state for x in steps], step.state


def test_spread_and_slippage_cost_as_a_fee_does():
    market = create_market([100, 100], positions=(1,), fee=0.001, spread=0.004, slippage=0.002)
    assert np.exp(run_episode(market, [0])[1]) == pytest.approx([0.995**2])


def test_a_delayed_order_fills_at_a_later_close(device):
    market = create_market([100, 110, 121, 242, 121], positions=(0, 1), fee=0, delay=2)
    observations, rewards = run_episode(market, [1, 0, 0, 1], device=device)
    assert np.exp(rewards) == pytest.approx([1, 1, 2, 1])
    assert observations[1, -2:].tolist() == [1, 0]


def test_continuous_positions_lie_between_the_minimum_and_maximum(device):
    market = create_market([100, 110, 121], positions=(-1, 2), continuous=True, fee=0)
    assert np.exp(run_episode(market, [[0.25], [7.0]], device=device)[1]) == pytest.approx(
        [1.025, 1.2]
    )


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"reference": 0.02}, math.log(1.1 / 1.02)),
        ({"reference": "holding"}, math.log(1.1 / 1.2)),
        ({"capital": 1000}, 100),
        ({"capital": 1000, "reference": 0.02}, 80),
        ({"capital": 1000, "reference": "holding"}, -100),
    ],
)
def test_rewards_add_up_to_the_outcome(settings, outcome, device):
    market = create_market([100, 90, 120], positions=(0.5,), fee=0, **settings)
    assert run_episode(market, [0, 0], device=device)[1].sum() == pytest.approx(outcome, rel=1e-5)


def test_no_episode_crosses_an_asset_boundary(make_prices, device):
    first, short, last = (Market(make_prices(bars), horizon=5) for bars in (8, 3, 7))
    market = first.concatenate_assets([short, last]).to(device)
    starts = market.reset(200, torch.Generator(device).manual_seed(0)).state.bar_index
    assert starts.unique().tolist() == [0, 1, 2, 11, 12]


def test_the_default_horizon_follows_the_bars(make_prices):
    sources = (embedded_file("btc"), embedded_file("sp500"), make_prices(500))
    assert [Market(source).horizon for source in sources] == [128, 21, 10]


@pytest.mark.parametrize("horizon", [None, 2])
def test_a_preference_in_money_needs_a_capital_at_any_horizon(horizon):
    in_dollars, closes = Preference(unit="USD"), [100, 110, 99, 104]
    with pytest.raises(InputError, match="amounts in 'USD'"):
        CPTPG(create_market(closes), in_dollars, horizon=horizon)
    agent = CPTPG(create_market(closes, capital=1000), in_dollars, horizon=horizon)
    assert agent.env.horizon == (horizon or 3)
