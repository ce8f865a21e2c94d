"""From a batch of episodes to gradient steps, without reading the device."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cptrl.algorithms.advantages import annealing
from cptrl.algorithms.advantages.estimators import ESTIMATORS, RankedReturns
from cptrl.algorithms.cptpg.schedules import Schedule, compute_learning_rate_multiplier
from cptrl.algorithms.cptpg.settings import LearnerSettings, ResolvedSettings
from cptrl.algorithms.losses import PolicyTargets, compute_loss_sums
from cptrl.algorithms.soap import SOAP
from cptrl.policies.actor_critic import Policy, PolicyOutput
from cptrl.preference import Preference
from cptrl.ranking import Ranking
from cptrl.rollouts.backend import RolloutBackend
from cptrl.rollouts.batch import RolloutBatch
from cptrl.utils.distributed import ProcessGroup

_MIN_GRADIENT = 1e-7  # below this it is rounding error, which Adam would scale up to a full step
_MAX_LOG_WEIGHT = 1.0  # without truncation, a few long episodes would dominate a reused batch


class TrainingState(nn.Module):
    """Every tensor that further training of one policy depends on."""

    def __init__(self, policy: Policy, resolved: ResolvedSettings) -> None:
        super().__init__()
        trainable = {name: x for name, x in policy.named_parameters() if x.requires_grad}
        multipliers = [
            compute_learning_rate_multiplier(resolved.learning_rate_scaling, *item)
            for item in trainable.items()
        ]
        self.policy, self.optimizer = policy, SOAP(list(trainable.values()), multipliers)
        self.scale = annealing.AdvantageNormalizer().to(policy.device)


class UpdateResult(NamedTuple):
    batch: RolloutBatch
    ranking: Ranking
    """Of the returns of all processes."""
    step_counts: Tensor
    """Environment steps of all processes, `[members, 1]`."""
    targets: PolicyTargets
    loss_metrics: Tensor
    """The means of `LOSS_METRICS` in the last epoch, `[metrics, members]`."""
    gradient: Tensor
    """The last epoch's gradient of the loss, `[members, all parameters]`."""


class Updater:
    """Ranks a batch, estimates its advantages and steps every member's policy.

    `state` is stacked, and `preference` values each member's returns with its own preference.
    """

    def __init__(
        self,
        state: TrainingState,
        preference: Preference,
        backend: RolloutBackend,
        settings: LearnerSettings,
        resolved: ResolvedSettings,
        processes: ProcessGroup,
    ) -> None:
        self.state, self.preference, self.backend = state, preference, backend
        self.settings, self.resolved, self.processes = settings, resolved, processes
        self.estimator = ESTIMATORS[resolved.advantage_estimator](
            preference, processes, settings.gae_lambda, resolved.use_common_random_numbers
        )
        has_kinks = annealing.has_nonsmooth_weighting(preference)
        self.use_smoothing = resolved.allow_smoothing and has_kinks
        self.loss_function = compute_loss_sums
        self._parameters = list(state.policy.parameters())

    @torch.no_grad()
    def update(
        self, batch: RolloutBatch, schedule: Schedule[Tensor], has_activations: bool
    ) -> UpdateResult:
        """Take the gradient steps. `has_activations` says that the backend has recorded `batch`."""
        state, processes, epoch_count = self.state, self.processes, self.resolved.epoch_count
        # Ranks are global, so they precede any split into processes or chunks.
        returns = processes.all_gather(batch.compute_returns())
        step_counts = processes.all_reduce_sum(batch.compute_lengths().sum(-1, keepdim=True))
        ranking = first_ranking = self.preference.rank(returns)
        old_log_probs = None
        if epoch_count > 1:
            old_log_probs = state.policy.head.evaluate_actions(
                batch.action_parameters, batch.action_mask, batch.raw_actions
            ).log_prob
        for epoch in range(epoch_count):
            if self.use_smoothing:
                ranking = annealing.smooth_weightings(ranking, schedule.smoothing_weight)
            phi = annealing.compute_annealed_phi(ranking, returns, schedule.preference_weight)
            if not epoch:
                state.scale.update(
                    phi.centered, step_counts, annealing.have_distinct_returns(ranking)
                )
            # Normalised in float64, where any utility fits.
            ranked = RankedReturns(returns, ranking, phi.divide(state.scale()), epoch)
            estimates = self.estimator.compute_advantages(
                batch, ranked, schedule.max_gae_lambda_reduction
            )
            targets = PolicyTargets(*estimates, old_log_probs)
            gradient, loss_sums, values, log_weights = self._compute_gradient(
                batch, targets, schedule.exploration_coefficient, has_activations and not epoch
            )
            gradient = processes.all_reduce_sum(gradient) / step_counts
            # A NaN counts as a zero gradient, so the weights survive until the error is reported.
            is_usable = gradient.isfinite().all(-1, keepdim=True) & (gradient.abs() > _MIN_GRADIENT)
            trainable = [x for x in self._parameters if x.requires_grad]
            state.optimizer.step(trainable, gradient.where(is_usable, 0.0), schedule.learning_rate)
            if epoch + 1 < epoch_count:
                # φ depends on the policy, so rank as if the new one had sampled these episodes.
                weights = torch.cat(log_weights, -1).clamp(-_MAX_LOG_WEIGHT, _MAX_LOG_WEIGHT).exp()
                ranking = self.preference.rank(returns, processes.all_gather(weights))
                batch = batch._replace(values=torch.cat(values, -1))
        loss_metrics = processes.all_reduce_sum(loss_sums) / step_counts.T
        return UpdateResult(batch, first_ranking, step_counts, targets, loss_metrics, gradient)

    def _compute_gradient(
        self,
        batch: RolloutBatch,
        targets: PolicyTargets,
        exploration_coefficient: Tensor,
        has_activations: bool,
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        """Return the summed gradient and losses, and each chunk's values and log weights."""
        step_count, member_count, episode_count = batch.rewards.shape
        width = max(1, self.resolved.chunk_steps // (step_count * member_count))
        gradient = loss_sums = batch.values.new_zeros(())
        values, log_weights = [], []
        for start in range(0, episode_count, width):
            indices = slice(start, start + width)
            chunk = batch.select_episodes(indices)
            if has_activations:
                readouts = PolicyOutput(chunk.action_parameters, chunk.values).pack()
            else:
                readouts = self.backend.forward_sequence(chunk.inputs).clone()
            chunk_targets = PolicyTargets._make(
                x if x is None else x[..., indices] for x in targets
            )
            with torch.enable_grad():
                sums, chunk_log_weights = self.loss_function(
                    self.state.policy.head,
                    readouts.requires_grad_(),
                    *(chunk, chunk_targets, exploration_coefficient, self.settings.clip_range),
                )
                (readout_gradients,) = torch.autograd.grad(sums[0].sum(), readouts)
            pairs = zip(
                self._parameters,
                self.backend.backpropagate(chunk.inputs, readout_gradients),
                strict=True,
            )
            gradient = gradient + torch.cat(
                [x.reshape(member_count, -1) for p, x in pairs if p.requires_grad], 1
            )
            loss_sums = loss_sums + sums
            values.append(PolicyOutput.unpack(readouts.detach()).value)
            log_weights += [] if chunk_log_weights is None else [chunk_log_weights]
        return gradient, loss_sums, values, log_weights
