"""The base class of utilities and weightings: named parameters, each with a domain."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn
from torch.distributions import constraints

from cptrl.errors import InputError
from cptrl.utils.tensors import Numbers, as_float_tensor


def as_parameter(name: str, value: Numbers, domain: constraints.Constraint) -> nn.Parameter:
    """Validate `value` and freeze it as float64. An `nn.Parameter` is returned unchanged."""
    if not isinstance(value, nn.Parameter):
        value = nn.Parameter(as_float_tensor(value).detach().double().clone(), requires_grad=False)
    if not (value.isfinite().all() and domain.check(value).all()):
        low, high = getattr(domain, "lower_bound", "-∞"), getattr(domain, "upper_bound", "∞")
        raise InputError(f"{name} must be between {low} and {high}, not {value.tolist()}.")
    return value


class Curve(nn.Module):
    """An elementwise function with named parameters.

    Parameters are frozen until `requires_grad_()` is called on one or on the module. One of shape
    `[..., 1]` makes a batch of curves, which broadcasts against points of shape `[..., n]`.

    A subclass maps each parameter's name to its constraint in `domains`, and defines
    `formula(points, *parameters)`, which receives the parameters in that order.
    """

    domains: ClassVar[dict[str, constraints.Constraint]] = {}
    formula: Callable[..., Tensor]

    def __init__(self, **parameters: Numbers) -> None:
        super().__init__()
        for name, value in parameters.items():
            label = f"{type(self).__name__}'s {name}"
            self.register_parameter(name, as_parameter(label, value, self.domains[name]))

    def forward(self, points: Numbers) -> Tensor:
        points = as_float_tensor(points)
        return self.formula(points, *(getattr(self, name).to(points) for name in self.domains))

    def get_arguments(self) -> dict[str, object]:
        """Return the constructor's keyword arguments, as Python numbers and lists."""
        return {name: getattr(self, name).tolist() for name in self.domains}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.get_arguments().items())
