from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from cptrl import InputError, Preference, weighting
from cptrl.envs import problems
from cptrl.envs.finite import FiniteMDP
from cptrl.tabular import exact_value, optimal_plan

CASES = problems.cases()
LARGE_CASES = "electricity", "scaling-grid-15", "scaling-grid-25"


@cache
def get_plan(name, markov=False):
    return optimal_plan(CASES[name].env, CASES[name].preference, markov)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(LARGE_CASES)])
def test_plans_reach_the_recorded_optima(name):
    case, plan = CASES[name], get_plan(name)
    assert plan.value == pytest.approx(case.optimum, abs=2e-6)
    assert exact_value(case.env, plan, case.preference).item() == pytest.approx(plan.value)


@pytest.mark.parametrize("name", ["house-money", "house-money-entropic", "mixed-bet", "casino-5"])
def test_markov_plans_reach_the_recorded_values(name):
    case, plan = CASES[name], get_plan(name, markov=True)
    simpler = case.optimum if case.simpler is None else case.simpler
    assert plan.value == pytest.approx(simpler, abs=2e-6)
    assert plan(1, 1, -10).equal(plan(1, 1, 10))


def test_plans_take_the_known_actions():
    assert get_plan("one-choice")(0, 0).tolist() == pytest.approx([0.8, 0.2], abs=1e-4)
    assert get_plan("house-money")(1, [1, 1], [-1, 1]).tolist() == [[1, 0, 0], [0, 1, 0]]
    assert get_plan("mixed-bet")(1, 1, [1e-7, 0.999])[:, 0].tolist() == pytest.approx(
        [0, 0.4], 1e-4
    )
    with pytest.raises(InputError, match="state 0 at time 1"):
        get_plan("mixed-bet")(1, 0)


def make_two_step_problem(seed):
    """A two-step MDP with two actions of two outcomes, and the lotteries of a policy grid."""
    rng = np.random.default_rng(seed)
    probabilities, rewards = rng.dirichlet([1, 1], (2, 2)), rng.normal(size=(2, 2, 2))
    mdp = FiniteMDP(probabilities, [[[1, 1]] * 2] * 2, rewards, horizon=2)
    first, *seconds = np.array(list(product(np.linspace(0, 1, 7), repeat=5))).T
    firsts = np.stack([first, 1 - first], -1)[..., None] * probabilities[0]
    after = np.stack(seconds, -1).reshape(-1, 2, 2)
    seconds = np.stack([after, 1 - after], -1)[..., None] * probabilities[1]
    lotteries = (firsts[..., None, None] * seconds).reshape(-1, 16)
    is_markov = np.ptp(after, axis=(1, 2)) == 0
    return mdp, np.add.outer(rewards[0], rewards[1]).ravel(), lotteries, is_markov


@pytest.mark.parametrize(
    ("seed", "preference"),
    [
        (0, Preference.tversky_kahneman()),
        (1, Preference.cvar(0.3)),
        (2, Preference.var(0.4)),
        (3, Preference.entropic(-1)),
        (4, Preference(gain_weight=weighting.Prelec(0.4), loss_weight=weighting.Wang(-1))),
        (5, problems.very_seeking()),
    ],
)
def test_no_policy_on_a_grid_beats_the_plan(seed, preference):
    mdp, outcomes, lotteries, is_markov = make_two_step_problem(seed)
    values = preference.value(outcomes, lotteries)
    best, best_markov = (optimal_plan(mdp, preference, markov).value for markov in (False, True))
    assert best >= values.max() - 1e-9
    assert best + 1e-6 >= best_markov >= values[is_markov].max() - 1e-9


