from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers.vector import TransformReward
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import cptrl
from cptrl import FiniteMDP, InputError, Preference, tabular
from cptrl.envs import problems
from cptrl.tabular import QLearning
from cptrl.utility import Entropic, Logarithmic, LogProspect, Prospect


class Cubic(nn.Module):
    def forward(self, z):
        return z + z**3


def make_cyclic_mdp(scale=1.0):
    """Action 0 is riskless, and action 2 is unavailable in state 0."""
    rng = np.random.default_rng(1)
    probabilities = rng.dirichlet([4, 4, 4], (4, 3))
    probabilities[:, 0], probabilities[0, 2] = (1, 0, 0), 0
    rewards = scale * rng.normal(size=probabilities.shape)
    return FiniteMDP(
        probabilities, rng.integers(4, size=probabilities.shape), rewards, [0.25] * 4, 0.8
    )


@pytest.mark.parametrize(
    ("preference", "scale", "acceptance"),
    [
        (Preference(Prospect(0.5, 0.5, 2)), 1e-3, 0),
        (Preference(Prospect(1.5, 0.5, 0.1)), 1, 0),
        (Preference(Prospect(1.8, 1.8, 2)), 1e3, 0),
        (Preference(LogProspect(), reference=0.2), 1, -0.3),
        (Preference(Entropic(1)), 1, 0),
        (Preference(Logarithmic(0.5)), 1, 0),
        (Preference(Cubic()), 1, 0),
        (Preference.tversky_kahneman(reference=0.2), 1, 0.1),
        (Preference.cvar(0.4), 1, 0),
    ],
)
def test_q_converges_to_the_solution(preference, scale, acceptance, device):
    mdp = make_cyclic_mdp(scale)
    agent = QLearning(mdp, preference, device=device, acceptance=acceptance).learn(400_000)
    expected = tabular.solve(mdp, preference, acceptance).q
    torch.testing.assert_close(agent.q.cpu(), expected, rtol=0, atol=0.1 * scale)
    assert agent.visits.sum() == agent.num_timesteps
    assert agent.visits[0, 2] == 0


@pytest.mark.parametrize("exponent", [0.3, 2.5])
def test_riskless_rows_neither_cycle_nor_stall(exponent):
    mdp = FiniteMDP.from_outcomes([[[(1, 1, 1)]], [[(1, 0, -3)]]], discount=0.5)
    agent = QLearning(mdp, Preference(Prospect(exponent, exponent)), copies=50).learn(100_000)
    assert agent.q.flatten().tolist() == pytest.approx([-2 / 3, -10 / 3], abs=1e-3)


def test_learning_rate_decays_only_for_stochastic_pairs():
    """A decaying rate would not converge in state 0, and a rate of 1 gives the others the mean."""
    riskless, by_reward, by_state = (
        [(1, 0, -1)],
        [(0.5, 3, 0), (0.5, 3, 2)],
        [(0.5, 0, 0), (0.5, 3, 0)],
    )
    mdp = FiniteMDP.from_outcomes([[riskless], [by_reward], [by_state], {}], [0, 0.5, 0.5, 0], 0.8)
    q = QLearning(mdp, Preference(Prospect(1, 1, 9)), copies=1).learn(2000).q.flatten()
    assert float(q[0]) == pytest.approx(-5, abs=1e-9)
    assert q[1:3].tolist() == pytest.approx([0.2, -3.6], abs=0.25)


def test_planners_and_learners_agree_under_entropic_utility():
    bets = [[(1, 0, 0.2)], [(0.5, 1, 2), (0.5, 0, -1)]], [[(1, 0, 0)], [(0.7, 1, 1), (0.3, 0, -2)]]
    mdp, preference = FiniteMDP.from_outcomes(bets, horizon=3), Preference.entropic(0.2)
    nested, best = tabular.solve(mdp, preference), tabular.optimal_plan(mdp, preference).value
    assert preference.utilities(nested.values[0, 0]).item() == pytest.approx(best, abs=1e-12)
    learner = QLearning(mdp, preference).learn(400_000)
    assert learner.q[0, 0].tolist() == pytest.approx(nested.q[0, 0].tolist(), abs=0.05)
    for agent in learner, cptrl.CPTPG(mdp, preference).learn(200_000):
        assert tabular.exact_value(mdp, agent, preference).item() == pytest.approx(best, abs=0.02)


class AlternatingEnv(gymnasium.Env):
    """Two alternating states. The second has reward 1, and the first masks action 4."""

    observation_space, action_space = (
        Tuple([Discrete(1), Discrete(2, start=5)]),
        Discrete(2, start=3),
    )

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return (0, 5), {"action_mask": np.array([1, 0])}

    def step(self, action):
        assert self.state or action == 3
        reward, self.state = self.state, 1 - self.state
        return (0, 5 + self.state), reward, False, False, {"action_mask": np.array([1, self.state])}


def make_time_limited_env():
    return TimeLimit(AlternatingEnv(), 3)


def make_vector_env(mode):
    return TransformReward(
        SyncVectorEnv([make_time_limited_env] * 8, autoreset_mode=mode), lambda reward: reward
    )


@pytest.mark.parametrize(
    "env",
    [AlternatingEnv, make_time_limited_env, *(partial(make_vector_env, x) for x in AutoresetMode)],
)
@pytest.mark.parametrize("preference", [Preference(), Preference.cvar(0.5)])
def test_a_time_limit_is_not_a_terminal_state(env, preference):
    agent = QLearning(env, preference, horizon=3, discount=0.5).learn(3000)
    assert agent.q.flatten().tolist() == pytest.approx([2 / 3, -np.inf, 4 / 3, 4 / 3], abs=0.02)
    assert agent.predict((0, 5))[0] == 3


