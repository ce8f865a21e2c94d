"""The solver for nested shortfall risk: the fixed point of risk-sensitive Q-learning."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from cptrl.envs.finite import FiniteMDP
from cptrl.errors import InputError
from cptrl.preference import Preference
from cptrl.tabular.nested import improper_policies
from cptrl.tabular.nested.bellman import BellmanOperator
from cptrl.tabular.nested.shortfall_risk import Shortfall
from cptrl.tabular.q_learning.policy import compute_action_probabilities
from cptrl.utils.devices import check_memory
from cptrl.utils.tensors import Numbers, as_float_tensor, validate_column_shape
from cptrl.utils.validation import validate_integer, validate_number

MAX_ITERATIONS = 5000
MEMORY_ADVICE = "Shorten the horizon, or solve fewer preferences at once."
MAX_NEWTON_HORIZON = 1e6
MAX_STALLED_ITERATIONS = 3
MAX_REWARD_SCALE_RATIO = 100
WORKSPACE_TABLE_COUNT = 8
TENSOR_OVERHEAD_BYTES = 500  # significant, since backward induction keeps a tensor per time step


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`. Leading dimensions are the batch, then time for a finite horizon."""

    q: Tensor
    """`[..., states, actions]`: -∞ where an action is unavailable, and 0 in a terminal state."""
    iterations: int
    bellman: BellmanOperator = field(repr=False)

    @property
    def values(self) -> Tensor:
        """max Q, `[..., states]`."""
        return self.q.amax(-1)

    @property
    def is_time_dependent(self) -> bool:
        """Whether `q` has a time dimension."""
        return self.q.ndim > len(self.bellman.batch_shape) + 2

    def policy(self, beta: Numbers | None = None) -> Tensor:
        """Return softmax(β Q), or without `beta` the uniform distribution over greedy actions.

        Args:
            beta: Inverse temperature, a number or a batch `[..., 1]`.
        """
        if beta is not None:
            validate_column_shape("beta", beta := as_float_tensor(beta))
            table_ndim = self.q.ndim - len(self.bellman.batch_shape)
            beta = beta.reshape(beta.shape[:-1] + (1,) * table_ndim)
        return compute_action_probabilities(self.q, beta)

    def influence(self) -> Tensor:
        """Return W, the Jacobian of each Q in its outcomes, `[..., states, actions, outcomes]`.

        Rows sum to 1 and are aligned with the MDP's tables. Those of terminal states and
        unavailable actions are undefined.
        """
        outcome_count = self.q.numel() * self.bellman.rewards.shape[-1]
        check_memory(2 * 8 * outcome_count, self.q.device, MEMORY_ADVICE)
        if not self.is_time_dependent:
            return self.bellman.compute_jacobian(self.values, self.q)
        next_values = pad(self.values[..., 1:, :], (0, 0, 0, 1)).unbind(-2)
        jacobians = map(self.bellman.compute_jacobian, next_values, self.q.unbind(-3))
        return torch.stack(list(jacobians), -4)


