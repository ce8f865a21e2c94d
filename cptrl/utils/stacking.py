"""Modules of one architecture as a single module with a leading member axis."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def stack_modules[Module: nn.Module](members: Sequence[Module]) -> Module:
    """Return a module whose state tensors are `[members, ...]` and share memory with `members`.

    An in-place update of the result therefore updates each member, until that member is stacked
    again. Only methods that accept the extra axis may be called on the result.
    """
    replacements: dict[int, object] = {}
    for sources in zip(*map(_list_state_tensors, members), strict=True):
        first, stacked = sources[0], sources[0].data.unsqueeze(0)  # keeps cuDNN's weight buffer
        if len(sources) > 1:
            stacked = torch.stack([source.data for source in sources])
            for source, row in zip(sources, stacked, strict=True):
                source.data = row
        is_parameter = isinstance(first, nn.Parameter)
        replacements[id(first)] = (
            nn.Parameter(stacked, first.requires_grad) if is_parameter else stacked
        )
    return copy.deepcopy(members[0], replacements)


def _list_state_tensors(module: nn.Module) -> list[Tensor]:
    values = module.state_dict(keep_vars=True).values()
    return list({id(x): x for x in values if isinstance(x, Tensor)}.values())
