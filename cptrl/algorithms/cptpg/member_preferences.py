"""The preferences of a population's members, as one that values `[members, episodes]`."""

import copy
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from cptrl.preference import Preference
from cptrl.storage.preference_file import describe_preference


class _MemberwiseCurve(nn.Module):
    """Applies each of `curves` to its own consecutive rows of `[members, n]`."""

    def __init__(self, curves: Sequence[nn.Module], row_counts: list[int]) -> None:
        super().__init__()
        self.curves, self.row_counts = nn.ModuleList(curves), row_counts

    def forward(self, points: Tensor) -> Tensor:
        blocks = points.expand(sum(self.row_counts), -1).split(self.row_counts)
        return torch.cat([curve(x) for curve, x in zip(self.curves, blocks, strict=True)])


def combine_preferences(preferences: Sequence[Preference]) -> Preference:
    """Combine one preference a member. Consecutive members with equal ones share calls."""
    groups = [list(group) for _, group in groupby(preferences, _get_identity)]
    if len(groups) == 1:
        return preferences[0]
    combined, row_counts = copy.deepcopy(preferences[0]), list(map(len, groups))
    for name in ("utility", "gain_weight", "loss_weight"):
        curves = [group[0].get_submodule(name) for group in groups]
        setattr(combined, name, _MemberwiseCurve(curves, row_counts))
    combined.reference.data = torch.stack([x.reference.data.view(1) for x in preferences])
    return combined


def _get_identity(preference: Preference) -> object:
    description = describe_preference(preference)
    return id(preference) if "custom" in str(description) else description