def test_a_finite_horizon_is_terminal():
    agent = QLearning(make_time_limited_env, Preference(), discount=1, finite_horizon=True).learn(
        600
    )
    assert agent.q[[0, 1, 2], [0, 1, 0], 0].tolist() == pytest.approx([1, 1, 0], abs=0.01)


@pytest.mark.parametrize("preference", [Preference.entropic(0.3), Preference.tversky_kahneman()])
def test_a_softmax_agent_logs_saves_loads_and_resumes(preference, tmp_path, device):
    mdp = problems.ride_sharing()
    agent = QLearning(mdp, preference, 0, device, tmp_path, beta=0.5).learn(3000)
    events = EventAccumulator(str(tmp_path / "QLearning_1")).Reload()
    assert events.Scalars("train/start_value")[-1].step == agent.num_timesteps
    agent.save(tmp_path / "agent")
    loaded = cptrl.load(tmp_path / "agent", device=device)
    softmax = (0.5 * agent.q).softmax(-1).numpy(force=True)
    assert loaded.distribution(np.arange(25))[0] == pytest.approx(softmax, abs=1e-6)
    assert cptrl.evaluate(loaded, mdp, 99).cpt_value == cptrl.evaluate(agent, mdp, 99).cpt_value
    resumed = cptrl.load(tmp_path / "agent", mdp).learn(9000, callback=lambda agent: np.False_)
    assert agent.num_timesteps < resumed.visits.sum() == resumed.num_timesteps < 4000


def test_the_logged_return_includes_the_steps_left_in_an_absorbing_state():
    mdp = FiniteMDP.from_outcomes([[[(1, 1, 5)]], [[(1, 1, 1)]]], discount=0.5)
    agent = QLearning(mdp, Preference(), horizon=4).learn(400)
    assert agent.metrics["rollout/ep_rew_mean"] == pytest.approx(5 + 0.5 + 0.25 + 0.125)


def test_simulated_steps_follow_the_policy_and_rebuild_the_mdp():
    mdp, preference = problems.ride_sharing(), Preference(Prospect())
    solution = tabular.solve(mdp, preference)
    steps = tabular.simulate(mdp, solution, 50_000, beta=0.2)
    rides = steps[steps.time == 0].groupby("state").action.mean()
    assert rides.tolist() == pytest.approx(solution.policy(0.2)[:4, 1].tolist(), abs=0.02)
    assert steps.terminated.sum() == 50_000
    rebuilt = tabular.solve(FiniteMDP.from_transitions(steps, discount=0.95), preference)
    torch.testing.assert_close(rebuilt.q[:4], solution.q[:4], rtol=0, atol=0.15)


def test_a_gymnasium_environment_is_simulated_under_its_masks():
    steps = tabular.simulate(make_time_limited_env, np.full((2, 2), 0.5), 100)
    assert steps.state.tolist() == [0, 1, 0] * 100
    assert steps.groupby("state").action.max().tolist() == [0, 1]
    assert not steps.terminated.any()


def make_wrapped_grid():
    return gymnasium.Wrapper(gymnasium.make("cptrl/GridWorld-v0"))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "discrete observations"),
        ("Pendulum-v1", {}, "Discrete actions"),
        ("FrozenLake-v1", {"epsilon": 2}, "epsilon"),
        (make_wrapped_grid(), {}, "without Gymnasium wrappers"),
        (make_wrapped_grid, {}, "without Gymnasium wrappers"),
        (gymnasium.vector.SyncVectorEnv([make_wrapped_grid]), {}, "without Gymnasium wrappers"),
        (
            TransformReward(gymnasium.vector.SyncVectorEnv([make_wrapped_grid]), abs),
            {},
            "without Gym",
        ),
        (make_cyclic_mdp(1e4), {}, "overflows"),
    ],
)
def test_invalid_input_raises(env, options, message):
    with pytest.raises(InputError, match=message):
        QLearning(env, Preference.entropic(1), **options).learn(1000)


def test_a_wrapped_discounted_mdp_in_a_subprocess_raises():
    discounted = gymnasium.make_vec("cptrl/RideSharing-v0", 1, "async")
    with closing(discounted), pytest.raises(InputError, match="without Gymnasium wrappers"):
        QLearning(discounted, Preference())
    with closing(gymnasium.make_vec("cptrl/OneChoice-v0", 1, "async")) as plain:
        assert QLearning(plain, Preference()).learn(20).q[0, 0] == pytest.approx(1)


def test_a_table_of_probabilities_takes_no_beta():
    mdp = FiniteMDP.from_outcomes([[[(1, 1, 5)]], [[(1, 1, 1)]]], discount=0.5)
    with pytest.raises(cptrl.InputError, match="beta applies to"):
        cptrl.tabular.simulate(mdp, [[1.0], [1.0]], beta=2)


def test_a_policy_with_only_masked_actions_raises():
    with pytest.raises(InputError, match="In state 0 the policy allows no available action"):
        tabular.simulate(make_time_limited_env, [[0, 1], [0, 1]])


class VaryingMaskEnv(AlternatingEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"action_mask": np.array([1, 1])}

    def step(self, action):
        return super().step(3)


def test_a_mask_that_varies_within_a_state_raises():
    with pytest.raises(InputError, match="state 0 has had two"):
        QLearning(VaryingMaskEnv, Preference(), horizon=3).learn(10)
    with pytest.raises(InputError, match="state 0 has had two"):
        tabular.simulate(VaryingMaskEnv, np.full((2, 2), 0.5), 2, horizon=3)
