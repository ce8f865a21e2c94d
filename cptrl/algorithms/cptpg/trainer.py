"""One iteration of CPT-PG for a cohort of agents: collect rollouts, then update."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import torch

from cptrl.algorithms.advantages.annealing import has_nonsmooth_weighting
from cptrl.algorithms.cptpg.member_preferences import combine_preferences
from cptrl.algorithms.cptpg.schedules import Schedule, compute_schedule
from cptrl.algorithms.cptpg.update import Updater, UpdateResult
from cptrl.ranking import ERROR_MESSAGES
from cptrl.rollouts.backends.selection import select_backend
from cptrl.rollouts.batch import RolloutBatch, concatenate_batches, mask_inactive
from cptrl.rollouts.collection import collect_rollouts, split_batch_sizes, step_rollout
from cptrl.rollouts.member_envs import MemberEnvs
from cptrl.rollouts.noise import ActionNoise
from cptrl.rollouts.sampling import INVALID_OBSERVATION
from cptrl.utils.distributed import ProcessGroup
from cptrl.utils.seeds import derive_seed
from cptrl.utils.stacking import stack_modules

if TYPE_CHECKING:
    from cptrl.algorithms.cptpg.learner import CPTPG

_NORMALIZER_EPISODE_COUNT = 128  # enough of each batch to track the inputs' moments
_ERROR_MESSAGES = (
    *ERROR_MESSAGES,
    INVALID_OBSERVATION,
    "The environment's action mask allows no action in an episode that is not done.",
    "The gradient is NaN or infinite. Check your policy, or lower the utility's curvature.",
)


class Trainer:
    """Trains `members`, which have equal settings and spaces, along a leading tensor axis.

    All noise follows from each member's seed and iteration, so no generator state is stored. With
    episodes of one length, `run_iteration` has fixed shapes and never reads the device.
    """

    def __init__(self, members: Sequence["CPTPG"], processes: ProcessGroup) -> None:
        first, count, device = members[0], len(members), members[0].device
        self.members, self.processes, self.resolved = members, processes, first.resolved_settings
        self.state = stack_modules([member.training_state for member in members])
        self.preference = combine_preferences([member.preference for member in members])
        self.envs = MemberEnvs([member.env for member in members], first.last_policy)
        policies = [member.last_policy for member in members]
        self.backend = select_backend(policies, self.state.policy, first.settings.backend)
        self.updater = Updater(
            self.state, self.preference, self.backend, first.settings, self.resolved, processes
        )
        self.step_function = step_rollout
        # Paired episodes have two generators with one seed.
        copy_count = 1 + self.resolved.use_common_random_numbers
        self.generators = [[torch.Generator(device) for _ in members] for _ in range(copy_count)]
        self._noise_seeds = torch.zeros(count, dtype=torch.int64, device=device)
        shape = (len(Schedule._fields), count, 1)
        self._coefficients = torch.zeros(shape, dtype=torch.float64, device=device)
        self.schedule = Schedule(*self._coefficients)
        self.error_flags = torch.zeros(len(_ERROR_MESSAGES), count, dtype=torch.bool, device=device)
        self._use_smoothing = [has_nonsmooth_weighting(member.preference) for member in members]

    def prepare_iteration(self, progress: Sequence[float]) -> None:
        """Set each member's seeds, and its schedule for its fraction `progress` of training."""
        self._seeds = [derive_seed(x.seeds.training, x.iteration_count) for x in self.members]
        self.seed_generators()
        schedules = [
            compute_schedule(self.resolved, member.settings.learning_rate, fraction, use_smoothing)
            for member, fraction, use_smoothing in zip(
                self.members, progress, self._use_smoothing, strict=True
            )
        ]
        coefficients = np.array(schedules, np.float64).T[..., None]
        self._coefficients.copy_(torch.from_numpy(coefficients), non_blocking=True)
        self._noise_seeds.copy_(torch.from_numpy(np.array(self._seeds)), non_blocking=True)

    def seed_generators(self) -> None:
        """Set the environments' generators to the start of the current iteration."""
        for generators in self.generators:
            for generator, seed in zip(generators, self._seeds, strict=True):
                generator.manual_seed(seed + self.processes.rank)

    def run_iteration(self, episode_count: int, stop_early: bool = True) -> UpdateResult:
        """Train on `episode_count` new episodes a member and process."""
        return self.update(*self.collect_batch(episode_count, stop_early))

    def collect_batch(
        self, episode_count: int, stop_early: bool = True
    ) -> tuple[RolloutBatch, bool]:
        """Return a batch, and whether the backend holds its activations."""
        sizes = split_batch_sizes(
            self.envs.envs[0], math.ceil(episode_count / len(self.generators))
        )
        rollouts = [(generators, size) for generators in self.generators for size in sizes]
        step_count = len(self.members) * episode_count * self.envs.horizon
        keep_activations = len(rollouts) == 1 and step_count <= self.resolved.chunk_steps
        first_episode, batches = self.processes.rank * sum(sizes) * len(self.generators), []
        for generators, size in rollouts:
            batch = collect_rollouts(
                *(self.envs, generators, self.backend, size),
                ActionNoise(self._noise_seeds, first_episode),
                keep_activations=keep_activations,
                stop_early=stop_early,
                step_function=self.step_function,
            )
            batches.append(batch)
            first_episode += size
        return concatenate_batches(batches), keep_activations

    @torch.no_grad()
    def update(self, batch: RolloutBatch, has_activations: bool = False) -> UpdateResult:
        """Update the policies and their input normalisers, and record any errors."""
        sample, normalizer = (
            batch.select_episodes(slice(_NORMALIZER_EPISODE_COUNT)),
            self.state.policy.scaler,
        )
        moments = normalizer.compute_moments(sample.inputs, sample.active_mask)
        moments = self.processes.all_reduce_sum(moments)
        # An untrained policy ignores its inputs, so its first batch can be normalised afterwards.
        if is_first := not self.members[0].iteration_count:
            normalizer.update(moments)
        result = self.updater.update(batch, self.schedule, has_activations and not is_first)
        if not is_first:
            normalizer.update(moments)
        has_invalid_input = ~batch.inputs.sum((0, 2, 3)).isfinite()
        has_no_action = torch.zeros_like(has_invalid_input)
        if batch.action_mask is not None:
            has_no_action = (
                mask_inactive(~batch.action_mask.any(2), batch.active_mask).sum((0, 2)) > 0
            )
        flags = torch.stack([has_invalid_input, has_no_action, ~result.gradient.isfinite().all(-1)])
        self.error_flags |= torch.cat([result.ranking.compute_error_flags(), flags])
        return result

    def pop_errors(self) -> list[str | None]:
        """Return each member's first error message since the last call. This reads the device."""
        flags = self.processes.all_reduce_sum(self.error_flags.int()).T.tolist()
        self.error_flags.zero_()
        return [next(compress(_ERROR_MESSAGES, row), None) for row in flags]
