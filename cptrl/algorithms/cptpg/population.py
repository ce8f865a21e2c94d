"""Many CPT-PG agents, trained in one batch."""

import itertools
import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from cptrl.algorithms.cptpg.cohort import Cohort, get_cohort
from cptrl.algorithms.cptpg.learner import CPTPG
from cptrl.envs.from_gymnasium.factory import prepare_env
from cptrl.errors import InputError
from cptrl.preference import Preference
from cptrl.rollouts.member_envs import can_step_in_lockstep
from cptrl.storage.agent_file import AgentCheckpoint, add_prefix, select_prefix
from cptrl.training.checkpoints import CheckpointPath
from cptrl.training.logger import CPT_METRIC_LABELS, TrainingLogger
from cptrl.training.loop import TrainingLoop
from cptrl.utils.devices import select_device
from cptrl.utils.distributed import ProcessGroup

MAX_MEMBER_COUNT = 4096


class Population(TrainingLoop):
    """One agent for each environment, preference and seed, with seeds varying fastest.

    Each member follows the `CPTPG` with the same arguments, to rounding. `learn`, `resume` and
    `save` are a learner's, with `total_timesteps` and `num_timesteps` counted per agent.

    Args:
        env: An environment, as for `CPTPG`, or a list of them, such as the spans of several folds.
        preferences: A preference, or several.
        seeds: The seeds.
        validation_env: None, one environment, or a list with one for each of `env`.
        **settings: With the other arguments, as for `CPTPG`.
    """

    agents: list[CPTPG]

    def __init__(
        self,
        env: Any,
        preferences: Preference | Iterable[Preference],
        seeds: Iterable[int] = (0,),
        policy: str | nn.Module = "gru",
        device: str | torch.device = "auto",
        tensorboard_log: str | os.PathLike[str] | None = None,
        *,
        validation_env: Any = None,
        horizon: int | None = None,
        **settings: Any,
    ) -> None:
        device = select_device(device)
        preference_list = _to_list(
            "preferences", [preferences] if isinstance(preferences, Preference) else preferences
        )
        seed_list = _to_list("seeds", seeds)
        envs = [prepare_env(x, horizon, device) for x in broadcast_argument("env", env)]
        _validate_member_count(len(envs) * len(preference_list) * len(seed_list))
        validation_envs = [
            None if x is None else prepare_env(x, training.horizon, device)
            for x, training in zip(
                broadcast_argument("validation_env", validation_env, len(envs)), envs, strict=True
            )
        ]
        agents, shape = [], (len(envs), len(preference_list), len(seed_list))
        for i, j, k in itertools.product(*map(range, shape)):
            arguments = envs[i], preference_list[j], policy, seed_list[k], device, tensorboard_log
            agents.append(CPTPG(*arguments, validation_env=validation_envs[i], **settings))
            agents[
                -1
            ].logger.name = (
                f"CPTPG_{f'env_{i}_' * (len(envs) > 1)}preference_{j}_seed_{seed_list[k]}"
            )
        self._set_agents(agents, shape)

    @classmethod
    def from_agents(cls, agents: Iterable[CPTPG], shape: Sequence[int] | None = None) -> Self:
        """Train existing agents together. They may differ in any argument except the device.

        `shape` counts the environments, preferences and seeds, if the agents are their product.
        """
        population, members = cls.__new__(cls), _to_list("agents", agents)
        if not all(isinstance(x, CPTPG) for x in members) or len(set(members)) < len(members):
            raise InputError("agents must be distinct CPTPG agents.")
        if len({member.device for member in members}) != 1:
            raise InputError("agents must be on one device.")
        population._set_agents(members, shape)
        return population

    def _set_agents(self, agents: list[CPTPG], shape: Sequence[int] | None) -> None:
        config = {"learner": "Population", "shape": shape and list(shape)}
        labels = {tag: f"mean {label}" for tag, label in CPT_METRIC_LABELS.items()}
        super().__init__(config, agents[0].device, TrainingLogger(None, "Population", {}, labels))
        self.agents, self._cohorts, self._backend = agents, list[Cohort](), ""
        self._is_training, self._gathered = False, list[AgentCheckpoint]()
        # With fewer members than processes, each member's batch is split instead.
        rank, size = self.processes
        self._is_sharded = 1 < size <= len(agents)
        self._member_processes = ProcessGroup() if self._is_sharded else self.processes
        start, stop = (len(agents) * x // size for x in (rank, rank + 1))
        self._local_agents = agents[start:stop] if self._is_sharded else agents
        self._count_steps()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cohorts": []}

    def start_training(self, total_timesteps: float | Sequence[float]) -> None:
        budgets = broadcast_argument("total_timesteps", total_timesteps, len(self.agents))
        for agent, budget in zip(self.agents, budgets, strict=True):
            agent.start_training(budget)
        self._count_steps()
        super().start_training(statistics.mean(budgets))

    def resume(
        self,
        callback: Callable[[Self], bool | None] | None = None,
        progress_bar: bool = False,
        checkpoint: CheckpointPath = None,
    ) -> Self:
        """As for any learner. If a member fails, the others finish, and then this raises."""
        for agent in self.agents:
            agent.error = None
        self._is_training = True
        try:
            super().resume(callback, progress_bar, checkpoint)
            for agent, state in zip(self.agents, self._gather_states(), strict=False):
                if agent not in self._local_agents:
                    agent.restore(state)
        finally:
            self._is_training, self._gathered = False, []
        self.prepare_checkpoint()
        errors = self._gather([agent.error for agent in self._local_agents])
        if failed := [index for index, error in enumerate(errors) if error]:
            message = f"Training failed for agents {failed}; the others are unaffected."
            raise InputError(f"{message} {errors[failed[0]]}")
        return self

    def prepare_training(self) -> None:
        self._cohort_keys, can_batch = {}, dict[int, bool]()
        for agent in self._local_agents:
            if not agent.is_finished():
                agent.prepare_training()
            envs = [x for x in (agent.env, agent.validation_env) if x is not None]
            can_batch |= {id(x): can_step_in_lockstep(x) for x in envs if id(x) not in can_batch}
            is_subclass = type(agent.preference) is not Preference  # its methods cannot be combined
            config = agent.config | {"seed": None, "preference": is_subclass and id(agent)}
            shapes = [(x.shape, x.requires_grad) for x in agent.last_policy.parameters()]
            key = (
                json.dumps([config, shapes, [x.horizon for x in envs]], default=str),
                agent.resolved_settings,
            )
            self._cohort_keys[agent] = key if all(can_batch[id(x)] for x in envs) else (agent,)
            agent.logger.plot_count = min(agent.logger.plot_count, math.ceil(4 / len(self.agents)))

    def train_iteration(self, save_if_due: Callable[[], None]) -> None:
        save_if_due()
        groups, processes = defaultdict(list), self._member_processes
        for agent in self._list_active_agents():
            episode_count = math.ceil(agent.get_episode_count() / processes.size)
            groups[episode_count, agent.iteration_count, self._cohort_keys[agent]].append(agent)
        self._cohorts = []
        for (episode_count, *_), agents in groups.items():
            # A cohort fits in one chunk, so that activations do not grow with the population.
            step_count = episode_count * agents[0].env.horizon
            limit = max(1, agents[0].resolved_settings.chunk_steps // step_count)
            for members in itertools.batched(
                agents, math.ceil(len(agents) / math.ceil(len(agents) / limit))
            ):
                self._cohorts.append(get_cohort(members, processes))
                self._cohorts[-1].train_iteration(episode_count)
        self._count_steps()
        self._log_progress()
        if len(self._cohorts) > 1:
            for cohort in self._cohorts:
                if all(member.is_finished() for member in cohort.members):
                    cohort.release_members()

    def is_finished(self) -> bool:
        return not self.processes.all_reduce_any(bool(self._list_active_agents()), self.device)

    def stop_early(self) -> None:
        for cohort in self._cohorts:
            cohort.stop_early()

    @contextmanager
    def open_logs(self, progress_bar: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for agent in self._local_agents:
                is_writer = not self._member_processes.rank
                stack.enter_context(
                    agent.logger.open(agent.progress, agent.num_timesteps, False, is_writer)
                )
            with super().open_logs(progress_bar):
                yield

    def prepare_checkpoint(self) -> None:
        for cohort in self._cohorts:
            cohort.poll_errors()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all members to one file. During training, every process must call this."""
        self._gathered = self._gather_states() if self._is_training else []
        super().save(path)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        states = self._gathered or [agent.create_checkpoint() for agent in self.agents]
        tensors = [add_prefix(f"members.{i}", state.tensors) for i, state in enumerate(states)]
        merged = {name: x for member in tensors for name, x in member.items()}
        return {"members": [state.header for state in states]}, merged

    def load_state_dict(self, counters: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        for agent, state in zip(self.agents, split_members(counters, tensors), strict=True):
            agent.restore(state)

    def matches_header(self, header: dict[str, Any]) -> bool:
        members = header["progress"].get("members", [])
        return len(members) == len(self.agents) and all(
            map(CPTPG.matches_header, self.agents, members)
        )

    def _list_active_agents(self) -> list[CPTPG]:
        return [agent for agent in self._local_agents if not (agent.error or agent.is_finished())]

    def _gather[Value](self, local_values: list[Value]) -> list[Value]:
        """Return one value for each agent, from those of each process's own agents."""
        if not self._is_sharded:
            return local_values
        return list(itertools.chain(*self.processes.all_gather_object(local_values)))

    def _gather_states(self) -> list[AgentCheckpoint]:
        """Return every member's state if they are sharded, and otherwise nothing."""
        states = [agent.create_checkpoint() for agent in self._local_agents if self._is_sharded]
        return self._gather(
            [x._replace(tensors={k: v.cpu().clone() for k, v in x.tensors.items()}) for x in states]
        )

    def _count_steps(self) -> None:
        step_counts = self._gather([agent.num_timesteps for agent in self._local_agents])
        self.num_timesteps = sum(step_counts) // len(step_counts)

    def _log_progress(self) -> None:
        agents = self._local_agents
        if agents[0].backend != self._backend:
            self._backend = agents[0].backend
            self.logger.log_text("backend", self._backend)
        values = {
            tag: [x.metrics[tag] for x in agents if tag in x.metrics] for tag in CPT_METRIC_LABELS
        }
        self.logger.log_metrics(
            self.num_timesteps, {tag: statistics.fmean(x) for tag, x in values.items() if x}
        )


def split_members(counters: dict[str, Any], tensors: dict[str, Tensor]) -> list[AgentCheckpoint]:
    """Return each member's checkpoint from a population's `state_dict`."""
    headers = enumerate(counters["members"])
    return [
        AgentCheckpoint(header, select_prefix(f"members.{i}", tensors)) for i, header in headers
    ]


def broadcast_argument(name: str, value: Any, length: int | None = None) -> list[Any]:
    """Return a list or tuple as a list, which must have `length` items, or repeat anything else."""
    if not isinstance(value, list | tuple):
        return [value] * (length or 1)
    if length not in (None, len(value)):
        raise InputError(
            f"{name} must be one value or a list of {length}, got a list of {len(value)}."
        )
    return list(value)


def _to_list[Value](name: str, values: Iterable[Value]) -> list[Value]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list or a range, got {values!r}.")
    return list(itertools.islice(values, MAX_MEMBER_COUNT + 1))


def _validate_member_count(count: int) -> None:
    if not 1 <= count <= MAX_MEMBER_COUNT:
        raise InputError(
            f"env, preferences and seeds must give from 1 to {MAX_MEMBER_COUNT:,} agents."
        )
