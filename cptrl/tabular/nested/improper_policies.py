"""Improper (non-terminating) policies in undiscounted problems."""

import torch
from torch import Tensor

from cptrl.envs.finite import FiniteMDP
from cptrl.errors import InputError
from cptrl.tabular.nested.bellman import BellmanOperator

PENALTY_SCALE = 1e8
MAX_PRUNING_ITERATIONS = 12
TIE_TOLERANCE, ROUNDING_TOLERANCE = 1e-7, 1e-13


def has_improper_greedy_policy(mdp: FiniteMDP, q: Tensor) -> bool:
    """Return whether some policy that is greedy in `q` never terminates from some state."""
    nonterminal = ~mdp.terminal.expand(q.shape[:-1])
    return bool(_find_closed_subset(mdp, nonterminal, _get_greedy_mask(q), under_all=False).any())


def compute_value_lower_bound(bellman: BellmanOperator, q: Tensor) -> Tensor | None:
    """Return a lower bound on the attainable values, or None if greedy policies attain max `q`.

    Value iteration has an implicit horizon, so an agent with a zero-reward cycle is credited with
    a gain whose cost falls after it. From this bound, it rises to the attainable values.
    """
    mdp, values, greedy = bellman.mdp, q.amax(-1), _get_greedy_mask(q)
    positive = values > TIE_TOLERANCE * values.abs().amax(-1, keepdim=True)
    unattained = _find_closed_subset(mdp, positive, greedy, under_all=True)
    if not unattained.any():
        return None
    # Greedy actions attain a state's value minus that of the cycle that they end in.
    attained = _find_closed_subset(mdp, ~unattained, greedy, under_all=True)
    lower_bound = values.where(attained, values - values.amax(-1, keepdim=True))
    one_step_q = bellman.compute_q(torch.zeros_like(values))
    costless = one_step_q >= -ROUNDING_TOLERANCE * bellman.compute_greedy_reward_scale(q)[..., None]
    can_cycle = _find_closed_subset(mdp, torch.ones_like(attained), costless, under_all=False)
    return lower_bound.where(~can_cycle, lower_bound.clamp(min=0))


def check_bounded_values(
    bellman: BellmanOperator, values: Tensor, residuals: Tensor, tolerance: Tensor
) -> None:
    """Raise if the values of some states provably diverge, given their Bellman `residuals`.

    A set's values diverge if each still rises in a backup when all other states are penalised:
    the operator is monotone and translation-invariant, so they rise in every later backup too.
    """
    penalty = PENALTY_SCALE * (bellman.rewards.abs().max() + residuals.abs().amax(-1, keepdim=True))
    for sign, verb in ((1, "gains"), (-1, "loses")):
        drift = sign * residuals
        candidates = drift > (drift.amax(-1, keepdim=True) / 2).maximum(tolerance)
        for _ in range(MAX_PRUNING_ITERATIONS):
            if not candidates.any():
                break
            backup = bellman.compute_q(values.where(candidates, values - sign * penalty)).amax(-1)
            diverging = candidates & (sign * (backup - values) > drift / 2)
            if diverging.equal(candidates):
                raise InputError(
                    f"The problem has no finite value: from state {diverging.nonzero()[0, -1]} the"
                    f" agent {verb} without bound. Set a discount below 1 or a horizon."
                )
            candidates = diverging


def _get_greedy_mask(q: Tensor) -> Tensor:
    values = q.amax(-1, keepdim=True)
    return q >= values - TIE_TOLERANCE * values.abs().amax(-2, keepdim=True)


def _find_closed_subset(mdp: FiniteMDP, states: Tensor, actions: Tensor, under_all: bool) -> Tensor:
    """The largest subset of `states` that is closed under all, or under some, of `actions`."""
    while True:
        stays = (states[..., mdp.next_states] | (mdp.probabilities == 0)).all(-1)
        subset = states & ((~actions | stays).all(-1) if under_all else (actions & stays).any(-1))
        if subset.equal(states):
            return states
        states = subset
