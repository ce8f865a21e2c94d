"""Reference problems with known optima, and random problems for the exact planner."""

from cptrl.envs.problems.bets import casino, house_money, mixed_bet, one_choice
from cptrl.envs.problems.catalogue import Case, averse, cases, seeking, very_averse, very_seeking
from cptrl.envs.problems.electricity import Electricity
from cptrl.envs.problems.random_mdp import random_problem
from cptrl.envs.problems.slippery_grid import grid_agents, grid_world
from cptrl.envs.problems.surge_pricing import ride_sharing, surge_chain
from cptrl.envs.problems.traffic import busy_city, busy_town, scaling_grid
from cptrl.envs.to_gymnasium import ToGymnasium

__all__ = [
    "Case",
    "Electricity",
    "averse",
    "busy_city",
    "busy_town",
    "cases",
    "casino",
    "grid_agents",
    "grid_world",
    "house_money",
    "mixed_bet",
    "one_choice",
    "random_problem",
    "ride_sharing",
    "scaling_grid",
    "seeking",
    "surge_chain",
    "very_averse",
    "very_seeking",
]


def _as_gymnasium(maker: str, arguments: tuple[int, ...]) -> ToGymnasium:
    """The entry point of every registered id."""
    return ToGymnasium(globals()[maker](*arguments))
