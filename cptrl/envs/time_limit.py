"""A time limit for batched environments."""

from typing import Any

import torch
from torch import Tensor, nn

from cptrl.envs.batched import BatchedEnv, Step, get_capabilities


class BatchedTimeLimit(nn.Module):
    """`env` with a shorter `horizon`. It is a module so that `to()` moves the buffers of `env`."""

    def __init__(self, env: BatchedEnv, horizon: int) -> None:
        super().__init__()
        self.env, self.horizon = env, horizon
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.capabilities = get_capabilities(env)

    def reset(self, episodes: int, generator: torch.Generator) -> Step:
        return self.env.reset(episodes, generator)

    def step(self, state: Any, action: Tensor, generator: torch.Generator) -> Step:
        return self.env.step(state, action, generator)
