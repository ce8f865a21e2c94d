"""The minimum-norm reward change that makes a fitted agent meet a target policy."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from cptrl.envs.finite import FiniteMDP
from cptrl.errors import InputError
from cptrl.inverse.models.likelihood import predict_softmax
from cptrl.inverse.models.mdp_choice import MDPFit
from cptrl.tabular.nested.implicit_gradients import differentiable_q
from cptrl.utils.devices import check_memory
from cptrl.utils.tensors import Numbers, as_float_tensor
from cptrl.utils.validation import validate_integer, validate_number

_FEASIBILITY_TOLERANCE = 1e-5
_SLSQP_BYTES = 68  # dense workspace per pair of variables


class Incentives(NamedTuple):
    bonus: Tensor
    """The amount added to each reward, `[states, actions]`."""
    policy: Tensor
    """The agent's policy with the bonus."""
    mdp: FiniteMDP
    """The MDP with the bonus."""


def design_incentives(
    fit: MDPFit, target: Mapping[tuple[int, ...], float], adjustable: Numbers | None = None
) -> Incentives:
    """Find the bonus of minimum Euclidean norm under which the fitted agent meets `target`.

    The constraints are not convex, so the result is a local optimum.

    Args:
        fit: The result of `inverse.fit` for one subject.
        target: Minimum probabilities by `(state, action)`, or `(time, state, action)` if the MDP
            has a horizon.
        adjustable: A mask of the rewards that may change, broadcast to `[states, actions]`.
    """
    if not isinstance(fit, MDPFit) or len(fit.estimate.theta) > 1:
        raise InputError("fit must be inverse.fit's result for one subject: see fit.of(subject).")
    if fit.arbitrary:  # parameters that agree on these rewards need not agree on others
        raise InputError(
            f"The data do not identify {', '.join(fit.arbitrary)}, so the effect of an incentive is"
            " unknown. Fit again with fewer parameters in free."
        )
    mdp, parameters = fit.mdp, fit.likelihood.space.build_parameters(fit.estimate.theta)
    indices, minimums = _parse_target(target, fit.policy.shape[-2 - mdp.truncates :], mdp)
    mask = mdp.available & ~mdp.terminal[:, None]
    if adjustable is not None:
        adjustable_mask = as_float_tensor(adjustable).to(mask.device) != 0
        if adjustable_mask.shape not in (mask.shape, mask.shape[1:], (mdp.states, 1)):
            raise InputError(f"adjustable must be a mask of shape {list(mask.shape)}.")
        mask = mask & adjustable_mask
    if not mask.any():
        raise InputError("adjustable must select at least one available action's reward.")
    variable_count = int(mask.sum())
    check_memory(_SLSQP_BYTES * variable_count**2, "cpu", "Make fewer rewards adjustable.")
    preference, values = parameters
    acceptance, discount = values["acceptance"], values["discount"]
    scale = 1 / fit.beta  # the reward change that moves a choice's log odds by about 1

    def apply_bonus(variables: Tensor) -> tuple[Tensor, Tensor]:
        bonus = variables.new_zeros(mask.shape).masked_scatter(mask, variables * scale)
        rewards = mdp.rewards + bonus.unsqueeze(-1)
        q = differentiable_q(mdp, preference, acceptance, discount=discount, rewards=rewards)
        return bonus, predict_softmax(q.flatten(1, -2), parameters, q).log_densities.view_as(q[0])

    @lru_cache(1)
    @torch.enable_grad()
    def compute_slack(point: tuple[float, ...]) -> tuple[Any, Any]:
        variables = mdp.start.new_tensor(point, requires_grad=True)
        slack = apply_bonus(variables)[1][indices] - minimums.log()
        gradients = [torch.autograd.grad(x, variables, retain_graph=True)[0] for x in slack]
        return slack.numpy(force=True), torch.stack(gradients).numpy(force=True)

    solution = _minimize_norm(compute_slack, variable_count)
    bonus, log_policy = apply_bonus(mdp.start.new_tensor(solution))
    modified_mdp = mdp.with_rewards(mdp.rewards + bonus.unsqueeze(-1))
    return Incentives(bonus, log_policy.exp() * mdp.available, modified_mdp)


def _minimize_norm(compute_slack: Callable[[tuple[float, ...]], tuple[Any, Any]], size: int) -> Any:
    """Find the minimum-norm point with nonnegative slack. `compute_slack` adds its Jacobian."""

    def compute_violation(point: Any) -> tuple[float, Any]:
        slack, jacobian = compute_slack(tuple(point))
        violations = slack.clip(max=0)
        return violations @ violations / 2, violations @ jacobian

    # SLSQP is very slow to detect infeasibility, so first search for a feasible point.
    result = scipy.optimize.minimize(
        compute_violation, np.zeros(size), jac=True, method="L-BFGS-B", tol=1e-12
    )
    if result.fun < _FEASIBILITY_TOLERANCE:
        limits: Any = {
            "type": "ineq",
            "fun": lambda x: compute_slack(tuple(x))[0],
            "jac": lambda x: compute_slack(tuple(x))[1],
        }
        result = scipy.optimize.minimize(
            lambda x: x @ x / 2,
            result.x,
            jac=np.copy,
            method="SLSQP",
            constraints=limits,
            tol=1e-10,
        )
    if not (result.success and compute_slack(tuple(result.x))[0].min() > -_FEASIBILITY_TOLERANCE):
        raise InputError(
            "No change of the adjustable rewards was found that reaches the target. Lower the"
            " target, or make more rewards adjustable."
        )
    return result.x


def _parse_target(
    target: Mapping[tuple[int, ...], float], shape: torch.Size, mdp: FiniteMDP
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Return an index into the policy, and the minimum probabilities at that index."""
    axes = ("time", "state", "action")[-len(shape) :]
    keys = list(target) if isinstance(target, Mapping) else []
    if not keys or any(not isinstance(key, tuple) or len(key) != len(axes) for key in keys):
        raise InputError(f"target must map each ({', '.join(axes)}) to a probability.")
    for key in keys:
        for axis, index, size in zip(axes, key, shape, strict=True):
            validate_integer(f"A target's {axis}", index, 0, size - 1)
        validate_number("A target probability", target[key], 1e-9, 0.999999)
        if not mdp.available[key[-2:]] or mdp.terminal[key[-2]]:
            raise InputError(f"State {key[-2]} does not offer the target's action {key[-1]}.")
    indices = torch.tensor(keys, device=mdp.start.device).unbind(-1)
    return indices, mdp.start.new_tensor(list(target.values()))
