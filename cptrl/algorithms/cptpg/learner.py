"""CPT-PG: the policy gradient for the CPT value of an episode's return."""

import copy
import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cptrl.algorithms.cptpg.cohort import Cohort, get_cohort
from cptrl.algorithms.cptpg.settings import LearnerSettings, resolve_settings
from cptrl.algorithms.cptpg.update import TrainingState
from cptrl.envs.batched import get_capabilities
from cptrl.envs.from_gymnasium.factory import prepare_env
from cptrl.errors import InputError
from cptrl.preference import Preference
from cptrl.rollouts.backends.selection import list_backends
from cptrl.rollouts.backends.triton.backend import TritonBackend
from cptrl.rollouts.memory_estimate import check_batch_memory
from cptrl.rollouts.sampling import sample_returns
from cptrl.storage.agent_file import add_prefix, select_prefix
from cptrl.training.base_learner import BaseLearner
from cptrl.training.construction import create_policy, prepare_preference
from cptrl.utils.devices import select_device
from cptrl.utils.distributed import init_process_group

_BATCH_MULTIPLE = 16
_LENGTH_TOLERANCE = 1.6
_TRITON_MEMORY_RATIO = 10  # it stores one float16 activation a feature, not five float32 ones


class CPTPG(BaseLearner):
    """An agent that maximises `preference.value` of its episodes' returns.

    Args:
        env: A Gymnasium id, environment, factory or `VectorEnv`, or a batched environment.
        preference: The objective.
        policy: `gru`, `mlp`, `tabular`, or an `nn.Module` as the feature extractor.
        seed: Determines the initial weights and all noise.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        tensorboard_log: The parent directory of its TensorBoard run.
        validation_env: If given, `policy` holds the weights with the best CPT value there, and
            `last_policy` the last iterate.
        horizon: The maximum episode length, if the environment has no limit or a longer one.
        **settings: The fields of `LearnerSettings`.
    """

    algorithm_name = "CPTPG"

    def __init__(
        self,
        env: Any,
        preference: Preference,
        policy: str | nn.Module = "gru",
        seed: int = 0,
        device: str | torch.device = "auto",
        tensorboard_log: str | os.PathLike[str] | None = None,
        *,
        validation_env: Any = None,
        horizon: int | None = None,
        **settings: Any,
    ) -> None:
        self.settings, device = LearnerSettings(**settings), select_device(device)
        init_process_group(device)
        env, preference = prepare_env(env, horizon, device), prepare_preference(preference, device)
        capabilities = get_capabilities(env)
        capabilities.validate_unit(preference.unit)
        hidden_size, markov = self.settings.hidden_size, self.settings.markov
        self.last_policy = acting_policy = create_policy(env, policy, hidden_size, markov, seed).to(
            device
        )
        self._uses_triton = TritonBackend in list_backends(self.last_policy, self.settings.backend)
        self.resolved_settings = resolve_settings(
            self.settings, env, capabilities, device.type, self._uses_triton
        )
        self.validation_env = None
        if validation_env is not None:
            acting_policy = copy.deepcopy(self.last_policy).to(device)
            self.validation_env = prepare_env(validation_env, env.horizon, device)
        super().__init__(
            env, preference, acting_policy, seed, self.settings, tensorboard_log, policy
        )
        self.processes.broadcast_weights(self.last_policy)
        self.logger.hyperparameters |= dataclasses.asdict(self.resolved_settings)
        self.training_state = TrainingState(self.last_policy, self.resolved_settings)
        self.parameters = list(self.last_policy.parameters())
        self._trainable_mask = [x.requires_grad for x in self.parameters]
        self.iteration_count, self.best_timestep, self.best_value = 0, 0, -math.inf
        self.mean_length = float(env.horizon)
        """The typical episode length, by which batches are sized. It changes by factors of 2."""
        self.backend = ""
        """The backend and optimisations that the latest iteration used."""
        self.cohort: Cohort | None = None
        self.error: str | None = None
        self._uses_validation = validation_env is not None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cohort": None}  # a copy's tensors are no longer stacked in it

    def start_training(self, total_timesteps: float) -> None:
        super().start_training(total_timesteps)
        self._uses_validation = self.validation_env is not None

    def prepare_training(self) -> None:
        if self._uses_validation == (self.validation_env is None):
            word = "with" if self._uses_validation else "without"
            raise InputError(f"This training began {word} a validation_env, so load it {word} one.")
        if [x.requires_grad for x in self.parameters] != self._trainable_mask:
            raise InputError("Set requires_grad on your own policy before you create the agent.")
        if self.cohort and self.cohort.trainer.envs.has_copies:  # the original may have changed
            self.cohort.release_members()
        super().prepare_training()
        if self.validation_env is not None:
            self.record_data_ranges(self.validation_env)
        episode_count = math.ceil(self.get_episode_count() / self.processes.size)
        chunk_steps = self.resolved_settings.chunk_steps // (
            _TRITON_MEMORY_RATIO if self._uses_triton else 1
        )
        check_batch_memory(self.env, self.last_policy, episode_count, chunk_steps)
        self.error = None

    def train_iteration(self, save_if_due: Callable[[], None]) -> None:
        save_if_due()
        episode_count = math.ceil(self.get_episode_count() / self.processes.size)
        get_cohort([self], self.processes).train_iteration(episode_count)
        self._raise_error()

    def stop_early(self) -> None:
        if self.cohort:
            self.cohort.stop_early()
        self._raise_error()

    def prepare_checkpoint(self) -> None:
        if self.cohort:
            self.cohort.poll_errors()
        self._raise_error()

    def get_episode_count(self) -> int:
        """Return the size of the next batch, over all processes.

        By default there are about as many iterations as episodes in each, so that a larger budget
        gives both more updates and more accurate tails.
        """
        resolved, budget_episodes = self.resolved_settings, self.progress.budget / self.mean_length
        widest = min(
            budget_episodes / resolved.max_iteration_count, resolved.chunk_steps / self.env.horizon
        )
        count = max(math.sqrt(budget_episodes / resolved.epoch_count), widest)
        return (
            self.settings.batch_episodes or max(round(count / _BATCH_MULTIPLE), 1) * _BATCH_MULTIPLE
        )

    def count_iteration(self, step_count: int, episode_count: int) -> None:
        self.iteration_count += 1
        self.num_timesteps += step_count
        # With this hysteresis, cohorts and CUDA graphs are rebuilt only a few times a run.
        if (
            not 1 / _LENGTH_TOLERANCE
            < (ratio := step_count / episode_count / self.mean_length)
            < _LENGTH_TOLERANCE
        ):
            self.mean_length *= 2 ** round(math.log2(ratio))
        if self.policy is self.last_policy:
            self.best_timestep = self.num_timesteps
        elif self.last_policy.uses_action_masks:
            self.policy.uses_action_masks = True

    def record_metrics(self, metrics: dict[str, float], returns: Tensor) -> None:
        """Log one point, and keep the weights if their validation value is the best so far."""
        if metrics.get("eval/cpt_value", math.nan) >= self.best_value:
            self.best_value, self.best_timestep = metrics["eval/cpt_value"], self.num_timesteps
            self.policy.load_state_dict(self.last_policy.state_dict())
        metrics["train/clip_range"] = self.settings.clip_range
        metrics["train/n_updates"] = self.iteration_count * self.resolved_settings.epoch_count
        self.logger.log_metrics(self.num_timesteps, metrics, returns, self.preference)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        counters = {
            "batches": self.iteration_count,
            "mean_length": self.mean_length,
            "best_step": self.best_timestep,
            "best_value": self.best_value if math.isfinite(self.best_value) else None,
            "validated": self._uses_validation,
        }
        tensors = add_prefix("policy", self.policy.state_dict())
        return counters, tensors | add_prefix("training", self.training_state.state_dict())

    def load_state_dict(self, counters: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.iteration_count, self.mean_length = counters["batches"], counters["mean_length"]
        self.best_timestep, self._uses_validation = counters["best_step"], counters["validated"]
        self.training_state.load_state_dict(select_prefix("training", tensors))
        self.policy.load_state_dict(select_prefix("policy", tensors))
        if self.validation_env is not None and self.iteration_count:
            # It may be another environment, so the best weights are evaluated again.
            generator = torch.Generator(self.device).manual_seed(self.seeds.validation)
            episode_count = self.resolved_settings.validation_episode_count
            returns, _ = sample_returns(self.validation_env, self.policy, episode_count, generator)
            self.best_value, stored_value = (
                self.preference.value(returns).item(),
                counters["best_value"],
            )
            # A difference far below the sampling error is another backend's rounding.
            tolerance = 0.01 * self.preference.utilities(returns).std().item() + 1e-9
            if stored_value is not None and abs(stored_value - self.best_value) <= tolerance:
                self.best_value = stored_value

    def _raise_error(self) -> None:
        message, self.error = self.error, None
        if message:
            raise InputError(message)
