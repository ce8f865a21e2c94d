"""Action masks in the formats of Gymnasium and sb3-contrib environments."""

from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from cptrl.envs.spaces import get_discrete_ranges
from cptrl.errors import InputError


class ActionMasks:
    """The current action masks of a batch.

    Attributes:
        allowed: `[episodes, choices]`, with the action's components concatenated. None until the
            environment provides a mask, and always None for a Box action space.
    """

    def __init__(self, space: Space[Any], episode_count: int) -> None:
        self.allowed: NDArray[np.bool_] | None = None
        self._episode_count = episode_count
        self._ranges = [] if isinstance(space, spaces.Box) else get_discrete_ranges(space)
        *self._offsets, self._choice_count = accumulate((n for _, n in self._ranges), initial=0)

    def set_mask(self, episode_index: int, mask: Any) -> None:
        """Store the mask for one episode's next action. None allows every action."""
        if mask is not None and self._ranges:
            if not isinstance(mask, np.ndarray):  # possibly one array per action component
                mask = np.concatenate(list(mask), axis=None)
            if mask.size != (expected := self._choice_count):
                raise InputError(f"action_mask must have {expected} entries, got {mask.size}.")
            if self.allowed is None:
                self.allowed = np.ones((self._episode_count, expected), dtype=bool)
        if self.allowed is not None:
            self.allowed[episode_index] = True if mask is None else mask.ravel()

    def validate_nonempty(self) -> None:
        """Raise `InputError` if a mask forbids every choice of an action component."""
        allowed = self.allowed
        if allowed is not None and not np.logical_or.reduceat(allowed, self._offsets, 1).all():
            raise InputError("action_mask allows no action in an active episode.")

    def get_first_allowed_actions(self) -> NDArray[Any]:
        """Return the first allowed value of each action component, `[episodes, components]`."""
        assert self.allowed is not None
        masks = np.split(self.allowed, self._offsets[1:], axis=1)
        pairs = zip(masks, self._ranges, strict=True)
        return np.stack([start + mask.argmax(1) for mask, (start, _) in pairs], axis=1)
