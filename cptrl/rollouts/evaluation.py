"""Monte Carlo evaluation of an agent."""

import copy
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cptrl.envs.batched import BatchedEnv, get_capabilities
from cptrl.envs.finite import FiniteMDP
from cptrl.envs.from_gymnasium.factory import prepare_env
from cptrl.envs.time_limit import BatchedTimeLimit
from cptrl.errors import InputError
from cptrl.policies.actor_critic import Policy
from cptrl.preference import Preference
from cptrl.rollouts.intervals import UNBOUNDED, Interval, SamplingModel, estimate_value_interval
from cptrl.rollouts.sampling import sample_returns
from cptrl.utils.seeds import spawn_seeds
from cptrl.utils.tensors import as_float_tensor
from cptrl.utils.validation import validate_integer


class Agent(Protocol):
    policy: Policy
    preference: Preference


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """Each episode's return and length, `[episodes]`, and statistics of the returns."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    preference: Preference
    sampling_model: SamplingModel | None = None

    @cached_property
    def cpt_value(self) -> float:
        return self.preference.value(self.returns).item()

    @cached_property
    def certainty_equivalent(self) -> float:
        return self.preference.certainty_equivalent(self.returns).item()

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the CPT value. A bound that the sample cannot give is infinite."""
        return self._interval.low, self._interval.high

    @property
    def open_reason(self) -> str | None:
        """Why a bound of `interval` is infinite, or None if both are finite."""
        return self._interval.open_reason

    @cached_property
    def _interval(self) -> Interval:
        return estimate_value_interval(self.preference, self.returns, self.sampling_model)

    @cached_property
    def quantiles(self) -> dict[float, float]:
        levels = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
        return dict(zip(levels, np.quantile(self.returns, levels).tolist(), strict=True))

    def __repr__(self) -> str:
        low, high, reason = self._interval
        note = f". The interval is open: {reason}" if reason else ""
        return (
            f"CPT value {self.cpt_value:.4g} (95% interval {low:.4g} to {high:.4g}),"
            f" mean return {self.returns.mean():.4g}, over {len(self.returns):,} episodes{note}"
        )


def evaluate(
    agent: Agent,
    env: Any,
    episodes: int = 10_000,
    *,
    preference: Preference | None = None,
    deterministic: bool = False,
    seed: int = 0,
    return_bounds: tuple[float, float] = UNBOUNDED,
) -> Evaluation:
    """Roll out an agent's policy, and estimate the CPT value of the episode return.

    Args:
        agent: Any learner.
        env: Anything that `as_batched` accepts. Episodes end at the agent's horizon.
        episodes: The number of episodes, at least 2.
        preference: Values the returns. If None, the agent's.
        deterministic: Take the most likely action instead of sampling one.
        seed: Seeds the environment and the actions.
        return_bounds: The smallest and largest possible return, each infinite if unknown. The
            interval then allows for unsampled episodes at a finite bound.
    """
    validate_integer("episodes", episodes, 2)
    bounds = as_float_tensor(return_bounds)
    if bounds.shape != (2,) or not bounds[0] <= bounds[1]:
        raise InputError(f"return_bounds must be a pair (low, high), not {return_bounds!r}.")
    device = agent.policy.device
    batched = prepare_env(env, agent.policy.horizon, device)
    generator = torch.Generator(device).manual_seed(spawn_seeds(seed).acting)
    returns, lengths = sample_returns(batched, agent.policy, episodes, generator, deterministic)
    if not returns.isfinite().all():
        raise InputError("The environment returned a reward that is NaN or infinite.")
    preference = copy.deepcopy(agent.preference if preference is None else preference).cpu()
    model = _build_sampling_model(batched, returns, *bounds.tolist())
    return Evaluation(returns.numpy(force=True), lengths.numpy(force=True), preference, model)


def _build_sampling_model(
    env: BatchedEnv, returns: Tensor, low: float, high: float
) -> SamplingModel:
    """Combine the user's bounds, `low` and `high`, with what `env` reveals about its returns."""
    min_return, max_return = map(float, returns.aminmax())
    tolerance = 1e-5 * max(abs(min_return), abs(max_return))  # for sums of float32 rewards
    if min_return < low - tolerance or max_return > high + tolerance:
        observed = f"{min_return:g} to {max_return:g}"
        raise InputError(f"return_bounds {(low, high)} must contain the returns, {observed}.")
    rare_event_size = math.inf
    mdp = env.env if isinstance(env, BatchedTimeLimit) else env
    if isinstance(mdp, FiniteMDP) and (low, high) == UNBOUNDED:
        min_reward, max_reward = map(float, mdp.rewards[mdp.probabilities > 0].aminmax())
        low = min(min_reward, min_reward * env.horizon)
        high = max(max_reward, max_reward * env.horizon)
        rare_event_size = max_reward - min_reward
    step_count = get_capabilities(env).count_data_steps()
    independent_count = None if step_count is None else step_count // env.horizon
    bounds = min(low, min_return), max(high, max_return)
    return SamplingModel(bounds, rare_event_size, independent_count)
