"""Free, fixed and tied parameters, mapped to an unconstrained vector of about unit scale."""

import copy
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import AffineTransform, Transform, constraints, transform_to

from cptrl.curve import Curve
from cptrl.errors import InputError
from cptrl.preference import Preference, Valuation, copy_unbatched_preference

_DOMAINS = {
    "beta": constraints.positive,
    "noise": constraints.positive,
    "lapse": constraints.unit_interval,
    "discount": constraints.unit_interval,
}
_ALIASES = {"weighting": ("gain_weight", "loss_weight")}
_BOUNDARY_MARGIN = 0.02
_START_STD = 0.5


class ModelParameters(NamedTuple):
    """The parameter values of a batch of decision makers."""

    preference: Preference
    choice_parameters: dict[str, Tensor]
    """Parameters outside the preference, such as beta, each `[batch, 1]`."""


class _Block(NamedTuple):
    """A group of tied parameters, and the slice of theta that they share."""

    names: list[str]
    shape: torch.Size
    transform: Transform
    columns: slice


class ParameterSpace:
    """The map from unconstrained vectors `theta`, `[batch, size]`, to `ModelParameters`.

    Args:
        preference: The family, the fixed values and the initial values.
        choice_parameters: Fixed or initial values of the parameters outside the preference.
        free: Names or groups of the parameters to estimate.
        tied: Equality constraints, each written `"name=name"`.
        outcomes: The task's outcomes, which set the scale of parameters that have a unit.
    """

    def __init__(
        self,
        preference: Preference,
        choice_parameters: Mapping[str, float],
        free: Iterable[str],
        tied: Iterable[str],
        outcomes: Tensor,
    ) -> None:
        self.preference, self.choice_parameters = preference, choice_parameters
        self.outcome_scale = float(outcomes.abs().max()) or 1.0
        values: dict[str, Tensor] = dict(preference.named_parameters(remove_duplicate=False))
        values |= {key: preference.reference.new_tensor(x) for key, x in choice_parameters.items()}
        self._blocks: list[_Block] = []
        self.indices: dict[str, int] = {}
        """The index in theta of each free scalar, by the name that users see."""
        initial_blocks: list[Tensor] = []
        for names in _group_tied_names(values, free, tied):
            transform = self._get_transform(names[0], value := values[names[0]].detach())
            if any(values[name].shape != value.shape for name in names):
                raise InputError(f"{' and '.join(names)} differ in shape, so they cannot be tied.")
            offset = sum(map(len, initial_blocks))
            initial_blocks.append(_unconstrain(transform, value).flatten())
            columns = slice(offset, offset + value.numel())
            self._blocks.append(_Block(names, value.shape, transform, columns))
            for name in names:
                short_name = name.removeprefix("utility.")
                label = name if short_name in values else short_name
                for i in range(value.numel()):
                    self.indices[f"{label}[{i}]" if value.numel() > 1 else label] = offset + i
        if not initial_blocks:
            raise InputError(f"free must name at least one of {', '.join(values)}.")
        excluded = {name for block in self._blocks for name in block.names} | {*choice_parameters}
        self.fixed_names = [x.removeprefix("utility.") for x in values if x not in excluded]
        """The preference's parameters that are not estimated."""
        self.initial_theta = torch.cat(initial_blocks)
        self.size = len(self.initial_theta)
        limits = (torch.full_like(self.initial_theta, x) for x in (-torch.inf, torch.inf))
        self.bounds = tuple(self.constrain(limit).round(decimals=12) for limit in limits)
        self.bounded_mask = (self.bounds[1] - self.bounds[0]).isfinite()
        """True for parameters with two finite bounds, such as the discount, `[size]`."""

    def select_names(self, mask: Tensor) -> list[str]:
        """Name the free parameters where `mask`, `[size]`, is true."""
        return [name for name, index in self.indices.items() if mask[index]]

    def sample_starts(self, count: int, seed: int) -> Tensor:
        """Return `initial_theta` followed by random perturbations of it, `[count, size]`."""
        centre, generator = self.initial_theta.clone(), torch.Generator().manual_seed(seed)
        if "risk_aversion" in self.indices:  # its initial value may be in the wrong unit
            centre[self.indices["risk_aversion"]] = 0
        noise = torch.randn(count - 1, self.size, generator=generator, device="cpu").to(centre)
        return torch.cat([self.initial_theta[None], centre + _START_STD * noise])

    def constrain(self, theta: Tensor) -> Tensor:
        """Map `theta`, `[..., size]`, to parameter values of the same shape."""
        return torch.cat([block.transform(theta[..., block.columns]) for block in self._blocks], -1)

    @torch.enable_grad()
    def compute_derivatives(self, theta: Tensor) -> Tensor:
        """Return the elementwise derivative of `constrain` at `theta`, `[..., size]`."""
        theta = theta.detach().requires_grad_()
        return torch.autograd.grad(self.constrain(theta).sum(), theta)[0]

    def build_parameters(self, theta: Tensor) -> ModelParameters:
        """Build a batch of parameters that is differentiable in `theta`, `[batch, size]`."""
        fixed = {key: theta.new_full([len(theta)], x) for key, x in self.choice_parameters.items()}
        values = fixed | self._unpack(theta)
        choice_parameters = {name: values.pop(name)[:, None] for name in self.choice_parameters}
        return ModelParameters(_batch_preference(self.preference, values), choice_parameters)

    def build_preference(self, theta: Tensor) -> Preference:
        """Build an unbatched preference from `theta`, `[size]`."""
        preference = copy.deepcopy(self.preference)
        preference.load_state_dict(self._unpack(theta), strict=False)
        return preference

    def _unpack(self, theta: Tensor) -> dict[str, Tensor]:
        return {
            name: block.transform(theta[..., block.columns]).view(theta.shape[:-1] + block.shape)
            for block in self._blocks
            for name in block.names
        }

    def _get_transform(self, name: str, value: Tensor) -> Transform:
        owner, _, leaf = name.rpartition(".")
        module = self.preference.get_submodule(owner)
        domains = getattr(module, "domains", {}) if owner else _DOMAINS
        if (domain := domains.get(leaf, constraints.real)) is not constraints.real:
            transform: Transform = transform_to(domain)
            return transform
        scales = {"reference": self.outcome_scale, "utility.risk_aversion": 1 / self.outcome_scale}
        return AffineTransform(0.0, scales.get(name, max(float(value.abs().max()), 1.0)))