def solve_linear_program(mdp, knot_probability, knot_weight):
    """The global optimum for linear utility and a distortion with one knot.

    The variables are the flow through each (node, action), then the knot_weight of each gap between
    outcomes, which is capped by the distortion's two lines.
    """
    nodes, arcs, terminal_arcs = [(0, 0, 0.0)], [], []
    for node, (time, state, total) in enumerate(nodes):
        for action, slot in (mdp.probabilities[state] > 0).nonzero().tolist():
            index, flow = (state, action, slot), node * mdp.actions + action
            child = (
                time + 1,
                int(mdp.next_states[index]),
                round(total + mdp.rewards[index].item(), 9),
            )
            if child[0] == mdp.horizon or mdp.terminal[child[1]]:
                terminal_arcs.append((child[2], flow, mdp.probabilities[index].item()))
            else:
                nodes += [] if child in nodes else [child]
                arcs.append((nodes.index(child), flow, mdp.probabilities[index].item()))
    outcomes = np.unique([total for total, *_ in terminal_arcs])
    flows, gaps = len(nodes) * mdp.actions, len(outcomes) - 1
    variables = np.eye(flows + gaps)
    weights = variables[flows:]
    balance = variables[:flows].reshape(len(nodes), mdp.actions, -1).sum(1)
    for child, flow, probability in arcs:
        balance[child, flow] -= probability
    tails = np.zeros_like(weights)
    for total, flow, probability in terminal_arcs:
        tails[outcomes[1:] <= total, flow] += probability
    source, upper_slope = np.eye(len(nodes))[0], (1 - knot_weight) / (1 - knot_probability)
    constraints = np.vstack(
        [weights - upper_slope * tails, weights - knot_weight / knot_probability * tails]
    )
    intercepts = np.repeat([1 - upper_slope, 0], gaps)
    # A concave distortion is under both lines. A convex one changes line at some gap: try each.
    splits = [np.r_[:split, gaps + split : 2 * gaps] for split in range(gaps + 1)]
    results = [
        linprog(-np.diff(outcomes) @ weights, constraints[rows], intercepts[rows], balance, source)
        for rows in (splits if knot_weight < knot_probability else [slice(None)])
    ]
    return outcomes[0] - min(result.fun for result in results if result.success)


@pytest.mark.parametrize("knot", [(0.1, 0.5), (0.6, 0.9), (0.9, 0.45), (0.5, 0.1)])
@pytest.mark.parametrize("seed", range(2))
def test_plans_match_linear_programming(seed, knot):
    rng, shape = np.random.default_rng(seed), (4, 3, 2)
    tables = (
        rng.dirichlet([1, 1], shape[:2]),
        rng.integers(4, size=shape),
        rng.integers(-4, 5, shape),
    )
    mdp, distortion = FiniteMDP(*tables, horizon=3), weighting.PiecewiseLinear([knot])
    plan = optimal_plan(mdp, Preference(None, distortion, weighting.Dual(distortion)))
    assert plan.value == pytest.approx(solve_linear_program(mdp, *knot), abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_plans_beat_the_uniform_policy_on_random_problems(seed, device):
    mdp, preference = problems.random_problem(seed)
    plan = optimal_plan(mdp.to(device), preference)
    uniform = torch.full((mdp.states, mdp.actions), 1 / mdp.actions)
    assert exact_value(mdp, plan, preference).item() == pytest.approx(plan.value)
    assert plan.value > exact_value(mdp, uniform, preference)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_plans_are_invariant_to_reward_scale(scale):
    bet = problems.one_choice()
    mdp = FiniteMDP(bet.probabilities, bet.next_states, bet.rewards * scale, terminal=bet.terminal)
    assert optimal_plan(mdp, problems.seeking()).value / scale == pytest.approx(43 / 36)


@pytest.mark.parametrize("markov", [False, True])
def test_unavailable_actions_are_never_planned(markov):
    second = {1: [(0.5, 2, 0), (0.5, 2, 2)], 2: [(1, 2, 1)]}
    mdp = FiniteMDP.from_outcomes([{2: [(0.5, 1, 0), (0.5, 1, 1)]}, second, {}])
    plan = optimal_plan(mdp, CASES["mixed-bet"].preference, markov)
    assert plan.value == pytest.approx(get_plan("mixed-bet", markov).value, abs=1e-6)
    assert plan(0, 0).tolist() == [0, 0, 1]
    assert not plan(1, 1, [0, 1])[:, 0].any()


def test_oversized_problems_raise():
    bet = [(0.5, 0, -1), (0.5, 0, 1)]
    with pytest.raises(InputError, match="over 6,000,000 branches"):
        optimal_plan(FiniteMDP.from_outcomes([[bet]], discount=0.9, horizon=100), Preference())
    with pytest.raises(InputError, match="65,536 distinct returns"):
        optimal_plan(FiniteMDP.from_outcomes([[bet]], discount=0.5, horizon=16), problems.averse())
