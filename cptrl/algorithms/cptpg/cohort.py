"""Agents that train in one batch: their iterations, validation and log points."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cptrl.algorithms.cptpg.acceleration import Accelerator
from cptrl.algorithms.cptpg.metrics import compute_update_metrics
from cptrl.algorithms.cptpg.trainer import Trainer
from cptrl.algorithms.cptpg.update import UpdateResult
from cptrl.ranking import ERROR_MESSAGES
from cptrl.rollouts.member_envs import list_attributes
from cptrl.rollouts.sampling import INVALID_OBSERVATION, EpisodeSampler
from cptrl.training.metrics import compute_rollout_metrics, split_member_metrics
from cptrl.utils.distributed import ProcessGroup

if TYPE_CHECKING:
    from cptrl.algorithms.cptpg.learner import CPTPG

_VALIDATION_INTERVAL = 10  # iterations


class Cohort:
    """Agents with one batch size and iteration count. A single agent is a cohort of one.

    An agent whose batch was invalid gets the message in its `error`, and its weights survive.
    """

    def __init__(self, members: Sequence["CPTPG"], processes: ProcessGroup) -> None:
        self.members, self.processes = list(members), processes
        self.trainer = trainer = Trainer(members, processes)
        self._accelerator = Accelerator(trainer)
        self._result: UpdateResult | None = None
        self._sampler, self._is_logged = None, True
        if envs := [x.validation_env for x in members if x.validation_env is not None]:
            backend = type(trainer.backend)(trainer.backend.policies, trainer.backend.stacked)
            self._sampler = EpisodeSampler(envs, backend)
        self._sample_validation: Callable[[], tuple[Tensor, Tensor, Tensor]] | None = None
        self._validation_generators = [torch.Generator(x.device) for x in members]
        self._snapshot = self._take_snapshot()

    def train_iteration(self, episode_count: int) -> None:
        """Train each member on `episode_count` episodes a process, and log where that is due."""
        members, resolved = self.members, self.trainer.resolved
        self._result = None  # frees the last batch before the next is allocated
        self.trainer.prepare_iteration([x.num_timesteps / x.progress.end_step for x in members])
        self._result = result = self._accelerator.run_iteration(episode_count)
        backend = self._accelerator.describe()
        total_episodes, index = result.ranking.outcomes.shape[-1], members[0].iteration_count
        step_counts = [len(result.batch.rewards) * total_episodes] * len(members)
        if result.batch.active_mask is not None:
            step_counts = result.step_counts.flatten().tolist()
        for member, step_count in zip(members, step_counts, strict=True):
            member.count_iteration(step_count, total_episodes)
            if backend != member.backend:
                member.backend = backend
                member.logger.log_text("backend", backend)
        is_log_point = index % resolved.log_interval == 0
        if is_log_point and resolved.use_eigenbasis:
            self.trainer.state.optimizer.update_eigenbasis()
        finished = [member for member in members if member.is_finished()]
        is_validation_point = is_log_point and index % _VALIDATION_INTERVAL < resolved.log_interval
        if is_log_point or finished:
            self._log(
                members if is_log_point else finished, members if is_validation_point else finished
            )
        self._is_logged = is_log_point
        self._snapshot = self._take_snapshot()

    def is_current(self, members: Sequence["CPTPG"], processes: ProcessGroup) -> bool:
        """Return whether it trains `members`, and the user has replaced nothing that it copied."""
        is_same = (self.members, self.processes) == (list(members), processes)
        return is_same and self._snapshot == self._take_snapshot()

    def release_members(self) -> None:
        """Detach the members, so that this cohort's buffers and graphs can be freed."""
        self.poll_errors()
        for member in self.members:
            member.cohort = None

    def stop_early(self) -> None:
        """Validate and log the last iteration, unless it was a log point."""
        if not self._is_logged and (members := [x for x in self.members if not x.is_finished()]):
            self._log(members, members)

    def poll_errors(self) -> None:
        """Set the `error` of each member that had one since the last call."""
        for member, error in zip(self.members, self.trainer.pop_errors(), strict=True):
            member.error = member.error or error

    def _take_snapshot(self) -> list[object]:
        envs = [env for x in self.members for env in (x.env, x.validation_env) if env is not None]
        pointers = [x.data_ptr() for member in self.members for x in member.parameters]
        return [
            *map(id, envs),
            *list_attributes(envs),
            *(id(x.preference) for x in self.members),
            *pointers,
        ]

    @contextmanager
    def _seed_validation(self) -> Iterator[None]:
        """Use the same seed every time, so that checkpoints are compared on the same episodes."""
        for generator, member in zip(self._validation_generators, self.members, strict=True):
            generator.manual_seed(member.seeds.validation)
        yield

    def _log(self, logged: Sequence["CPTPG"], validated: Sequence["CPTPG"]) -> None:
        result, trainer = self._result, self.trainer
        assert result is not None
        returns = result.ranking.outcomes
        metrics = compute_rollout_metrics(
            result.ranking, result.step_counts[:, 0] / returns.shape[-1]
        )
        metrics |= compute_update_metrics(trainer.state.policy.head, result)
        metrics["train/learning_rate"] = trainer.schedule.learning_rate[:, 0]
        self.poll_errors()
        if validated and self._sampler and not all(member.error for member in validated):
            metrics |= self._validate(self._sampler, validated)
        for member, row, member_returns in zip(
            self.members, split_member_metrics(metrics), returns, strict=True
        ):
            if member not in validated:
                row = {tag: value for tag, value in row.items() if not tag.startswith("eval/")}
            if member in logged and not member.error:
                member.record_metrics(row, member_returns)

    def _validate(self, sampler: EpisodeSampler, validated: Sequence["CPTPG"]) -> dict[str, Tensor]:
        generators = self._validation_generators
        sample = partial(sampler.sample, self.trainer.resolved.validation_episode_count, generators)
        if not self._sample_validation and self._accelerator.has_graph():
            arguments = generators, sampler.envs, self._seed_validation, itemgetter(0)
            graph = self._accelerator.try_capture(partial(sample, stop_early=False), *arguments)
            self._sample_validation = graph or sample
        with self._seed_validation():
            returns, lengths, is_invalid = (self._sample_validation or sample)()
        ranking = self.trainer.preference.rank(returns)
        flags = torch.cat([ranking.compute_error_flags(), is_invalid.unsqueeze(0)]).T.tolist()
        for member, row in zip(self.members, flags, strict=True):
            if member in validated and any(row):
                member.error = (
                    member.error or (*ERROR_MESSAGES, INVALID_OBSERVATION)[row.index(True)]
                )
        return {
            "eval/cpt_value": ranking.value(),
            "eval/mean_reward": returns.mean(-1),
            "eval/mean_ep_length": lengths.double().mean(-1),
        }


def get_cohort(members: Sequence["CPTPG"], processes: ProcessGroup) -> Cohort:
    """Return the cohort of exactly `members`, creating it unless their last one is still valid."""
    cohort = members[0].cohort
    if cohort is None or not cohort.is_current(members, processes):
        for member in members:
            if member.cohort:
                member.cohort.release_members()
        cohort = Cohort(members, processes)
        for member in members:
            member.cohort = cohort
    return cohort
