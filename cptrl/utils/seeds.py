"""Independent random streams from one seed."""

from typing import NamedTuple

import numpy as np

from cptrl.utils.validation import validate_integer


class Seeds(NamedTuple):
    weights: int
    validation: int
    acting: int
    training: int


def spawn_seeds(seed: int) -> Seeds:
    """Derive a learner's streams from the user's `seed`."""
    validate_integer("seed", seed, 0)
    return Seeds._make(np.random.SeedSequence(seed).generate_state(4).tolist())


def derive_seed(*indices: int) -> int:
    """Hash non-negative integers, such as a seed and an iteration, into a 63-bit seed."""
    return int(np.random.SeedSequence(indices).generate_state(1, np.uint64)[0]) >> 1
