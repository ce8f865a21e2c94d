"""Risk-sensitive Q-learning (Shen et al., 2014): the utility applies to TD errors."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cptrl.envs.batched import get_capabilities
from cptrl.preference import Preference
from cptrl.storage import agent_file
from cptrl.tabular.nested.shortfall_risk import Shortfall
from cptrl.tabular.q_learning.policy import TablePolicy, compute_action_probabilities
from cptrl.tabular.q_learning.sampler import BehaviorPolicy, TransitionSampler
from cptrl.tabular.q_learning.settings import QSettings
from cptrl.tabular.q_learning.updates import ModelBasedUpdate, TDUpdate
from cptrl.training.base_learner import BaseLearner
from cptrl.training.checkpoints import get_rng_state, restore_rng_state
from cptrl.training.construction import prepare_preference
from cptrl.utils.devices import check_memory, select_device

DEFAULT_DISCOUNT = 0.99
LOG_INTERVAL_COUNT = 100
MIN_EPISODES_PER_ENV, MAX_ENV_COUNT = 5, 16_384
BYTES_PER_ENTRY, BYTES_PER_ENV = 64, 200


class QLearning(BaseLearner):
    """An agent that learns the Q of `tabular.solve` from sampled transitions.

    Args:
        env: A FiniteMDP, or any environment that `CPTPG` accepts and that has discrete
            observations and actions.
        preference: Applied to each TD error.
        seed: Seed of the training and prediction random streams.
        device: Device of the Q-table.
        tensorboard_log: Parent directory of the TensorBoard run, or None for no log.
        horizon: Time limit in steps, which truncates episodes.
        **settings: Fields of `QSettings`.
    """

    algorithm_name = "QLearning"
    metric_labels = {"rollout/ep_rew_mean": "mean return", "train/start_value": "value at start"}
    policy: TablePolicy

    def __init__(
        self,
        env: Any,
        preference: Preference,
        seed: int = 0,
        device: str | torch.device = "auto",
        tensorboard_log: str | os.PathLike[str] | None = None,
        *,
        horizon: int | None = None,
        **settings: Any,
    ) -> None:
        requested, device = QSettings(**settings), select_device(device)
        self._sampler = sampler = TransitionSampler(env, horizon, device)
        env, mdp = sampler.env, sampler.mdp
        preference = prepare_preference(preference, device, "nested")
        discount, finite_horizon = requested.discount, requested.finite_horizon
        if discount is None:
            discount = DEFAULT_DISCOUNT if mdp is None else mdp.discount
        if finite_horizon is None:
            finite_horizon = bool(mdp and mdp.truncates)
        self.settings = replace(requested, discount=discount, finite_horizon=finite_horizon)
        row_count = sampler.state_count * (env.horizon if finite_horizon else 1)
        advice = "Lower horizon, or set finite_horizon=False." if finite_horizon else "Use CPTPG."
        check_memory(row_count * sampler.action_count * BYTES_PER_ENTRY, device, advice)
        policy = TablePolicy(env, requested.beta, finite_horizon, device)
        super().__init__(env, preference, policy, seed, self.settings, tensorboard_log, "table")
        if mdp is not None:
            self.q.masked_fill_(~mdp.available, -torch.inf)
        self._table = self.q.flatten(0, -2)
        self._effective_horizon = 1 / (1 - discount) if discount < 1 else float(self.env.horizon)
        self._min_episode_count = MIN_EPISODES_PER_ENV
        if finite_horizon or (mdp is not None and mdp.horizon is not None and not mdp.truncates):
            # In an acyclic MDP errors do not compound, but values propagate one step per episode.
            self._effective_horizon = math.sqrt(min(self._effective_horizon, self.env.horizon))
            self._min_episode_count *= self.env.horizon

        valuation = Shortfall(self.preference, requested.acceptance, self.device)
        step_scale = requested.step_scale or 2 + 1.5 * self._effective_horizon
        self._update = (
            ModelBasedUpdate(self._table, valuation, discount)
            if valuation.is_weighted
            else TDUpdate(self._table, valuation, discount, step_scale)
        )
        self._last_log_step, self._epsilon = 0, 1.0
        self._start_rows = torch.zeros(0, dtype=torch.int64, device=self.device)
        self._returns: list[Tensor] = []  # of the episodes that ended in this log interval
        self._generator = torch.Generator(self.device).manual_seed(self.seeds.training)

    @property
    def q(self) -> Tensor:
        """The Q-table, `[states, actions]`, or `[time, states, actions]` with a finite horizon."""
        return self.policy.q

    @property
    def visits(self) -> Tensor:
        """The visit count of each entry of `q`."""
        return self._update.visits.view_as(self.q)

    def start_training(self, total_timesteps: float) -> None:
        super().start_training(total_timesteps)
        self._last_log_step, self._sampler.active_episodes = self.num_timesteps, {}

    def prepare_training(self) -> None:
        super().prepare_training()
        env_count = self._get_env_count(self.progress.budget)
        behavior = BehaviorPolicy(self.q, self._generator, self._compute_probabilities)
        self._batches = self._sampler.sample_transitions(env_count, behavior)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}  # a generator cannot be copied

    @torch.no_grad()
    def train_iteration(self, save_if_due: Callable[[], None]) -> None:
        """Train for one of up to 100 log intervals."""
        end_step, budget = self.progress.end_step, self.progress.budget
        self._epsilon = 1 + (self.settings.epsilon - 1) * self._last_log_step / end_step
        log_step = min(self._last_log_step + budget / LOG_INTERVAL_COUNT, end_step)
        while self.num_timesteps < log_step:
            if not self._sampler.is_mid_batch:
                save_if_due()
            batch = next(self._batches)
            self._start_rows = self._start_rows if len(self._start_rows) else batch.rows
            self._update.observe_transitions(batch)
            self.num_timesteps += len(batch.rows)
            self._returns.append(batch.returns)
        self._update.finalize_interval(1 - (end_step - self.num_timesteps) / budget)
        self._log_metrics()

    def stop_early(self) -> None:
        self._update.finalize_interval(1.0)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {"q": self.q, **agent_file.add_prefix("update", self._update.state_dict())}
        tensors |= get_rng_state(self._generator)
        if not self.is_finished():
            tensors |= agent_file.add_prefix("unsettled", self._update.get_averaging_state())
            tensors |= agent_file.add_prefix("episodes", self._sampler.active_episodes)
            tensors["starts"] = self._start_rows
            tensors["returns"] = torch.cat([self.q.new_zeros(0), *self._returns])
        return {"logged": self._last_log_step}, tensors

    def load_state_dict(self, counters: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self._last_log_step = counters["logged"]
        restore_rng_state(self._generator, tensors, self.num_timesteps)
        self.q.copy_(tensors["q"])
        self._update.load_state_dict(agent_file.select_prefix("update", tensors))
        if not self.is_finished():
            for name, tensor in self._update.get_averaging_state().items():
                tensor.copy_(tensors[f"unsettled.{name}"])
            episodes = agent_file.select_prefix("episodes", tensors)
            self._sampler.active_episodes = {key: x.to(self.device) for key, x in episodes.items()}
            self._start_rows = tensors["starts"].to(self.device)
            self._returns = [tensors["returns"].to(self.device)]

    def _get_env_count(self, budget: int) -> int:
        """More environments raise throughput, but leave fewer updates to propagate values."""
        update_limit = 7 * math.sqrt(budget / self._effective_horizon)
        episode_limit = budget / self.env.horizon / self._min_episode_count
        count = self.settings.copies or math.ceil(min(update_limit, episode_limit, MAX_ENV_COUNT))
        count = min(count, get_capabilities(self.env).max_episode_count or count)
        check_memory(count * BYTES_PER_ENV, self.device, f"Lower copies ({count:,}).")
        return count

    def _compute_probabilities(self, q: Tensor) -> Tensor:
        probabilities = compute_action_probabilities(q, self.settings.beta)
        if self.settings.beta is not None:
            return probabilities
        available = (q > -torch.inf).double()
        return probabilities.lerp(available / available.sum(-1, keepdim=True), self._epsilon)

    def _log_metrics(self) -> None:
        returns, self._returns = torch.cat(self._returns), []
        metrics = {"train/start_value": self._table[self._start_rows].amax(-1).mean().item()}
        if len(returns):
            metrics["rollout/ep_rew_mean"] = returns.mean().item()
        if self.settings.beta is None:
            metrics["rollout/exploration_rate"] = self._epsilon
        self.logger.log_metrics(self.num_timesteps, metrics, returns)
        self._last_log_step = self.num_timesteps
