import gymnasium
import numpy as np
import pytest
import torch
from scipy.optimize import brentq, linprog
from scipy.special import expit, logit, logsumexp
from scipy.stats import expectile
from torch import nn

from cptrl import FiniteMDP, InputError, Preference, tabular
from cptrl.envs import problems
from cptrl.utility import Entropic, Linear, LogProspect, Prospect
from cptrl.weighting import Prelec

Y, P = np.array([2.0, -3, 0.5, 6, -1]), np.array([0.2, 0.15, 0.3, 0.1, 0.25])


class Cubic(nn.Module):
    def forward(self, z):
        return z + z**3


@pytest.mark.parametrize(
    ("preference", "expected"),
    [
        (Preference(), P @ Y),
        (Preference(reference=0.5), P @ Y - 0.5),
        (Preference(Prospect(1, 1, 3)), expectile(Y, 1 / 4, weights=P)),
        *[(Preference.entropic(k), -logsumexp(-k * Y, b=P) / k) for k in (0.7, -2, 200)],
        (Preference.cvar(0.25), (-3 * 0.15 - 0.1) / 0.25),
        (Preference.var(0.3), -1),
        (Preference.var(0.4), -1),
    ],
)
def test_closed_forms(preference, expected, device):
    value = tabular.shortfall(preference, torch.tensor(Y, device=device), P)
    assert value.item() == pytest.approx(expected, abs=1e-10)


def test_a_common_exponent_distorts_probabilities():
    exponents = np.array([0.3, 0.9, 1.4, 3])
    preference = Preference(Prospect(exponents[:, None], exponents[:, None], 2))
    expected = -1 + 5 * expit((logit(0.3) - np.log(2)) / exponents)
    assert tabular.shortfall(preference, [4, -1], [0.3, 0.7]).numpy() == pytest.approx(expected)


@pytest.mark.parametrize("acceptance", [-0.7, 0, 0.4])
@pytest.mark.parametrize("utility", [Cubic(), Prospect(0.5, 1.5), LogProspect(), Entropic(0.5)])
def test_the_shortfall_is_the_root_of_the_cpt_value(utility, acceptance):
    preference = Preference(utility, Prelec(0.6), Prelec(0.8), reference=0.3)
    root = brentq(lambda m: preference.value(Y - m, P).item() - acceptance, -20, 20, xtol=1e-13)
    assert tabular.shortfall(preference, Y, P, acceptance).item() == pytest.approx(root, abs=1e-10)


def test_the_grid_worlds_agents_have_their_recorded_values(device):
    mdp = problems.grid_world().to(device)
    values = [(tabular.solve(mdp, x).values @ mdp.start).item() for x in problems.grid_agents()]
    assert values == pytest.approx([13.8241, 8.4085, 7.1473, -4.0258, -12.3600], abs=5e-5)


def test_ride_sharing_has_its_recorded_policies():
    solution = tabular.solve(
        problems.ride_sharing(), Preference(Prospect(1, [[0.5], [1], [1.5]], 1))
    )
    expected = [
        (0.7997, 0.5971, 0.2625, 0.0405),
        (0.8223, 0.6387, 0.2821, 0.0361),
        (0.8568, 0.7168, 0.3049, 0.0316),
    ]
    assert solution.policy(beta=1)[:, :4, 1].numpy() == pytest.approx(np.array(expected), abs=5e-5)
    assert (solution.policy(beta=0)[:, 20:24, 0] == 0).all()


@pytest.mark.parametrize("discount", [0.99, 1])
@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi"])
def test_the_neutral_case_matches_linear_programming(name, discount):
    env = gymnasium.make(next(key for key in gymnasium.registry if key.startswith(name))).unwrapped
    states, actions = env.observation_space.n, env.action_space.n
    rows, rewards = np.repeat(-np.eye(states), actions, 0), np.zeros(states * actions)
    for state, action in np.ndindex(states, actions):
        for p, next_state, reward, terminated in env.P[state][action]:
            rows[state * actions + action, next_state] += p * discount * (not terminated)
            rewards[state * actions + action] += p * reward
    expected = linprog(
        np.ones(states), rows, -rewards, bounds=(None, None) if name == "Taxi" else (0, 1)
    ).x
    mdp = FiniteMDP.from_gymnasium(env, discount)
    compared = (mdp.start > 0 if name == "Taxi" else ~mdp.terminal).numpy()
    values = tabular.solve(mdp, Preference()).values.numpy()
    assert values[compared] == pytest.approx(expected[compared], abs=1e-7)


@pytest.mark.parametrize("seed", range(12))
def test_q_solves_the_equation_under_any_preference(seed):
    finite_horizon_mdp, preference = problems.random_problem(seed)
    mdp = FiniteMDP(
        finite_horizon_mdp.probabilities,
        finite_horizon_mdp.next_states,
        finite_horizon_mdp.rewards,
        discount=0.99,
    )
    solution, tolerance = tabular.solve(mdp, preference), 1e-8 * mdp.rewards.abs().max()
    errors = mdp.rewards + 0.99 * solution.values[mdp.next_states] - solution.q[..., None]
    assert (preference.rank(errors + tolerance, mdp.probabilities).value() > 0).all()
    assert (preference.rank(errors - tolerance, mdp.probabilities).value() < 0).all()


