"""Step-by-step inference on arrays: a learner's `predict` and `distribution`."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import NDArray
from torch import Tensor

from cptrl.envs.spaces import get_batch_shape
from cptrl.errors import InputError
from cptrl.policies.actor_critic import Policy
from cptrl.utils.tensors import Numbers, as_float_tensor


class PolicyState(NamedTuple):
    """The history of a batch of episodes. It is immutable, so a caller may reuse it."""

    time: int
    cumulative_reward: Tensor
    hidden_state: Any

    def select(self, indices: Tensor) -> Self:
        """Return the state of the episodes at `indices`, which may repeat."""
        indices = indices.to(self.cumulative_reward.device)

        def select_hidden(hidden_state: Any) -> Any:
            if isinstance(hidden_state, tuple):
                return tuple(map(select_hidden, hidden_state))
            return None if hidden_state is None else hidden_state.index_select(-2, indices)

        hidden_state = select_hidden(self.hidden_state)
        return type(self)(self.time, self.cumulative_reward[indices], hidden_state)


class Predictor:
    """Runs a policy on one observation or a batch, with its own random generator."""

    def __init__(self, policy: Policy, seed: int) -> None:
        self.policy, self.head, self.device = policy, policy.head, policy.device
        self._action_dtype = policy.action_space.dtype
        self.generator = torch.Generator(self.device).manual_seed(seed)

    @torch.inference_mode()
    def predict(
        self,
        observation: Any,
        state: PolicyState | None = None,
        *,
        reward: Numbers | None = None,
        deterministic: bool = False,
        action_mask: Numbers | None = None,
    ) -> tuple[Any, PolicyState]:
        """Sample an action.

        Args:
            observation: One observation, or a batch with the episode as the first axis.
            state: The state that the previous call returned, or None at an episode's start.
            reward: The reward of the previous action, one an episode. Required with `state`.
            deterministic: Return the mode. That is a different policy from the one trained, whose
                optimum can be stochastic.
            action_mask: `[choices]` or `[episodes, choices]`, true where an action is allowed.

        Returns:
            The action or actions, and the state for the next call.
        """
        parameters, mask, state, is_batch = self._step(observation, state, reward, action_mask)
        head, noise = self.head, None
        if not deterministic:
            shape = (head.action_dim, parameters.shape[-1])
            noise = parameters.new_empty(shape).uniform_(generator=self.generator)
        action = head.convert_actions(head.sample_actions(parameters, mask, noise)).cpu().numpy()
        action = action.astype(self._action_dtype, copy=False)
        if isinstance(space := self.policy.action_space, Box):  # float32 can round past a bound
            action = action.clip(space.low, space.high)
        return (action if is_batch else action[0]), state

    @torch.inference_mode()
    def distribution(
        self,
        observation: Any,
        state: PolicyState | None = None,
        *,
        reward: Numbers | None = None,
        action_mask: Numbers | None = None,
    ) -> tuple[NDArray[np.float32], PolicyState]:
        """As `predict`, but return probabilities, or for a Box the mean and standard deviation."""
        parameters, mask, state, is_batch = self._step(observation, state, reward, action_mask)
        result = self.head.get_parameters(parameters, mask).numpy(force=True)
        return (result if is_batch else result[0]), state

    def _step(
        self,
        observation: Any,
        state: PolicyState | None,
        reward: Numbers | None,
        action_mask: Numbers | None,
    ) -> tuple[Tensor, Tensor | None, PolicyState, bool]:
        policy = self.policy
        batch_shape = get_batch_shape(policy.observation_space, observation)
        episode_count = batch_shape[0] if batch_shape else 1
        if state is None:
            time, hidden_state = 0, None
            cumulative_reward = torch.zeros(episode_count, dtype=torch.float32, device=self.device)
        else:
            time, hidden_state = state.time + 1, state.hidden_state
            cumulative_reward = self._add_reward(state.cumulative_reward, reward, episode_count)
        if time >= policy.horizon:
            raise InputError(
                f"The agent's episodes last at most {policy.horizon} steps."
                " Start the next one with state=None."
            )
        inputs = policy.build_inputs(observation, time, cumulative_reward)
        if not math.isfinite(inputs.sum().item()):
            raise InputError("observation and reward must be finite, got NaN or infinite values.")
        output, hidden_state = policy.forward(inputs, hidden_state)
        mask = None if action_mask is None else self._convert_mask(action_mask, episode_count)
        state = PolicyState(time, cumulative_reward, hidden_state)
        return output.action_parameters[0], mask, state, bool(batch_shape)

    def _add_reward(self, previous: Tensor, reward: Numbers | None, episode_count: int) -> Tensor:
        if isinstance(reward, float) and previous.shape == (episode_count,) == (1,):
            return previous + reward
        if reward is None:
            raise InputError("Pass reward= with state: the cumulative reward is a policy input.")
        rewards = as_float_tensor(reward).to(self.device).reshape(-1)
        if not rewards.shape == previous.shape == (episode_count,):
            raise InputError(
                "observation, reward and state must have the same batch size, got"
                f" {episode_count}, {len(rewards)} and {len(previous)}."
            )
        return previous + rewards

    def _convert_mask(self, action_mask: Numbers, episode_count: int) -> Tensor:
        mask, size = as_float_tensor(action_mask).to(self.device).bool(), self.head.parameter_count
        if mask.shape not in ((size,), (episode_count, size)) or not mask.any(-1).all():
            raise InputError(f"action_mask needs {size} flags an episode, at least one true.")
        return mask.reshape(-1, size).T
