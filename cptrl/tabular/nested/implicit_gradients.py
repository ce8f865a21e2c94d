"""Implicit differentiation of the solver's fixed point, by one sparse linear solve."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor
from torch.nn.functional import pad

from cptrl.envs.finite import FiniteMDP
from cptrl.errors import InputError
from cptrl.preference import Preference
from cptrl.tabular.nested.shortfall_risk import drop_impossible_outcomes
from cptrl.tabular.nested.solver import MEMORY_ADVICE, Solution, solve
from cptrl.utils.devices import check_memory
from cptrl.utils.tensors import Numbers, as_float_tensor

BYTES_PER_OUTCOME = 200  # peak of a backward pass, per outcome of each entry of Q


def differentiable_q(
    mdp: FiniteMDP,
    preference: Preference,
    acceptance: Numbers = 0.0,
    *,
    discount: Numbers | None = None,
    rewards: Numbers | None = None,
    **options: Any,
) -> Tensor:
    """Return the `q` of `solve`, differentiable in every argument but `mdp` and `options`.

    Args:
        mdp, preference, acceptance, discount: As for `solve`.
        rewards: Replaces `mdp.rewards`, `[states, actions, outcomes]`.
        **options: Passed to `solve`.
    """
    if rewards is not None and isinstance(mdp, FiniteMDP):
        mdp = mdp.with_rewards(rewards)
    solution = solve(mdp, preference, acceptance, discount=discount, **options)
    return attach_gradients(solution, acceptance, discount, rewards)


def attach_gradients(
    solution: Solution,
    acceptance: Numbers = 0.0,
    discount: Numbers | None = None,
    rewards: Numbers | None = None,
) -> Tensor:
    """Return `solution.q` with the gradient dQ = h + γ W dV, where dV = dQ(greedy action).

    The other arguments must hold the values that `solution` was solved for. With a finite horizon,
    each (time, state) pair counts as one state.
    """
    bellman, mdp = solution.bellman, solution.bellman.mdp
    batch_shape, new_axes = bellman.batch_shape, [None] * len(bellman.batch_shape)
    outcome_count = solution.q.numel() * mdp.rewards.shape[-1]
    check_memory(outcome_count * BYTES_PER_OUTCOME, solution.q.device, MEMORY_ADVICE)
    gamma = bellman.discount if discount is None else as_float_tensor(discount).to(mdp.start)
    rewards = mdp.rewards if rewards is None else as_float_tensor(rewards).to(mdp.rewards)
    rewards = drop_impossible_outcomes(rewards, mdp.probabilities)
    q = solution.q if solution.is_time_dependent else solution.q.unsqueeze(-3)
    q = q.movedim((-3, -2, -1), (0, 1, 2))  # [T, S, A, *batch], since `Shortfall` takes rows first
    # The values at time `horizon` are 0, and come from padding.
    next_times = torch.arange(len(q), device=q.device) + solution.is_time_dependent
    next_rows = next_times.view(-1, 1, 1, 1) * mdp.states + bellman.next_states.view_as(rewards)

    def gather_next(values: Tensor) -> Tensor:
        """`[T, S, *batch] -> [T, S, A, *batch, outcomes]`."""
        values = pad(values.flatten(0, 1), (0, 0) * len(batch_shape) + (0, mdp.states))
        next_values = values.index_select(0, next_rows.flatten())
        return next_values.view(*next_rows.shape, *batch_shape).movedim(3, -1)

    values, greedy = q.max(2, keepdim=True)
    outcomes = rewards[:, :, *new_axes] + gamma * gather_next(values.squeeze(2))
    probabilities, acceptance = mdp.probabilities[:, :, *new_axes], as_float_tensor(acceptance)
    finite_q = q.nan_to_num(neginf=0.0)
    direct, jacobian = bellman.valuation.compute_gradient_surrogate(
        outcomes, probabilities, finite_q, acceptance.to(q)
    )
    active = (mdp.available & ~mdp.terminal[:, None])[:, :, *new_axes]
    direct, weights = direct.where(active, 0), jacobian * active.unsqueeze(-1) * gamma.detach()

    batch_indices = torch.arange(batch_shape.numel(), device=q.device).view(*batch_shape, 1)
    columns = next_rows[:, :, :, *new_axes] * batch_shape.numel() + batch_indices
    factors = _factorize(*(x.take_along_dim(greedy.unsqueeze(-1), 2) for x in (weights, columns)))
    value_gradients = _apply_resolvent(direct.gather(2, greedy).squeeze(2), factors, False)
    q = q + direct + (weights * gather_next(value_gradients)).sum(-1)
    return q.movedim((0, 1, 2), (-3, -2, -1)).reshape(solution.q.shape)


def _factorize(weights: Tensor, columns: Tensor) -> Any:
    """The LU factors of I - P, where P has `weights` at those `columns` that are in range."""
    size, outcome_count = weights[..., 0].numel(), weights.shape[-1]
    entries, indices = (x.flatten().numpy(force=True) for x in (weights, columns))
    mask = (entries != 0) & (indices < size)
    rows = np.arange(size).repeat(outcome_count)
    matrix = sparse.csc_array((entries[mask], (rows[mask], indices[mask])), shape=(size, size))
    try:
        return splu(sparse.eye_array(size, format="csc") - matrix)
    except RuntimeError:
        raise InputError(
            "The greedy policy never terminates, so Q has no gradient."
            " Set a discount below 1 or a horizon."
        ) from None


class _Resolvent(torch.autograd.Function):
    """x -> (I - P)⁻¹ x. The backward pass solves the transposed system with the same factors."""

    @staticmethod
    def forward(context: Any, vector: Tensor, factors: Any, transposed: bool) -> Tensor:
        context.adjoint = factors, not transposed
        solution = factors.solve(vector.flatten().numpy(force=True), "T" if transposed else "N")
        return torch.from_numpy(solution).view(vector.shape).to(vector.device)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _apply_resolvent(gradients[0], *context.adjoint), None, None


_apply_resolvent: Callable[[Tensor, Any, bool], Tensor] = _Resolvent.apply
