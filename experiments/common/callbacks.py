"""Records of an agent's learning curve and of its trajectories."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import cptrl
from experiments.common.intervals import FloatArray


class Trajectories(NamedTuple):
    """A batch of episodes. Each field is `[steps, episodes, ...]`."""

    observations: NDArray[Any]
    actions: NDArray[Any]
    active_mask: NDArray[np.bool_]


def record_learning_curves(
    learner: cptrl.Population | cptrl.SPSA, eval_steps: FloatArray, evaluate: Callable[[Any], float]
) -> list[list[float]]:
    """Train for `eval_steps[-1]` steps, and evaluate each agent during training.

    Args:
        learner: A population or a single agent, which is trained in place.
        eval_steps: Increasing step counts, `[points]`.
        evaluate: Returns an agent's score.

    Returns:
        For each agent, its score after the first batch that reaches each of `eval_steps`.
    """
    agents = learner.agents if isinstance(learner, cptrl.Population) else [learner]
    curves: list[list[float]] = [[] for _ in agents]

    def callback(_: object) -> None:
        for agent, curve in zip(agents, curves, strict=True):
            if due_count := int((eval_steps <= agent.num_timesteps).sum()) - len(curve):
                curve.extend([evaluate(agent)] * due_count)

    callback(learner)
    learner.learn(int(np.ceil(eval_steps[-1])), callback)
    return curves


def collect_trajectories(agent: cptrl.CPTPG, episode_count: int, seed: int) -> Trajectories:
    """Roll out `episode_count` episodes as one batch, with environment noise from `seed`."""
    env, generator = agent.env, torch.Generator(agent.device).manual_seed(seed)
    step, hidden_state = env.reset(episode_count, generator), None
    active_mask = np.ones(episode_count, bool)
    steps: list[tuple[Any, ...]] = []
    while active_mask.any() and len(steps) < env.horizon:
        action, hidden_state = agent.predict(
            step.observation, hidden_state, reward=step.reward, action_mask=step.action_mask
        )
        steps.append((step.observation.numpy(force=True), action, active_mask))
        step = env.step(step.state, torch.as_tensor(action, device=agent.device), generator)
        if step.done is not None:
            active_mask = active_mask & ~step.done.numpy(force=True)
    return Trajectories(*map(np.array, zip(*steps, strict=True)))
