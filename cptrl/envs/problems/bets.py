"""Short sequences of bets. The state is the step index, so a policy needs memory of its rewards."""

from cptrl.envs.finite import FiniteMDP
from cptrl.envs.finite.tables import BYTES_PER_OUTCOME_TUPLE, Outcome
from cptrl.utils.devices import check_memory
from cptrl.utils.validation import validate_integer


def make_outcomes(next_state: int, *rewards: float) -> list[Outcome]:
    """Return transitions to `next_state` with a reward drawn uniformly from `rewards`."""
    return [(1 / len(rewards), next_state, reward) for reward in rewards]


def one_choice() -> FiniteMDP:
    """Action 0 has reward 1, and action 1 has 0 or 1.5. The optimal policy can be stochastic."""
    return FiniteMDP.from_outcomes([[make_outcomes(1, 1), make_outcomes(1, 0, 1.5)], []])


def house_money() -> FiniteMDP:
    """Win or lose 1. Then take 1 (action 0), bet on 0 or 3 (action 1) or take nothing (2)."""
    actions = [make_outcomes(2, 1), make_outcomes(2, 0, 3), make_outcomes(2, 0)]
    return FiniteMDP.from_outcomes([[make_outcomes(1, -1, 1)] * 3, actions, []])


def mixed_bet() -> FiniteMDP:
    """Win 0 or 1. Then bet on 0 or 2 (action 0) or take 1 (action 1)."""
    actions = [make_outcomes(2, 0, 2), make_outcomes(2, 1)]
    return FiniteMDP.from_outcomes([[make_outcomes(1, 0, 1)] * 2, actions, []])


def casino(rounds: int = 5) -> FiniteMDP:
    """Barberis's casino: in each of `rounds`, exit (action 0) or win or lose 10 (action 1)."""
    validate_integer("rounds", rounds, 1)
    check_memory(3 * rounds * BYTES_PER_OUTCOME_TUPLE, "cpu", "Lower rounds.")
    states = [[make_outcomes(rounds, 0), make_outcomes(t + 1, -10, 10)] for t in range(rounds)]
    return FiniteMDP.from_outcomes([*states, []])
