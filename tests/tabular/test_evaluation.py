from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch

from cptrl import InputError, Preference
from cptrl.envs import problems
from cptrl.envs.finite import FiniteMDP
from cptrl.tabular import exact_value, return_distribution, value_bounds

TK = Preference.tversky_kahneman()
OUTCOMES = [
    {0: [(0.3, 0, 1), (0.7, 1, -2)], 1: [(0.5, 1, 0.5), (0.5, 2, 3)]},
    {1: [(0.9, 0, -1), (0.1, 2, 4)]},
    {},
]


def make_cyclic_mdp(horizon=4):
    return FiniteMDP.from_outcomes(OUTCOMES, [0.8, 0.2, 0], discount=0.5, horizon=horizon)


def enumerate_lottery(get_probability):
    """Enumerate the lottery of `make_cyclic_mdp()` under a history-dependent policy."""
    lottery = defaultdict(float)

    def visit_node(state, rewards, mass):
        if len(rewards) == 4 or not OUTCOMES[state]:
            lottery[sum(rewards)] += mass
            return
        first = get_probability(state, rewards) if state == 0 else 0
        for action, outcomes in OUTCOMES[state].items():
            for probability, next_state, reward in outcomes:
                next_mass = mass * probability * (1 - first if action else first)
                visit_node(next_state, [*rewards, reward * 0.5 ** len(rewards)], next_mass)

    visit_node(0, [], 0.8)
    visit_node(1, [], 0.2)
    return np.array(sorted(lottery.items())).T


class HiddenState(NamedTuple):
    trace: torch.Tensor

    def select(self, indices):
        return HiddenState(self.trace[indices])


class RecurrentAgent:
    """Keeps a decaying sum of rewards, so histories with equal totals differ."""

    def distribution(self, observations, state=None, reward=None, action_mask=None):
        trace = torch.zeros_like(observations) if state is None else state.trace / 3 + reward
        probabilities = torch.stack([trace.sigmoid(), (-trace).sigmoid()], -1) * action_mask
        return (probabilities / probabilities.sum(-1, keepdim=True)).cpu().numpy(), HiddenState(
            trace
        )


class TableAgent(NamedTuple):
    table: np.ndarray

    def distribution(self, observations, state=None, reward=None, action_mask=None):
        return self.table[observations.numpy()], HiddenState(observations)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("policy", "get_probability"),
    [
        ([[0.3, 0.7]] * 3, lambda state, rewards: 0.3),
        (
            [[[t / 5, 1 - t / 5]] * 3 for t in (1, 2, 3, 4)],
            lambda state, rewards: (len(rewards) + 1) / 5,
        ),
        (
            lambda time, states, totals: torch.stack([totals, 0 * totals], -1).softmax(-1),
            lambda state, rewards: sigmoid(sum(rewards)),
        ),
        (
            RecurrentAgent(),
            lambda state, rewards: sigmoid(sum(r / 3**age for age, r in enumerate(rewards[::-1]))),
        ),
    ],
)
def test_each_kind_of_policy_matches_enumeration(policy, get_probability, device):
    result = torch.stack(return_distribution(make_cyclic_mdp().to(device), policy))
    np.testing.assert_allclose(result.cpu(), enumerate_lottery(get_probability), atol=1e-12)


def test_the_distribution_is_that_of_stepping_the_environment():
    mdp, generator = make_cyclic_mdp(), torch.Generator().manual_seed(0)
    step, totals = mdp.reset(100_000, generator), 0
    for _ in range(mdp.horizon):
        actions = step.action_mask.double().multinomial(1, generator=generator)[:, 0]
        step = mdp.step(step.state, actions, generator)
        totals += step.reward
    outcomes, probabilities = return_distribution(mdp, [[0.5, 0.5]] * 3)
    frequencies = (totals[:, None] == outcomes).double().mean(0)
    torch.testing.assert_close(frequencies, probabilities, atol=0.006, rtol=0)


def test_the_gradient_matches_finite_differences(device):
    logits = torch.linspace(-1, 1, 24, dtype=torch.float64, device=device).sin().view(4, 3, 2)
    mdp = make_cyclic_mdp().to(device)
    assert torch.autograd.gradcheck(
        lambda logits: exact_value(mdp, logits.softmax(-1), TK), logits.requires_grad_()
    )


def test_an_action_never_taken_still_has_a_gradient():
    probability = torch.zeros((), dtype=torch.float64, requires_grad=True)
    table = torch.stack([1 - probability, probability]).expand(2, 2)
    exact_value(problems.one_choice(), table, Preference()).backward()
    assert probability.grad.item() == pytest.approx(0.75 - 1)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_totals_merge_across_rounding_at_any_scale(scale):
    lottery = [(1 / 3, 0, reward * scale) for reward in (0.1, 0.2, 0.3)]
    outcomes, _ = return_distribution(FiniteMDP.from_outcomes([[lottery]], horizon=20), [[1]])
    assert (outcomes / scale).tolist() == pytest.approx(np.arange(20, 61) / 10)


def test_bounds_hold_and_converge(device):
    mdp = make_cyclic_mdp(horizon=8).to(device)
    expected = exact_value(mdp, RecurrentAgent(), TK).item()
    narrow_beam, wide_beam, unpruned = (
        value_bounds(mdp, RecurrentAgent(), TK, limit) for limit in (1, 8, 1000)
    )
    assert narrow_beam.lower < wide_beam.lower < expected < wide_beam.upper < narrow_beam.upper
    assert unpruned == pytest.approx((expected, expected, 0))


def test_bounds_are_tight_for_a_nearly_deterministic_agent_on_a_long_grid():
    mdp, averse = problems.scaling_grid(15), problems.averse()
    table = np.full((225, 4), 1e-3)
    y, x = np.divmod(np.arange(225), 15)
    table[np.arange(225), np.where(x <= y, 1, 2)] = 0.997
    bounds = value_bounds(mdp, TableAgent(table), averse, max_histories=5000)
    assert bounds.lower <= exact_value(mdp, table, averse) <= bounds.upper < bounds.lower + 0.005
    with pytest.raises(InputError, match="value_bounds"):
        exact_value(mdp, TableAgent(table), averse)


@pytest.mark.parametrize(
    ("mdp", "policy", "message"),
    [
        (make_cyclic_mdp(None), [[0.5, 0.5]] * 3, "Set its horizon"),
        (problems.Electricity(), [[1]], "must be a FiniteMDP"),
        (make_cyclic_mdp(), [[0.5, 0.5]] * 2, r"must have shape \[3, 2\] or \[4, 3, 2\]"),
        (make_cyclic_mdp(), [[0.5, 0.6]] * 3, "In state 0 the policy returns"),
        (make_cyclic_mdp(), [[1, 0]] * 3, "In state 1 the policy returns"),
        (
            make_cyclic_mdp(),
            lambda time, states, totals: [1, 0],
            "must return probabilities of shape",
        ),
        (make_cyclic_mdp(), "greedy", "must be a table"),
    ],
)
def test_invalid_input_raises(mdp, policy, message):
    with pytest.raises(InputError, match=message):
        return_distribution(mdp, policy)


@pytest.mark.parametrize(
    ("method", "preference", "message"),
    [
        (exact_value, "tk", "must be a cptrl.Preference"),
        (value_bounds, "tk", "must be a cptrl.Preference"),
        (value_bounds, Preference(reference=[[0], [1]]), "not a batch"),
    ],
)
def test_an_invalid_or_batched_preference_raises(method, preference, message):
    with pytest.raises(InputError, match=message):
        method(make_cyclic_mdp(), [[0.5, 0.5]] * 3, preference)
