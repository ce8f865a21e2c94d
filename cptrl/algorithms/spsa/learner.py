"""CPT-SPSA-G (Prashanth L.A. et al., 2016): the baseline that needs no gradient."""

import os
from collections.abc import Callable
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from cptrl.algorithms.spsa.settings import SPSASettings
from cptrl.envs.batched import get_capabilities
from cptrl.envs.from_gymnasium.factory import prepare_env
from cptrl.policies.actor_critic import TABLE_GAIN
from cptrl.preference import Preference
from cptrl.rollouts.collection import collect_rollouts
from cptrl.rollouts.memory_estimate import check_batch_memory
from cptrl.rollouts.noise import ActionNoise
from cptrl.rollouts.sampling import EpisodeSampler, get_batch_size
from cptrl.training.base_learner import BaseLearner
from cptrl.training.checkpoints import get_rng_state, restore_rng_state
from cptrl.training.construction import create_policy, prepare_preference
from cptrl.training.metrics import compute_rollout_metrics, split_member_metrics
from cptrl.utils.devices import select_device


class SPSA(BaseLearner):
    """Steps along (Ĉ(θ + δΔ) - Ĉ(θ - δΔ)) / 2δΔ, for a vector Δ of random signs.

    It takes the arguments of `CPTPG`; other keywords are the fields of `SPSASettings`. By default
    the policy is a table where states are discrete, and otherwise an MLP.
    """

    algorithm_name = "SPSA"

    def __init__(
        self,
        env: Any,
        preference: Preference,
        policy: str | nn.Module | None = None,
        seed: int = 0,
        device: str | torch.device = "auto",
        tensorboard_log: str | os.PathLike[str] | None = None,
        *,
        horizon: int | None = None,
        **settings: Any,
    ) -> None:
        self.settings, device = SPSASettings(**settings), select_device(device)
        env, preference = prepare_env(env, horizon, device), prepare_preference(preference, device)
        get_capabilities(env).validate_unit(preference.unit)
        if policy is None:
            policy = "tabular" if isinstance(env.observation_space, Discrete) else "mlp"
        network = create_policy(env, policy, self.settings.hidden_size, self.settings.markov, seed)
        network.to(device).requires_grad_(False)
        super().__init__(env, preference, network, seed, self.settings, tensorboard_log, policy)
        self.iteration_count = 0
        self._generator = torch.Generator(device).manual_seed(self.seeds.training)
        self._parameters = [*network.body.parameters(), *network.readout.parameters()]
        self._gain = TABLE_GAIN if network.tabular else 1.0  # so that θ is the logits

    def prepare_training(self) -> None:
        super().prepare_training()
        self._batch_size = get_batch_size(self.env, self.policy, self.settings.batch_episodes)
        if not self.policy.tabular:
            check_batch_memory(self.env, self.policy, self._batch_size, 1)

    def train_iteration(self, save_if_due: Callable[[], None]) -> None:
        save_if_due()
        sampler = EpisodeSampler.for_policy(self.env, self.policy)
        if not self.iteration_count and not self.policy.tabular:
            self._fit_normalizer(sampler)
        settings, iteration = self.settings, self.iteration_count + 1
        episode_count = round(settings.batch_episodes * iteration**0.1)
        learning_rate = settings.learning_rate * (1 + iteration / 100) ** -0.602
        theta = parameters_to_vector(self._parameters) * self._gain
        signs = torch.randint(2, theta.shape, generator=self._generator, device=self.device) * 2 - 1
        perturbation = settings.perturbation * iteration**-0.101 * signs
        try:
            samples = [
                self._sample_at(sampler, theta + x * perturbation, episode_count) for x in (1, -1)
            ]
            returns, lengths = map(torch.stack, zip(*samples, strict=True))
            value_above, value_below = self.preference.value(returns).float()
            theta = theta + learning_rate * (value_above - value_below) / (2 * perturbation)
        finally:
            self._set_parameters(theta.clamp(-settings.bound, settings.bound))
        self.iteration_count = iteration
        self.num_timesteps += int(lengths.sum())
        ranking = self.preference.rank(returns.view(1, -1))
        metrics = split_member_metrics(
            compute_rollout_metrics(ranking, lengths.double().mean()[None])
        )
        self.logger.log_metrics(self.num_timesteps, metrics[0], returns.flatten(), self.preference)

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = self.policy.state_dict() | get_rng_state(self._generator)
        return {"iterations": self.iteration_count}, tensors

    def load_state_dict(self, counters: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.iteration_count = counters["iterations"]
        restore_rng_state(self._generator, tensors, self.iteration_count)
        weights = {name: x for name, x in tensors.items() if not name.startswith("random.")}
        self.policy.load_state_dict(weights)

    def _sample_at(
        self, sampler: EpisodeSampler, theta: Tensor, episode_count: int
    ) -> tuple[Tensor, Tensor]:
        self._set_parameters(theta)
        return sampler.sample_single(episode_count, self._generator)

    def _set_parameters(self, theta: Tensor) -> None:
        parts = (theta / self._gain).split([parameter.numel() for parameter in self._parameters])
        for parameter, part in zip(self._parameters, parts, strict=True):
            parameter.copy_(part.view_as(parameter))

    def _fit_normalizer(self, sampler: EpisodeSampler) -> None:
        noise = ActionNoise(torch.full((1,), self.seeds.training, device=self.device))
        batch = collect_rollouts(
            sampler.envs, [self._generator], sampler.backend, self._batch_size, noise
        )
        normalizer = sampler.backend.stacked.scaler
        normalizer.update(normalizer.compute_moments(batch.inputs, batch.active_mask))
        self.num_timesteps += int(batch.compute_lengths().sum())