def prepare_initial_preference(
    preference: Preference, valuation: Valuation, unit: str | None, device: torch.device
) -> Preference:
    """Copy `preference` to float64 on `device`, labelled with the fit's valuation and unit."""
    copied = copy_unbatched_preference(preference, device).double()
    parts = copied.utility, copied.gain_weight, copied.loss_weight, copied.reference
    return Preference(*parts, valuation=valuation, unit=unit)


def _match_names(names: Iterable[str], pattern: str) -> list[str]:
    """Return the dotted `names` that equal `pattern`, or have it as a prefix or suffix."""
    names, keys = list(names), _ALIASES.get(pattern, (pattern,))
    matches = [x for x in names if any(x.startswith(f"{k}.") or x.endswith(f".{k}") for k in keys)]
    if pattern in names:
        return [pattern]
    # A utility or weighting may have no parameters.
    if not matches and not {*keys} & {"utility", *_ALIASES["weighting"]}:
        raise InputError(f"{pattern!r} is not a parameter. The parameters are {', '.join(names)}.")
    return matches


def list_shape_parameters(preference: Preference) -> list[str]:
    """Name the utility's parameters, except `gain_scale`: a common factor is unidentifiable."""
    parameters = preference.utility.named_parameters("utility", remove_duplicate=False)
    return [name for name, _ in parameters if name != "utility.gain_scale"]


def _group_tied_names(
    values: Mapping[str, Tensor], free: Iterable[str], tied: Iterable[str]
) -> list[list[str]]:
    """Group the free names that are tied explicitly or refer to one `nn.Parameter`."""
    free_names = {name for pattern in free for name in _match_names(values, pattern)}
    group_ids = {name: id(value) for name, value in values.items()}
    for tie in tied:
        if not isinstance(tie, str):
            raise InputError(f"Each entry of tied must be a string 'name=name', got {tie!r}.")
        members = [x for side in tie.split("=") for x in _match_names(values, side.strip())]
        if len(members) < 2 or not free_names.intersection(members):
            raise InputError(f"The tie {tie!r} must join two parameters, of which one is free.")
        merged = {group_ids[name] for name in members}
        group_ids = {name: min(merged) if key in merged else key for name, key in group_ids.items()}
    keys = dict.fromkeys(group_ids[name] for name in values if name in free_names)
    return [[name for name in values if group_ids[name] == key] for key in keys]


def _unconstrain(transform: Transform, value: Tensor) -> Tensor:
    """Invert `transform`, first moving a value on the boundary of its domain inside."""
    low, high = transform(value.new_tensor([-torch.inf, torch.inf]))
    value = value + _BOUNDARY_MARGIN * ((value <= low).double() - (value >= high).double())
    theta: Tensor = transform.inv(value)
    return theta


def _batch_preference(preference: Preference, values: Mapping[str, Tensor]) -> Preference:
    """Return a view of `preference` with some parameters replaced by `[batch, *shape]` values."""
    batch = _bind(preference, {name: x[:, None] for name, x in values.items() if "." not in name})
    for prefix, module in preference.named_modules(remove_duplicate=False):
        subset = _select_prefix(prefix, values) if prefix and "." not in prefix else {}
        owners = (module.get_submodule(name.rpartition(".")[0]) for name in subset)
        if all(isinstance(x, Curve) for x in owners) and all(x.ndim == 1 for x in subset.values()):
            if subset:
                setattr(batch, prefix, _bind(module, {k: x[:, None] for k, x in subset.items()}))
        else:
            rows = zip(*subset.values(), strict=True)
            curves = (_bind(module, dict(zip(subset, row, strict=True))) for row in rows)
            setattr(batch, prefix, _PerRowCurves(curves))
    return batch


def _select_prefix(prefix: str, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.partition(".")[2]: x for name, x in values.items() if name.startswith(f"{prefix}.")
    }


def _bind[Module: nn.Module](module: Module, values: Mapping[str, Tensor]) -> Module:
    """Return a view of `module` with `values` as parameters: a persistent `functional_call`."""
    view = copy.copy(module)
    direct_values = {name: x for name, x in values.items() if "." not in name}
    vars(view)["_parameters"] = {**module._parameters, **direct_values}
    vars(view)["_modules"] = {
        name: _bind(child, child_values)
        if child is not None and (child_values := _select_prefix(name, values))
        else child
        for name, child in module._modules.items()
    }
    return view


class _PerRowCurves(nn.ModuleList):
    """One curve per batch row, for a custom module whose parameters may not broadcast."""

    def forward(self, points: Tensor) -> Tensor:
        rows = points.expand(np.broadcast_shapes(points.shape, (len(self), 1))).unbind(-2)
        return torch.stack([curve(row) for curve, row in zip(self, rows, strict=True)], -2)
