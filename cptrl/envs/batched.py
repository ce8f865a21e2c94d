"""The protocol of an environment that steps a whole batch of episodes as tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import gymnasium
import torch
from torch import Tensor


class Step(NamedTuple):
    """What `reset` and `step` return. The first dimension of every tensor is the episode."""

    state: Any
    """Arbitrary environment state, passed unmodified to the next `step` call."""
    observation: Any
    """A tensor `[episodes, *space.shape]`, or a dict or tuple of them for such a space."""
    reward: Tensor | None = None
    """`[episodes]`. None from `reset`."""
    done: Tensor | None = None
    """`[episodes]`, true where this step ended the episode. None if all last the full horizon."""
    action_mask: Tensor | None = None
    """`[episodes, choices]`, true where an action is allowed next. None if all are allowed."""
    truncated: Tensor | None = None
    """`[episodes]`, true where `done` is a truncation and `observation` is the final observation.
    Only Q-learning reads it. If None, `done` always means a terminal state."""


@runtime_checkable
class BatchedEnv(Protocol):
    """A batch of episodes stepped in parallel, with explicit state and no automatic reset.

    Tensors are created on `generator.device`, and all randomness comes from `generator`. Keep
    constant tensors as buffers of an `nn.Module`, which learners move to their device. An episode
    that is done is still stepped, and its later outputs are ignored.

    `EnvCapabilities` lists the optional attributes.
    """

    observation_space: gymnasium.Space[Any]
    """The space of one episode's observation."""
    action_space: gymnasium.Space[Any]
    """The space of one episode's action."""
    horizon: int
    """The maximum number of steps in an episode."""

    def reset(self, episodes: int, generator: torch.Generator) -> Step:
        """Start a batch of `episodes` episodes, and return their initial observations."""

    def step(self, state: Any, action: Tensor, generator: torch.Generator) -> Step:
        """Advance `state` by one step with `action`, `[episodes, *action_space.shape]`."""


@dataclass(frozen=True)
class EnvCapabilities:
    """The optional attributes of a `BatchedEnv`, with their defaults filled in."""

    has_expensive_steps: bool = False
    """The attribute `slow`: steps run outside torch, and cost more than gradient steps."""
    max_episode_count: int | None = None
    """The attribute `max_episodes`: the largest batch that one `reset` accepts."""
    validate_unit: Callable[[str | None], None] = lambda unit: None
    """The method `require_unit`: raises if a preference's unit differs from that of the rewards."""
    get_data_ranges: Callable[[], list[tuple[str, str]]] = list
    """The method of that name: the first and last timestamp of each series of historical data
    that episodes are drawn from, as ISO 8601 text. Agents record them."""
    count_data_steps: Callable[[], int | None] = lambda: None
    """The method of that name: if episodes are windows of historical data, the number of steps in
    that data. It limits the effective sample size of an evaluation."""


def get_capabilities(env: BatchedEnv) -> EnvCapabilities:
    """Read the optional attributes of `env`. A wrapper forwards them as one, `capabilities`."""
    return getattr(env, "capabilities", None) or EnvCapabilities(
        getattr(env, "slow", False),
        getattr(env, "max_episodes", None),
        getattr(env, "require_unit", None) or EnvCapabilities.validate_unit,
        getattr(env, "get_data_ranges", list),
        getattr(env, "count_data_steps", None) or EnvCapabilities.count_data_steps,
    )
