"""The exact return distribution of a policy, its CPT value, and bounds on that value."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from cptrl.envs.finite import FiniteMDP
from cptrl.envs.finite.tables import are_distributions
from cptrl.errors import InputError
from cptrl.preference import Preference, copy_unbatched_preference, validate_preference
from cptrl.tabular.exact.tree import BYTES_PER_BRANCH, MAX_BRANCHES, TreeExpander, mask_to_indices
from cptrl.utils.devices import check_memory
from cptrl.utils.tensors import Numbers, as_float_tensor
from cptrl.utils.validation import validate_integer

MAX_STATEFUL_BRANCHES, BYTES_PER_STATEFUL_BRANCH = 500_000, 1300  # each holds a policy state
NEGLIGIBLE_MASS = 1e-9


@runtime_checkable
class StatefulPolicy(Protocol):
    """A policy with a per-episode state, which must support `select(indices)`."""

    def distribution(
        self, observation: Any, state: Any, /, *, reward: Any, action_mask: Any
    ) -> tuple[Any, Any]: ...


type PolicyFunction = Callable[[int, Tensor, Tensor], Numbers]
"""Maps the time, states `[n]` and cumulative rewards `[n]` to probabilities `[n, actions]`."""
type PolicyLike = StatefulPolicy | PolicyFunction | Numbers
type Lottery = tuple[Tensor, Tensor]
"""Outcomes and their probabilities."""


class Bounds(NamedTuple):
    """The CPT value lies from `lower` to `upper`. They are equal if no history was pruned."""

    lower: float
    upper: float
    left_out: float
    """The pruned probability mass."""


def return_distribution(
    mdp: FiniteMDP, policy: PolicyLike, max_branches: int | None = None
) -> Lottery:
    """Compute the distribution of the episode return, differentiable in the policy.

    Args:
        mdp: A problem with a horizon.
        policy: A table `[states, actions]` or `[time, states, actions]`, a `Plan`, a function of
            (time, states, cumulative rewards) or a trained agent. Its probabilities are
            renormalised over the available actions.
        max_branches: Limit on the (node, action, outcome) triples. Defaults to 6,000,000, or to
            500,000 for an agent.

    Returns:
        The possible returns in increasing order, and their probabilities, each `[outcomes]`.
    """
    if max_branches is None:
        max_branches = MAX_STATEFUL_BRANCHES if isinstance(policy, StatefulPolicy) else MAX_BRANCHES
    validate_integer("max_branches", max_branches, 1)
    expander = _create_expander(mdp, policy, max_branches)
    lotteries = [lottery for lottery, _ in _propagate_mass(expander, policy)]
    return _merge_lottery(expander, *map(torch.cat, zip(*lotteries, strict=True)))


def exact_value(
    mdp: FiniteMDP, policy: PolicyLike, preference: Preference, max_branches: int | None = None
) -> Tensor:
    """Return the CPT value of `return_distribution`, differentiable in policy and preference."""
    validate_preference(preference)
    return preference.value(*return_distribution(mdp, policy, max_branches))


@torch.no_grad()
def value_bounds(
    mdp: FiniteMDP, policy: PolicyLike, preference: Preference, max_histories: int = 30_000
) -> Bounds:
    """Bound the CPT value by beam search over the most probable histories.

    Pruned histories are assigned their lowest reachable return, and then their highest. The CPT
    value is monotone in every outcome, so the exact value lies between the two results.

    Args:
        mdp, policy: As for `return_distribution`.
        preference: One unbatched preference.
        max_histories: Number of histories kept at each step.
    """
    validate_integer("max_histories", max_histories, 1)
    expander = _create_expander(mdp, policy, math.inf)
    preference = copy_unbatched_preference(preference, mdp.start.device)
    check_memory(2 * 8 * expander.horizon * mdp.states, mdp.start.device, "Shorten the horizon.")
    extremes = [_compute_extreme_reward_to_go(mdp, expander.horizon, sign) for sign in (-1, 1)]
    lotteries: tuple[list[Lottery], ...] = [], []
    pruned_mass, steps = 0.0, _propagate_mass(expander, policy, max_histories)
    for time, (lottery, (states, totals, masses)) in enumerate(steps, start=1):
        pruned_mass += float(masses.sum())
        for parts, reward_to_go in zip(lotteries, extremes, strict=True):
            returns = totals + reward_to_go[time].take(states)
            parts += [lottery, _merge_lottery(expander, returns, masses)]
    lower, upper = (
        float(preference.value(*map(torch.cat, zip(*parts, strict=True)))) for parts in lotteries
    )
    return Bounds(lower, upper, pruned_mass)


def _propagate_mass(
    expander: TreeExpander, policy: PolicyLike, max_histories: int | None = None
) -> Iterator[tuple[Lottery, tuple[Tensor, Tensor, Tensor]]]:
    """Yield each step's finished episodes, and the states, totals and masses that it prunes.

    Histories are merged only under a stateless policy.
    """
    mdp, states = expander.mdp, expander.start_states
    masses = mdp.start[states]
    totals = torch.zeros_like(masses)
    actor = policy if isinstance(policy, StatefulPolicy) else _as_function(expander, policy)
    policy_state: Any = None
    rewards, pruned_mass = None, 0.0
    for time in range(expander.horizon):
        if isinstance(actor, StatefulPolicy):
            output, policy_state = actor.distribution(
                states, policy_state, reward=rewards, action_mask=mdp.get_action_mask(states)
            )
        else:
            output = actor(time, states, totals)
        probabilities = _normalize_over_available(mdp, states, output)
        # An action of probability 0 adds nothing to the value, but does to its gradient.
        action_mask = mdp.available[states] if probabilities.requires_grad else probabilities > 0
        terminal, continuing = expander.expand_nodes(time, states, totals, action_mask)
        flows = masses.unsqueeze(-1) * probabilities
        terminal_masses, masses = (
            flows[x.parents, x.actions] * x.probabilities for x in (terminal, continuing)
        )
        states, totals = continuing.states, continuing.totals
        if not isinstance(actor, StatefulPolicy):
            states, totals, inverse = expander.merge_nodes(continuing)
            masses = torch.zeros_like(totals).index_add(0, inverse, masses)

        # After the first pruning, far less probable histories would hardly tighten the bounds.
        mass_budget = max(pruned_mass, NEGLIGIBLE_MASS) / expander.horizon if pruned_mass else 0.0
        keep = _select_most_probable(masses, max_histories, mass_budget)
        pruned = states[~keep], totals[~keep], masses[~keep]
        yield _merge_lottery(expander, terminal.totals, terminal_masses), pruned
        if not keep.any():
            return
        pruned_mass += float(pruned[-1].detach().sum())
        states, totals, masses = states[keep], totals[keep], masses[keep]
        if isinstance(actor, StatefulPolicy):
            continuing = continuing.select(mask_to_indices(keep))
            policy_state, rewards = policy_state.select(continuing.parents), continuing.rewards


def _create_expander(mdp: FiniteMDP, policy: PolicyLike, max_branches: float) -> TreeExpander:
    size = BYTES_PER_STATEFUL_BRANCH if isinstance(policy, StatefulPolicy) else BYTES_PER_BRANCH
    return TreeExpander(mdp, max_branches, "Use value_bounds, or raise max_branches.", size)


def _as_function(expander: TreeExpander, policy: PolicyFunction | Numbers) -> PolicyFunction:
    if callable(policy):
        return policy
    shape = [expander.horizon, expander.mdp.states, expander.mdp.actions]
    try:
        table = as_float_tensor(policy).to(expander.start_states.device)
    except (TypeError, ValueError) as error:
        raise InputError("policy must be a table, a Plan, a function or an agent.") from error
    if list(table.shape) not in (shape, shape[1:]):
        raise InputError(f"policy must have shape {shape[1:]} or {shape}, got {list(table.shape)}.")
    return lambda time, states, totals: table.expand(shape)[time].index_select(0, states)


def _normalize_over_available(mdp: FiniteMDP, states: Tensor, output: Numbers) -> Tensor:
    probabilities, expected = as_float_tensor(output).to(mdp.start), [len(states), mdp.actions]
    if (shape := list(probabilities.shape)) != expected:
        raise InputError(f"policy must return probabilities of shape {expected}, got {shape}.")
    masked = probabilities * mdp.available.index_select(0, states)
    sums = masked.sum(-1, keepdim=True)
    for row in mask_to_indices(~are_distributions(probabilities) | (sums[:, 0] == 0))[:1]:
        raise InputError(
            f"In state {states[row]} the policy returns {probabilities[row].tolist()}."
            " Probabilities must be non-negative, sum to 1 and allow an available action."
        )
    return masked / sums


def _merge_lottery(expander: TreeExpander, totals: Tensor, masses: Tensor) -> Lottery:
    outcomes, inverse = expander.merge_totals(totals)
    return outcomes, torch.zeros_like(outcomes).index_add(0, inverse, masses)


def _select_most_probable(masses: Tensor, max_count: int | None, mass_budget: float) -> Tensor:
    """Mask at most `max_count` masses, excluding the smallest that sum to under `mass_budget`."""
    keep = torch.ones_like(masses, dtype=torch.bool)
    if max_count is not None:
        sorted_masses, order = masses.sort()
        negligible_count = int((sorted_masses.cumsum(0) < mass_budget).sum())
        keep[order[: max(len(masses) - max_count, negligible_count)]] = False
    return keep


def _compute_extreme_reward_to_go(mdp: FiniteMDP, horizon: int, sign: int) -> Tensor:
    """The highest (`sign` 1) or lowest (-1) possible reward-to-go, `[horizon + 1, states]`."""
    impossible = mdp.probabilities == 0
    extremes = mdp.start.new_zeros(horizon + 1, mdp.states)
    for time in reversed(range(horizon)):
        totals = mdp.rewards * mdp.discount**time + extremes[time + 1].take(mdp.next_states)
        extremes[time] = sign * (sign * totals).masked_fill(impossible, -torch.inf).amax((1, 2))
    return extremes
