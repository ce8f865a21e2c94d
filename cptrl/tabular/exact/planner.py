"""The policy that maximises the CPT value of the episode return in a small problem."""

import numpy as np
import torch

from cptrl.envs.finite import FiniteMDP
from cptrl.errors import InputError
from cptrl.preference import Preference, copy_unbatched_preference
from cptrl.tabular.exact.frank_wolfe import FrankWolfeSearch
from cptrl.tabular.exact.markov_search import MarkovSearch
from cptrl.tabular.exact.objective import Objective
from cptrl.tabular.exact.plan import DecisionRule, Plan
from cptrl.tabular.exact.tree import MAX_BRANCHES
from cptrl.tabular.exact.unrolled_mdp import UnrolledMDP
from cptrl.tabular.nested.shortfall_risk import has_weighting
from cptrl.utils.devices import check_memory
from cptrl.utils.validation import validate_integer

BRANCHES_PER_OUTCOME = 300  # the search cost of one distinct return, in branches
BYTES_PER_BRANCH_AND_START = 24


@torch.no_grad()
def optimal_plan(
    mdp: FiniteMDP,
    preference: Preference,
    markov: bool = False,
    starts: int | None = None,
    seed: int = 0,
    max_branches: int = MAX_BRANCHES,
) -> Plan:
    """Maximise the CPT value of the episode return over stochastic policies.

    With identity weightings and `markov=False`, dynamic programming is exact. Otherwise the
    objective is not concave, and the result is the best of a multistart search.

    Args:
        mdp: A problem with a horizon.
        preference: One unbatched preference.
        markov: Whether to exclude policies that depend on the cumulative reward.
        starts: Number of starting points. Defaults to 256, or fewer on large problems.
        seed: Seed of the starting points.
        max_branches: Limit on the (node, action, outcome) triples of the unrolled problem.

    Returns:
        The plan, whose `value` is its exact CPT value.
    """
    validate_integer("max_branches", max_branches, 1)
    validate_integer("seed", seed, 0)
    if starts is not None:
        validate_integer("starts", starts, 2)
    preference = copy_unbatched_preference(preference, "cpu")
    preference.validate_valuation("total")
    tree = UnrolledMDP(mdp, max_branches)
    preference.value(tree.outcomes)  # raises if the utility overflows
    objective, rng = Objective(preference, tree.outcomes), np.random.default_rng(seed)
    is_weighted, outcome_cost = has_weighting(preference), BRANCHES_PER_OUTCOME * len(tree.outcomes)
    if (markov or is_weighted) and outcome_cost > max_branches:
        raise InputError(
            f"The problem has {len(tree.outcomes):,} distinct returns, too many to search."
            " Shorten the horizon, round the rewards or raise max_branches."
        )
    cost_per_start = max(tree.branch_count, tree.available.size) + outcome_cost
    starts = starts or int(np.clip(2 * MAX_BRANCHES // cost_per_start, 4, 256))
    if markov or is_weighted:
        check_memory(BYTES_PER_BRANCH_AND_START * starts * cost_per_start, "cpu", "Lower starts.")
    if is_weighted:
        policy = FrankWolfeSearch(tree, objective, starts, rng).find_policy()
    else:
        policy = tree.compute_greedy_policies(objective.utilities[:, None])
    if markov:
        policy = MarkovSearch(tree, objective, starts, rng).find_policy(policy)
    columns = list(map(torch.from_numpy, (tree.states, tree.totals, policy[..., 0].T * 1.0)))
    rules = [DecisionRule(*(column[nodes] for column in columns)) for nodes, _ in tree.layers]
    return Plan(float(preference.value(tree.outcomes, tree.compute_lotteries(policy)[:, 0])), rules)
