"""Observed responses by subject and stimulus, and their aggregation into counts."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cptrl.errors import InputError
from cptrl.utils.devices import check_memory

Integers = NDArray[np.int64]


class ResponseCounts(NamedTuple):
    """Counts over each subject's own stimuli, padded to equal length with zero counts."""

    stimuli: Tensor
    """Stimulus indices, `[subjects, stimuli]`."""
    counts: Tensor
    """`[subjects, stimuli, responses]`."""
    weighted_counts: Tensor
    """The counts times their weights in the loss, normalised to each subject's total count."""
    squared_weights: Tensor
    """The sum of squared weights for each stimulus, `[subjects, stimuli]`."""
    row_weights: Tensor
    """Each row's contribution to `weighted_counts`, `[rows]`."""


class Observations(NamedTuple):
    """Arrays with one entry per row of the data."""

    subject_indices: Integers
    stimuli: Integers
    responses: Integers
    counts: NDArray[Any]
    """Fractional if they come from a share that is no multiple of 1 / n."""
    weights: NDArray[np.float64]

    def aggregate(self, response_count: int, is_kl: bool, device: torch.device) -> ResponseCounts:
        """Count responses. `is_kl` weights all stimuli equally, which gives the KL loss."""
        subjects, stimulus_count = self.subject_indices, int(self.stimuli.max()) + 1
        pairs, row_pairs = np.unique(subjects * stimulus_count + self.stimuli, return_inverse=True)
        pair_subjects = pairs // stimulus_count
        slots = np.arange(len(pairs)) - np.searchsorted(pair_subjects, pair_subjects)

        def normalize_groups(values: Any, groups: Integers) -> Any:
            return values / np.bincount(groups, values * self.counts).clip(min=1e-300)[groups]

        weights = normalize_groups(self.weights, row_pairs) if is_kl else self.weights
        weights = normalize_groups(weights, subjects) / normalize_groups(1.0, subjects)
        shape = int(pair_subjects[-1]) + 1, int(slots.max()) + 1, response_count
        advice = "Fit fewer subjects at once, or separately from those with the most decisions."
        check_memory(4 * 8 * math.prod(shape), "cpu", advice)
        cells = np.ravel_multi_index((subjects, slots[row_pairs], self.responses), shape)
        counts, weighted_counts, squared_weights = (
            np.bincount(cells, self.counts * x, math.prod(shape)).reshape(shape)
            for x in (1.0, weights, np.where(self.counts > 0, weights, 0) ** 2)
        )
        stimuli = np.full(shape[:2], self.stimuli[0])
        stimuli[pair_subjects, slots] = pairs % stimulus_count
        arrays = stimuli, counts, weighted_counts, squared_weights.sum(-1), self.counts * weights
        return ResponseCounts._make(torch.from_numpy(array).to(device) for array in arrays)


def index_subjects(subjects: Any, row_count: int) -> tuple[Integers, list[Any] | None]:
    """Return each row's subject index, in order of first appearance, and the subject ids."""
    if subjects is None:
        return np.zeros(row_count, np.int64), None
    indices, subject_ids = pd.factorize(pd.Series(as_column("subjects", subjects, row_count)))
    if (indices < 0).any():
        raise InputError(f"subjects[{indices.argmin()}] is empty. Give every decision a subject.")
    return indices, subject_ids.tolist()


def as_column(name: str, values: Any, row_count: int | None = None) -> NDArray[Any]:
    """Convert the argument `name`, a list, array, tensor or Series, to a 1-D array."""
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except ValueError:  # ragged lists
        array = np.empty(())
    if array.ndim != 1 or row_count not in (None, len(array)):
        length = "" if row_count is None else f", {row_count:,} like states"
        raise InputError(f"{name} must be 1-D, with an entry for each decision{length}.")
    return array
