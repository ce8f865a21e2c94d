"""A prohibitive penalty on an action that is never taken changes no other result."""

import pytest
import torch

from cptrl import FiniteMDP, Preference, tabular
from cptrl.envs import problems
from cptrl.utility import Prospect

pytestmark = pytest.mark.parametrize("penalty", [1e6, 1e12])


def test_ordinary_returns_stay_distinct(penalty):
    bet = [(0.5, 0, 0.1), (0.5, 0, -0.1)]
    mdp = FiniteMDP.from_outcomes([[bet, [(1, 0, -penalty)]]], horizon=3)
    outcomes, probabilities = tabular.return_distribution(mdp, [[1, 0]])
    assert outcomes.tolist() == pytest.approx([-0.3, -0.1, 0.1, 0.3])
    assert (8 * probabilities).tolist() == pytest.approx([1, 3, 3, 1])


def test_the_solver_keeps_its_accuracy(penalty):
    grid, preference = problems.grid_world(), problems.grid_agents()[3]
    tables = [
        torch.cat([x, x[:, :1]], 1) for x in (grid.probabilities, grid.next_states, grid.rewards)
    ]
    tables[-1][:, -1] = -penalty
    values = tabular.solve(FiniteMDP(*tables, grid.start, grid.discount), preference).values
    torch.testing.assert_close(values, tabular.solve(grid, preference).values, rtol=0, atol=1e-7)


def test_a_deferred_cost_is_still_charged(penalty):
    loan = [[[(1, 0, 0)], [(1, 1, 5)], [(1, 2, -penalty)]], [[(1, 2, -3)]], []]
    values = tabular.solve(FiniteMDP.from_outcomes(loan), Preference()).values
    assert values.tolist() == pytest.approx([2, -3, 0])


def test_q_learning_keeps_the_curvature_of_the_utility(penalty):
    mdp = FiniteMDP.from_outcomes([[[(0.8, 1, 1), (0.2, 1, -1)], [(1, 1, -penalty)]], []])
    agent = tabular.QLearning(mdp, Preference(Prospect(0.5, 0.5, 2))).learn(30_000)
    # The root of 0.8 √(1 - m) = 0.2 · 2 √(1 + m).
    assert agent.q[0, 0].item() == pytest.approx(0.6, abs=0.06)
