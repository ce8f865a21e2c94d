"""Adapters from Gymnasium environments to `BatchedEnv`."""

from cptrl.envs.from_gymnasium.factory import as_batched as as_batched
