import numpy as np
import pytest
import torch

from cptrl import InputError
from cptrl.envs.batched import BatchedEnv
from cptrl.envs.finite import FiniteMDP

TRANSITIONS = [[[1, 0], [0.25, 0.75]], [[0, 1], [0, 1]]]
TO_STATE_1 = [[(1, 1, 0)]]


def collect_steps(mdp, actions, device="cpu", episode_count=1):
    generator = torch.Generator(device).manual_seed(0)
    steps = [mdp.to(device).reset(episode_count, generator)]
    for action in actions:
        batch_action = torch.full((episode_count,), action, device=device)
        steps.append(mdp.step(steps[-1].state, batch_action, generator))
    return steps


def test_outcomes_and_starts_are_drawn_with_their_probabilities(device):
    lottery = [(0.2, 2, 1.0), (0, 0, 99.0), (0.3, 2, -1.0), (0.5, 1, 4.0)]
    mdp = FiniteMDP.from_outcomes([[lottery], [[(1, 2, 7.0)]], []], start=[0.6, 0.4, 0])
    first, second = collect_steps(mdp, [0], device, 100_000)
    observed = torch.stack([first.observation, second.observation, second.reward], -1)
    rows, counts = observed.unique(dim=0, return_counts=True)
    assert isinstance(mdp, BatchedEnv)
    assert rows.tolist() == [[0, 1, 4], [0, 2, -1], [0, 2, 1], [1, 2, 7]]
    assert (counts / 100_000).tolist() == pytest.approx([0.3, 0.18, 0.12, 0.4], abs=0.007)
    assert second.done.equal(second.observation == 2)


def test_rewards_are_discounted(device):
    mdp = FiniteMDP.from_dense([[[1]]], [8], discount=0.5, horizon=3)
    assert [step.reward.item() for step in collect_steps(mdp, [0] * 3, device)[1:]] == [8, 4, 2]


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
@pytest.mark.parametrize("rewards", [[3, 0], [[3, 3], [0, 0]], [[[3, 9], [3, 3]], [[0, 0]] * 2]])
@pytest.mark.parametrize("terminal", [[1], [False, True]])
def test_dense_tables_match_outcome_lists(convert, rewards, terminal):
    dense = FiniteMDP.from_dense(convert(TRANSITIONS), convert(rewards), terminal=convert(terminal))
    listed = FiniteMDP.from_outcomes({0: [[(1, 0, 3)], [(0.25, 0, 3), (0.75, 1, 3)]], 1: {}})
    possible = listed.probabilities > 0
    assert dense.probabilities.equal(listed.probabilities)
    assert dense.next_states[possible].equal(listed.next_states[possible])
    assert dense.rewards[possible].equal(listed.rewards[possible])
    assert dense.terminal.equal(listed.terminal)


def test_input_tables_are_not_mutated():
    transitions = torch.full((2, 1, 2), 0.5, dtype=torch.float64)
    FiniteMDP(transitions, [[[0, 1]]] * 2, transitions, terminal=[1])
    assert (transitions == 0.5).all()


def test_unavailable_action_is_masked_and_falls_back(device):
    mdp = FiniteMDP.from_outcomes([{1: [(1, 1, 5)], 2: [(1, 1, 6)]}, []])
    first, second = collect_steps(mdp, [0], device)
    assert first.action_mask.tolist() == [[False, True, True]]
    assert second.reward.item() == 5
    assert second.action_mask.all()


def test_done_and_mask_are_none_when_constant():
    _, step = collect_steps(FiniteMDP.from_outcomes([TO_STATE_1, []]), [0])
    assert (step.done, step.action_mask) == (None, None)


@pytest.mark.parametrize(
    ("outcomes", "horizon"),
    [
        ([[[(0.5, 1, 0), (0.5, 2, 0)]], [[(1, 2, 0)]], []], 2),
        ([[[(0.5, 0, 0), (0.5, 1, 0)]], []], None),
        ([TO_STATE_1, [[(0.5, 0, 0), (0.5, 2, 0)]], []], None),
        ([TO_STATE_1, [], [[(1, 2, 0)]]], 1),  # the loop cannot be reached
        ([[[(0, 0, 0), (1, 1, 0)]], []], 1),
    ],
)
def test_the_horizon_is_the_longest_episode(outcomes, horizon):
    assert FiniteMDP.from_outcomes(outcomes).horizon == horizon


def test_a_hundred_thousand_states_fit():
    next_states = np.arange(1, 100_001).clip(max=99_999).reshape(-1, 1, 1)
    mdp = FiniteMDP(np.ones_like(next_states), next_states, next_states, terminal=[99_999])
    assert mdp.horizon == 99_999


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transitions": [[[0.5, 0.4]], [[0, 1]]]}, "state 0, action 0 must be .* sum to 1"),
        ({"transitions": [[[1, 0]], [[-1, 2]]]}, "state 1, action 0 must be non-negative"),
        ({"transitions": [[[1, 0]], [[0, 0]]]}, "State 1 has no available action"),
        ({"transitions": [[1, 0], [0, 1]]}, "transitions must have shape"),
        ({"transitions": [[[1, 0]], [[1]]]}, "rows of equal length"),
        ({"rewards": [1, 2, 3]}, "rewards must have shape"),
        ({"rewards": [1, np.nan]}, "NaN"),
        ({"start": 2}, "Start state 2 is unknown"),
        ({"start": [0.5, 0.6]}, "sum to 1"),
        ({"terminal": [-1]}, "Terminal state -1 is unknown"),
        ({"terminal": [True]}, "2 flags"),
        ({"discount": 1.5}, "discount"),
        ({"horizon": 0}, "horizon"),
    ],
)
def test_invalid_tables_raise(overrides, message):
    with pytest.raises(InputError, match=message):
        FiniteMDP.from_dense(**{"transitions": TRANSITIONS, "rewards": [0, 1], **overrides})


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([[[(1, 5, 0)]]], "Next state 5 is unknown"),
        ([[[(1, 0.5, 0)]], []], "Next state 0.5 is unknown"),
        ({"home": TO_STATE_1}, "Each state must be a whole number"),
        ([{-1: [(1, 0, 0)]}], "Each action must be a whole number"),
        ([[[(1, 0)]]], "probability, next state, reward"),
        ([[(1, 0, 0)]], "probability, next state, reward"),
        ([[1]], "probability, next state, reward"),
        ([], "probability, next state, reward"),
    ],
)
def test_invalid_outcome_lists_raise(outcomes, message):
    with pytest.raises(InputError, match=message):
        FiniteMDP.from_outcomes(outcomes)