@pytest.mark.parametrize("side", [3, 24])  # a dense solve, and a sparse one
def test_a_batch_matches_its_members_and_a_warm_start_saves_iterations(side, device):
    cells = np.random.default_rng(0).choice([*"XGg..."], (side, side))
    mdp = problems.grid_world(cells, start_anywhere=True).to(device)

    def solve_for(exponent, **options):
        return tabular.solve(mdp, Preference(Prospect(exponent), Prelec(exponent)), **options)

    batch, member = solve_for([[[0.6]], [[1.3]]]), solve_for(1.3)
    torch.testing.assert_close(batch.q[1, 0], member.q)
    assert solve_for(1.301, warm_start=member.values).iterations < member.iterations


@pytest.mark.parametrize(
    "preference", [Preference(Prospect(0.5, 1.5)), Preference.tversky_kahneman()]
)
def test_influence_is_the_derivative_of_q_in_its_outcomes(preference):
    probabilities = np.array([[P, [0.5, 0.5, 0, 0, 0]]])
    rewards = np.array([[Y, [1, 1, 7, 8, 9]]])
    mdp = FiniteMDP(probabilities, np.zeros_like(probabilities), rewards, horizon=1)
    risky, riskless = tabular.solve(mdp, preference).influence()[0, 0].numpy()
    up, down = (tabular.shortfall(preference, Y + x * np.eye(5), P) for x in (1e-6, -1e-6))
    assert risky == pytest.approx((up - down).numpy() / 2e-6, abs=1e-7)
    assert (riskless[:2].sum(), *riskless[2:]) == pytest.approx((1, 0, 0, 0))


def test_a_zero_reward_cycle_has_the_value_of_its_exit():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 0)], [(0.5, 1, 3), (0.5, 1, 1)]], []])
    values = tabular.solve(mdp, Preference(), warm_start=[9, 0]).values
    assert values.tolist() == pytest.approx([2, 0])


@pytest.mark.parametrize(("cost", "expected"), [(10, 0), (3, 2)])
def test_a_zero_reward_cycle_does_not_defer_a_cost(cost, expected):
    loan = FiniteMDP.from_outcomes([[[(1, 0, 0)], [(1, 1, 5)]], [[(1, 2, -cost)]], []])
    assert tabular.solve(loan, Preference()).values.tolist() == pytest.approx([expected, -cost, 0])


@pytest.mark.parametrize("seed", range(4))
def test_zero_reward_cycles_match_the_vanishing_discount_limit(seed):
    rng, shape = np.random.default_rng(seed), (7, 3, 2)
    states = np.arange(7)[:, None, None]
    next_states, rewards = (
        np.minimum(states + rng.integers(1, 3, shape), 6),
        rng.normal(0, 1, shape),
    )
    for state in rng.choice(6, 3, replace=False):
        next_states[state, 0], rewards[state, 0] = state, 0
    mdp = FiniteMDP(
        np.full(shape, 0.5), next_states, rewards + (rewards != 0) * (2 - states), terminal=[6]
    )
    preferences = Preference(Prospect(1, 1, [[0.5], [1], [3]]))
    limit = tabular.solve(mdp, preferences, discount=1 - 1e-6).values
    torch.testing.assert_close(tabular.solve(mdp, preferences).values, limit, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("outcomes", "preference", "options", "message"),
    [
        ([[[(1, 1, 0)]], [[(1, 0, 1)]]], Preference(), {}, "no finite value.*gains"),
        ([[[(0.5, 0, -1), (0.5, 1, 0)]], []], Preference.entropic(1), {}, "no finite value.*loses"),
        ([[[(0.5, 0, -1), (0.5, 1, 0)]], []], Preference.cvar(0.2), {}, "no finite value.*loses"),
        ([[[(0.5, 0, -1), (0.5, 1, 0)]], []], Preference(), {"max_iterations": 1}, "not converge"),
        ([[[(0.5, 0, -1), (0.4, 1, 0)]], []], Preference(), {}, "sum to 1"),
        ([[[(1, 5, 0)]], []], Preference(), {}, "state 5 is unknown"),
        ([[[(1, 1, 0)]], []], Preference.entropic(1), {"acceptance": 2}, "utility's range"),
        ([[[(1, 1, 0)]], []], Preference(), {"warm_start": [0]}, "warm_start"),
        ([[[(1, 1, 0)]], []], Linear(), {}, "cptrl.Preference"),
    ],
)
def test_invalid_input_raises(outcomes, preference, options, message):
    with pytest.raises(InputError, match=message):
        tabular.solve(FiniteMDP.from_outcomes(outcomes), preference, **options)


def test_a_column_of_betas_is_a_batch_of_policies():
    solution = tabular.solve(
        FiniteMDP.from_dense(np.full((2, 2, 2), 0.5), np.eye(2), 0, 0), Preference()
    )
    assert solution.policy([[1], [3]])[:, 0, 0].tolist() == pytest.approx(expit([1, 3]))
    with pytest.raises(InputError, match="a column"):
        solution.policy([1, 3])


def test_a_warm_start_converges_when_every_greedy_reward_is_zero():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, 0)], [(1, 0, -1)]]], discount=0.9)
    assert tabular.solve(mdp, Preference(), warm_start=[5]).values.item() == pytest.approx(0)
