"""FiniteMDPs from logs, maps and price series."""

import numpy as np
import pandas as pd
import pytest

from cptrl import FiniteMDP, InputError
from cptrl.envs import problems

LOG = """Episode;State;Action;Reward;Next state;Done
1;0;1;1,5;1;False
1;1;0;2;2;True
2;0;1;-1;2;True
"""


def test_log_keeps_each_reward_and_masks_unobserved_actions(tmp_path):
    (tmp_path / "log.csv").write_text(LOG)
    mdp = FiniteMDP.from_transitions(tmp_path / "log.csv")
    assert (mdp.probabilities[0, 1].tolist(), mdp.rewards[0, 1].tolist()) == ([0.5] * 2, [1.5, -1])
    assert mdp.available[:2].tolist() == [[False, True], [True, False]]
    assert (mdp.terminal.tolist(), mdp.start.tolist()) == ([False, False, True], [1, 0, 0])


def test_a_state_that_only_sometimes_ends_the_episode_is_not_terminal():
    log = pd.DataFrame(
        {"state": 0, "action": 0, "reward": 1, "next_state": 0, "done": [0, 0, 0, 1]}
    )
    mdp = FiniteMDP.from_transitions(log)
    assert (mdp.probabilities[0, 0].tolist(), mdp.terminal.tolist()) == ([0.75, 0.25], [0, 1])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (LOG, {"states": 2}, 'line 3: Next state is "2", an unknown state'),
        (LOG.replace("2;0;1", "2;0;-1"), {}, "line 4: .* an unknown action"),
        (LOG.replace("False", "maybe"), {}, "neither true nor false"),
        (LOG.replace("Reward", "Pay"), {}, "needs a column named reward"),
    ],
)
def test_invalid_log_raises(text, options, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        FiniteMDP.from_transitions(tmp_path / "log.csv", **options)


def test_env_without_transition_table_raises():
    with pytest.raises(InputError, match="has no P"):
        FiniteMDP.from_gymnasium("CartPole-v1")


@pytest.mark.parametrize("layout", ["S $\r\n. X", ["S$", ".X"], pd.DataFrame([[*"S$"], [*".X"]])])
def test_custom_layout(layout):
    mdp = problems.grid_world(layout, rewards={"$": 5}, absorbing="X$")
    assert mdp.probabilities[0, 2, 2:5].tolist() == pytest.approx(np.array([93, 1, 1]) / 95)
    assert mdp.next_states[0, 2, 2:5].tolist() == [1, 3, 2]
    assert mdp.rewards[:, 0, 0].tolist() == [0.1, 5, 0.1, -1]
    assert mdp.absorbing().tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("layout", "message"), [("S.\n.", "Row 2"), ("S?", "'?'"), ("..", "no start"), ("", "lines")]
)
def test_invalid_layout_raises(layout, message):
    with pytest.raises(InputError, match=message):
        problems.grid_world(layout)


def test_surge_chain_is_estimated_from_prices():
    prices = pd.Series([10, 11, 19, 21, np.nan, 10, 20, 10])
    chain = problems.surge_chain(prices, multipliers=[1, 2])
    assert chain == pytest.approx(np.array([[1 / 3, 2 / 3], [0.5, 0.5]]))
    assert problems.ride_sharing(chain, [1, 2]).probabilities[0, 0, :2].numpy() == pytest.approx(
        chain[0]
    )
    with pytest.raises(InputError, match="no transition from 3"):
        problems.surge_chain(prices, multipliers=[1, 2, 3])
