"""The planner against enumerated policies, under weightings that create local optima."""

from collections import defaultdict
from itertools import product

import numpy as np
import pytest

from cptrl import FiniteMDP, Preference
from cptrl.tabular import exact_value, optimal_plan
from cptrl.utility import Prospect
from cptrl.weighting import TverskyKahneman


def make_gambler(gain_curvature, loss_curvature, exponent=0.9, loss_aversion=2.25):
    weightings = map(TverskyKahneman, (gain_curvature, loss_curvature))
    return Preference(Prospect(exponent, exponent, loss_aversion), *weightings)


def make_casino(prize=1, win_probability=0.5):
    """Outcome lists in which action 0 leaves, and action 1 wins `prize` or loses 1."""
    return [[[(1, 1, 0)], [(win_probability, 0, prize), (1 - win_probability, 0, -1)]], []]


def enumerate_lotteries(table, horizon, select_actions):
    """Return the outcomes, and a lottery for each entry of `select_actions(time, state, total)`."""
    nodes, outcomes = {(0, 0): 1}, defaultdict(float)
    for time in range(horizon):
        children = defaultdict(float)
        for (state, total), masses in nodes.items():
            actions = select_actions(time, state, total)
            for action, lottery in enumerate(table[state]):
                for probability, next_state, reward in lottery:
                    flows = masses * probability * (actions == action)
                    if time + 1 == horizon or not table[next_state]:
                        outcomes[total + reward] += flows
                    else:
                        children[next_state, total + reward] += flows
        nodes = children
    return list(outcomes), np.stack(list(outcomes.values()), -1)


def compute_best_value(preference, outcomes, lotteries):
    """Return the best value of entering with some probability and then following a policy."""
    no_entry = np.equal(outcomes, 0)
    mixtures = [p * lotteries + (1 - p) * no_entry for p in (1, 0.3, 0.1, 1e-2, 1e-3, 1e-5)]
    return preference.value(outcomes, np.stack(mixtures)).max().item()


def compute_best_stopping_value(table, rounds, preference):
    """Enumerate every pair of a stop-loss and a take-profit level."""
    low, high = np.array(list(product(range(-rounds, 1), range(5 * rounds)))).T
    lotteries = enumerate_lotteries(table, rounds, lambda t, s, x: (low <= x) & (x <= high))
    return compute_best_value(preference, *lotteries)


def sample_casino(seed):
    rng = np.random.default_rng(seed)
    prize, curvature = int(rng.choice([1, 1, 2, 5])), rng.uniform(0.35, 0.5)
    preference = make_gambler(curvature, curvature, rng.uniform(0.8, 1), rng.uniform(1.5, 2.5))
    table = make_casino(prize, rng.uniform(0.95, 1.05) / (prize + 1))
    return table, int(rng.integers(4, 9)), preference


@pytest.mark.parametrize("seed", range(3))
def test_a_loss_averse_gambler_enters_with_a_stop_loss(seed):
    mdp = FiniteMDP.from_outcomes(make_casino(), horizon=6)
    plan = optimal_plan(mdp, make_gambler(0.4, 0.4), seed=seed)
    assert plan.value == pytest.approx(0.257483, abs=1e-6)
    assert plan(1, 0, [-1, 1]).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("seed", range(8))
def test_no_stopping_rule_beats_the_plan(seed):
    table, rounds, preference = sample_casino(seed)
    mdp = FiniteMDP.from_outcomes(table, horizon=rounds)
    plan = optimal_plan(mdp, preference)
    assert plan.value >= compute_best_stopping_value(table, rounds, preference) - 1e-9
    assert exact_value(mdp, plan, preference).item() == pytest.approx(plan.value, abs=1e-9)


@pytest.mark.parametrize("markov", [False, True])
def test_a_stop_loss_is_found_when_wealth_is_the_state(markov):
    """The only reward comes on leaving, so no threshold on the cumulative reward is a stop-loss."""
    nodes = [(time, wealth) for time in range(7) for wealth in range(-time, time + 1, 2)]
    table = [[[(1, len(nodes), wealth)]] for _, wealth in nodes]
    for actions, (time, wealth) in zip(table, nodes, strict=True):
        if time < 6:
            actions.append([(0.5, nodes.index((time + 1, wealth + x)), 0) for x in (-1, 1)])
    plan = optimal_plan(FiniteMDP.from_outcomes([*table, []]), make_gambler(0.4, 0.4), markov)
    assert plan.value == pytest.approx(0.257483, abs=1e-6)


@pytest.mark.parametrize("markov", [False, True])
def test_a_bet_that_is_attractive_only_at_a_small_probability_is_found(markov):
    preference, entry = make_gambler(0.4, 0.6, loss_aversion=8), np.geomspace(1e-9, 1, 2000)
    values = preference.value([-1, 0, 1], np.c_[entry / 2, 1 - entry, entry / 2])
    assert entry[values.argmax()] < 1e-4
    plan = optimal_plan(FiniteMDP.from_outcomes(make_casino(), horizon=1), preference, markov)
    assert plan.value == pytest.approx(values.max().item(), rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_no_fixed_round_count_beats_the_markov_plan(seed):
    table, rounds, _ = sample_casino(seed)
    preference = make_gambler(0.37, 0.5)
    lotteries = enumerate_lotteries(table, rounds, lambda t, s, x: t < np.arange(rounds + 1))
    plan = optimal_plan(FiniteMDP.from_outcomes(table, horizon=rounds), preference, markov=True)
    assert plan.value >= compute_best_value(preference, *lotteries) > 0


@pytest.mark.parametrize(
    "preference", [Preference.cvar(0.01), Preference.cvar(0.2), Preference.var(0.05)]
)
@pytest.mark.parametrize("seed", range(2))
def test_tail_risk_plans_match_the_best_deterministic_policy(seed, preference):
    rng, shape = np.random.default_rng(seed), (2, 2, 3)
    columns = (
        rng.dirichlet([0.2, 1, 3], shape[:2]),
        rng.integers(2, size=shape),
        rng.integers(-9, 10, shape),
    )
    table = [
        [list(zip(*(x[s, a].tolist() for x in columns), strict=True)) for a in (0, 1)]
        for s in (0, 1)
    ]
    bits = defaultdict(lambda: len(bits))  # each node reads its action from one bit
    lotteries = enumerate_lotteries(table, 2, lambda *node: np.arange(2**7) >> bits[node] & 1)
    plan = optimal_plan(FiniteMDP(*columns, horizon=2), preference)
    assert plan.value == pytest.approx(preference.value(*lotteries).max().item(), abs=1e-9)
