from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import cptrl
from cptrl.envs import problems
from cptrl.envs.trading_env import RepairedTradingEnv, import_trading_env
from cptrl.tabular import exact_value

TK = cptrl.Preference.tversky_kahneman()


def evaluate_lottery(rewards, probabilities, episodes, seed=0, as_mdp=False, **options):
    """Evaluate a one-step lottery. Unless `as_mdp`, its reward table is hidden from `evaluate`."""
    outcomes = [(p, 0, reward) for p, reward in zip(probabilities, rewards, strict=True)]
    env = mdp = cptrl.FiniteMDP.from_outcomes([[outcomes]], horizon=1)
    if not as_mdp:
        names = ("observation_space", "action_space", "horizon", "reset", "step")
        env = SimpleNamespace(**{name: getattr(mdp, name) for name in names})
    agent = cptrl.CPTPG(mdp, TK, "tabular", device="cpu")
    return cptrl.evaluate(agent, env, episodes, seed=seed, **options)


def test_interval_coverage_and_width_against_the_exact_value():
    mdp = problems.house_money()
    agent = cptrl.CPTPG(mdp, TK, "mlp")
    exact = exact_value(mdp, agent, TK).item()
    results = [cptrl.evaluate(agent, mdp, 400, seed=seed) for seed in range(40)]
    intervals = np.array([result.interval for result in results])
    assert np.mean((intervals[:, 0] < exact) & (exact < intervals[:, 1])) >= 0.9
    assert np.diff(intervals).mean() < 2 * 3.92 * np.std([x.cpt_value for x in results])


def test_constant_returns_give_an_open_interval_with_a_reason():
    result = evaluate_lottery([1, -60], [1 - 1e-9, 1e-9], 200)
    assert result.interval == (-np.inf, np.inf)
    assert "all returns equal 1" in result.open_reason
    assert result.open_reason in repr(result)


@pytest.mark.parametrize("options", [{"as_mdp": True}, {"return_bounds": (-60, 1)}])
@pytest.mark.parametrize("rewards", [(1, 1, -60), (1, -1, -60)])
def test_known_bounds_cover_a_loss_that_was_never_sampled(rewards, options):
    probabilities = [0.4975, 0.4975, 0.005]
    results = (evaluate_lottery(rewards, probabilities, 200, x, **options) for x in range(50))
    result = next(x for x in results if x.returns.min() > -60)
    low, high = result.interval
    assert -10 < low < TK.value(rewards, probabilities) < high <= 1
    assert result.open_reason is None


@pytest.mark.parametrize("bounds", [(0, 1), (1, -1), (np.nan, 1), 3, (1, 2, 3)])
def test_invalid_return_bounds_raise(bounds):
    with pytest.raises(cptrl.InputError, match="return_bounds"):
        evaluate_lottery([1, -1], [0.5, 0.5], 50, return_bounds=bounds)


@pytest.mark.parametrize("vectorize", [False, True])
def test_gym_trading_env_windows_are_not_independent(vectorize, make_prices):
    def make_env():
        env = import_trading_env()(make_prices(101), max_episode_duration=4, verbose=0)
        return RepairedTradingEnv(env)

    env = RecordEpisodeStatistics(SyncVectorEnv([make_env] * 2)) if vectorize else make_env
    result = cptrl.evaluate(cptrl.CPTPG(env, TK, "mlp"), env, 20)
    assert result.sampling_model.independent_count == 25


def test_each_episode_is_complete_and_counted_once():
    result = cptrl.evaluate(cptrl.CPTPG("CartPole-v1", TK), "CartPole-v1", 150)
    assert len(result.returns) == 150
    assert np.array_equal(result.returns, result.lengths)
    assert result.quantiles[0.5] == np.median(result.returns)
    assert result.returns.mean() == pytest.approx(22, abs=4)  # that of a uniform policy
