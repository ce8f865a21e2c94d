"""Selection of the fastest backend that builds and agrees with the eager one."""

import copy
import warnings
from collections.abc import Sequence

import torch

from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.backend import RolloutBackend
from cptrl.rollouts.backends.eager import EagerBackend
from cptrl.rollouts.backends.manual_backprop.gru import ManualGRU
from cptrl.rollouts.backends.manual_backprop.mlp import ManualMLP
from cptrl.rollouts.backends.triton.backend import TritonBackend
from cptrl.utils.stacking import stack_modules

_FAST_BACKENDS = (TritonBackend, ManualGRU, ManualMLP)
_TOLERANCE = 0.15  # relative; reduced precision stays far below it, and a defect far above
_verification_results: dict[object, bool] = {}


def select_backend(policies: Sequence[Policy], stacked: Policy, name: str) -> RolloutBackend:
    """Create the backend `name` or, if it cannot run these policies, the next slower one.

    Args:
        policies: Each member's policy.
        stacked: The same weights with a leading member axis.
        name: A backend's `name`, or `auto` for the fastest.
    """
    for backend_class in list_backends(policies[0], name):
        if _is_verified(backend_class, policies[0]):
            return backend_class(policies, stacked)
    return EagerBackend(policies, stacked)


def warn_of_fallback(feature: str, error: Exception) -> None:
    """Report that training continues without `feature`. Python shows each message once."""
    reason = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
    warnings.warn(f"Training continues without {feature}. {reason}", RuntimeWarning, stacklevel=1)


def list_backends(policy: Policy, name: str) -> list[type[RolloutBackend]]:
    """Return the fast backends that support `policy`, from `name` down, fastest first."""
    names = [backend_class.name for backend_class in _FAST_BACKENDS]
    start = 0 if name == "auto" else [*names, "eager"].index(name)
    return [x for x in _FAST_BACKENDS[start:] if x.supports(policy)]


def _is_verified(backend_class: type[RolloutBackend], policy: Policy) -> bool:
    key = (
        backend_class,
        policy.kind,
        policy.device,
        policy.input_size,
        policy.readout.weight.shape,
    )
    if key not in _verification_results:
        try:
            _compare_with_eager(backend_class, policy)
            _verification_results[key] = True
        except Exception as error:  # compilers and drivers raise many types
            warn_of_fallback(f"the {backend_class.name} backend", error)
            _verification_results[key] = False
    return _verification_results[key]


@torch.inference_mode(False)
def _compare_with_eager(backend_class: type[RolloutBackend], policy: Policy) -> None:
    """Raise if readouts or gradients on a small random batch differ from autograd's."""
    policy = copy.deepcopy(policy).to(policy.device).requires_grad_()  # `to` compacts cuDNN weights
    generator = torch.Generator(policy.device).manual_seed(0)
    weight = policy.readout.weight.data
    for tensor in (*policy.parameters(), policy.scaler.shift, policy.scaler.scale):
        tensor.data.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)
    inputs, readout_gradients = (
        weight.new_empty(3, 1, size, 32).normal_(generator=generator)
        for size in (policy.input_size, len(weight))
    )
    stacked, results = stack_modules([policy]), []
    for backend in (backend_class([policy], stacked), EagerBackend([policy], stacked)):
        readouts = backend.forward_sequence(inputs)
        gradients = backend.backpropagate(inputs, readout_gradients)
        results.append((readouts, torch.cat([gradient.flatten() for gradient in gradients])))
    for actual, expected in zip(*results, strict=True):
        if not (error := actual.dist(expected) / expected.norm()) < _TOLERANCE:
            raise ArithmeticError(f"Its results differ from the eager backend's by {error:.1%}.")