@torch.no_grad()
def solve(
    mdp: FiniteMDP,
    preference: Preference,
    acceptance: Numbers = 0.0,
    *,
    discount: Numbers | None = None,
    finite_horizon: bool | None = None,
    warm_start: Numbers | None = None,
    tolerance: float = 1e-10,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Solve Q(x, a) = shortfall(r + γ max_b Q(x', b)), on the device of `mdp`.

    Args:
        mdp: The decision problem.
        preference: Applied at every step. Parameters of shape `[..., 1]` define a batch.
        acceptance: Acceptance level in units of utility, a number or a batch `[..., 1]`.
        discount: Replaces `mdp.discount`; a number or a batch `[..., 1]`.
        finite_horizon: Whether Q depends on time, with no reward after `mdp.horizon`. Defaults
            to True if the horizon can truncate episodes.
        warm_start: The `values` of a similar problem, `[states]` or `[*batch, states]`.
        tolerance: Maximum error, as a fraction of the largest greedy reward plus value.
        max_iterations: Number of iterations after which `InputError` is raised.
    """
    if not isinstance(mdp, FiniteMDP):
        raise InputError("mdp must be a FiniteMDP, such as FiniteMDP.from_gymnasium(env) returns.")
    validate_number("tolerance", tolerance, 0, 1)
    validate_integer("max_iterations", max_iterations, 1)
    gamma = as_float_tensor(mdp.discount if discount is None else discount).to(mdp.start)
    validate_column_shape("discount", gamma)
    if not ((gamma >= 0) & (gamma <= 1)).all():
        raise InputError(f"discount must be a number from 0 to 1, got {gamma.tolist()}.")
    # The valuation's batch shape must cover that of the discount too.
    acceptance = as_float_tensor(acceptance).to(gamma) + torch.zeros_like(gamma)
    valuation = Shortfall(preference, acceptance, mdp.start.device)
    preference.validate_valuation("nested")
    finite_horizon = mdp.truncates if finite_horizon is None else finite_horizon
    _check_table_memory(mdp, valuation.batch_shape, (mdp.horizon or 1) if finite_horizon else 1)
    bellman = BellmanOperator(mdp, valuation, gamma)
    zeros = mdp.start.new_zeros(*bellman.batch_shape, mdp.states)
    if finite_horizon:
        return _run_backward_induction(bellman, zeros)
    values = zeros if warm_start is None else as_float_tensor(warm_start).to(zeros)
    if values.shape not in (zeros.shape, zeros.shape[-1:]) or not values.isfinite().all():
        raise InputError(f"warm_start must be finite values of shape {list(zeros.shape)}.")
    values = (zeros + values).where(~mdp.terminal, 0)
    tolerance = max(tolerance * (1 - float(gamma.max())), improper_policies.ROUNDING_TOLERANCE)
    solution = _find_fixed_point(bellman, values, MAX_NEWTON_HORIZON, tolerance, max_iterations)
    if bellman.is_undiscounted and improper_policies.has_improper_greedy_policy(mdp, solution.q):
        # A zero-reward cycle preserves any value, so use value iteration, which cannot overshoot.
        solution = _find_fixed_point(bellman, zeros, 1.0, tolerance, max_iterations)
        lower_bound = improper_policies.compute_value_lower_bound(bellman, solution.q)
        if lower_bound is not None:
            solution = _find_fixed_point(bellman, lower_bound, 1.0, tolerance, max_iterations)
    return solution


def _check_table_memory(mdp: FiniteMDP, batch_shape: torch.Size, step_count: int) -> None:
    """Q is held twice while its time steps are stacked, in addition to the workspace."""
    table_bytes = 8 * batch_shape.numel() * mdp.states * mdp.actions
    q_bytes = step_count * (2 * table_bytes + TENSOR_OVERHEAD_BYTES)
    check_memory(q_bytes + WORKSPACE_TABLE_COUNT * table_bytes, mdp.start.device, MEMORY_ADVICE)


def _run_backward_induction(bellman: BellmanOperator, values: Tensor) -> Solution:
    if bellman.mdp.horizon is None:
        raise InputError("finite_horizon=True requires an MDP with a horizon.")
    q_by_step = []
    for _ in range(bellman.mdp.horizon):
        q_by_step.append(bellman.compute_q(values))
        values = q_by_step[-1].amax(-1)
    return Solution(torch.stack(q_by_step[::-1], -3), len(q_by_step), bellman)


def _find_fixed_point(
    bellman: BellmanOperator, values: Tensor, max_horizon: float, rtol: float, max_iterations: int
) -> Solution:
    """Damped Newton iteration, with a lookahead of about `newton_horizon` steps.

    The operator is not convex, so undamped steps can cycle. While the residual stalls, the horizon
    shrinks towards 1, which is value iteration, a contraction.
    """
    residual = reward_scale = bellman.rewards.abs().max() + bellman.valuation.offset.abs()
    min_residual = torch.full_like(residual, torch.inf)
    newton_horizon, stall_count = torch.full_like(residual, max_horizon), torch.zeros_like(residual)
    for iteration in range(1, max_iterations + 1):
        tolerance = rtol * (reward_scale + values.abs().amax(-1, keepdim=True))
        root_tolerance = (1e-4 * residual).maximum(tolerance / 10)
        q = bellman.compute_q(values, root_tolerance)
        step = q.amax(-1) - values
        residual = step.abs().amax(-1, keepdim=True)
        if (residual + root_tolerance <= tolerance).all():
            # A prohibitive penalty on an action that is not taken must not loosen the tolerance.
            greedy_scale = bellman.compute_greedy_reward_scale(q)
            if (reward_scale <= MAX_REWARD_SCALE_RATIO * greedy_scale).all():
                return Solution(q, iteration, bellman)
            reward_scale = reward_scale.minimum(greedy_scale)
        if bellman.is_undiscounted and iteration >= 8 and iteration.bit_count() == 1:
            improper_policies.check_bounded_values(bellman, values, step, 100 * tolerance)

        stall_count = (stall_count + 1).where(residual >= min_residual, 0)
        min_residual = min_residual.minimum(residual)
        growth = torch.where(stall_count == 0, 2.0, 1.0)
        growth = growth.where(stall_count <= MAX_STALLED_ITERATIONS, 0.25)
        newton_horizon = (newton_horizon * growth).clamp(1, max_horizon)
        if (newton_horizon > 1).any():
            step = bellman.compute_newton_step(values, q, 1 - 1 / newton_horizon)
        values = values + step * (residual > tolerance / 2)
    raise InputError(
        f"The solver did not converge in {max_iterations} iterations: the residual is"
        f" {residual.max():.3g}. Raise max_iterations, lower the discount or set a horizon."
    )
