"""Returns of many episodes, in bounded memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cptrl.envs.batched import BatchedEnv
from cptrl.errors import InputError
from cptrl.policies.actor_critic import Policy
from cptrl.rollouts.backend import RolloutBackend
from cptrl.rollouts.backends.selection import select_backend
from cptrl.rollouts.collection import collect_rollouts, split_batch_sizes
from cptrl.rollouts.member_envs import MemberEnvs
from cptrl.rollouts.noise import ActionNoise
from cptrl.utils.devices import check_memory
from cptrl.utils.stacking import stack_modules

INVALID_OBSERVATION = "The environment returned an observation that is NaN or infinite."
_MAX_BATCH_STEPS, _MAX_BATCH_INPUTS = 2**19, 2**26
_BYTES_PER_EPISODE = 64  # a return and a length, and their copies while they are ranked


class EpisodeSampler:
    """Samples returns under the current weights of one or more members."""

    def __init__(self, envs: Sequence[BatchedEnv], backend: RolloutBackend) -> None:
        for env in envs:
            backend.stacked.validate_spaces(env.observation_space, env.action_space)
        self.envs, self.backend = MemberEnvs(envs, backend.policies[0]), backend

    @classmethod
    def for_policy(cls, env: BatchedEnv, policy: Policy) -> "EpisodeSampler":
        # A few rollouts do not repay the compilation of a kernel.
        return cls([env], select_backend([policy], stack_modules([policy]), "manual_backprop"))

    def sample(
        self,
        episode_count: int,
        generators: Sequence[torch.Generator],
        deterministic: bool = False,
        stop_early: bool = True,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Roll out `episode_count` episodes a member, with all noise from `generators`.

        Returns:
            The returns and lengths, `[members, episodes]`, and for each member whether an
            observation was not finite although every reward was.
        """
        env, policy, results = self.envs.envs[0], self.backend.policies[0], []
        for size in split_batch_sizes(
            env, episode_count, get_batch_size(env, policy, episode_count)
        ):
            seeds = [torch.randint(2**62, (), generator=x, device=x.device) for x in generators]
            noise = None if deterministic else ActionNoise(torch.stack(seeds))
            arguments = self.envs, generators, self.backend, size, noise
            batch = collect_rollouts(*arguments, keep_inputs=False, stop_early=stop_early)
            results.append(
                (batch.compute_returns(), batch.compute_lengths(), batch.inputs.sum((0, 2)))
            )
        returns, lengths, input_sums = (torch.cat(x, -1) for x in zip(*results, strict=True))
        return returns, lengths, returns.isfinite().all(-1) & ~input_sums.isfinite().all(-1)

    def sample_single(
        self, episode_count: int, generator: torch.Generator, deterministic: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the only member's returns and lengths, and raise on an invalid observation."""
        returns, lengths, is_invalid = self.sample(episode_count, [generator], deterministic)
        if is_invalid:
            raise InputError(INVALID_OBSERVATION)
        return returns[0], lengths[0]


def sample_returns(
    env: BatchedEnv,
    policy: Policy,
    episode_count: int,
    generator: torch.Generator,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the returns and lengths, `[episode_count]` each, of `policy` in `env`."""
    sampler = EpisodeSampler.for_policy(env, policy)
    return sampler.sample_single(episode_count, generator, deterministic)


def get_batch_size(env: BatchedEnv, policy: Policy, episode_count: int) -> int:
    """Return how many episodes a sampler runs at once. Raises if memory cannot hold the results."""
    limit = max(1024, _MAX_BATCH_STEPS // env.horizon)
    limit = min(limit, _MAX_BATCH_INPUTS // policy.input_size + 1)
    size = split_batch_sizes(env, min(episode_count, limit))[0]
    action_bytes = 4 * env.horizon * policy.head.action_dim * size
    advice = f"Lower the episodes ({episode_count:,}) or the horizon ({env.horizon:,})."
    check_memory(_BYTES_PER_EPISODE * episode_count + action_bytes, policy.device, advice)
    return size
