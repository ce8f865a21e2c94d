"""One advantage estimator for each value of the setting `credit`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cptrl.algorithms.advantages import gae
from cptrl.algorithms.advantages.annealing import AnnealedPhi, have_distinct_returns
from cptrl.algorithms.advantages.potential import compute_shaped_estimates
from cptrl.preference import Preference
from cptrl.ranking import Ranking
from cptrl.rollouts.batch import RolloutBatch, mask_inactive
from cptrl.utils.distributed import ProcessGroup

_MIN_VARIANCE_FRACTION = 0.25


class RankedReturns(NamedTuple):
    """The returns of all processes' episodes, `[members, episodes]`, under the current policy."""

    returns: Tensor
    ranking: Ranking
    phi: AnnealedPhi
    epoch: int
    """The number of gradient steps already taken on this batch."""


@dataclass
class AdvantageEstimator(ABC):
    preference: Preference
    processes: ProcessGroup
    gae_lambda: float | None
    use_common_random_numbers: bool

    @abstractmethod
    def compute_advantages(
        self, batch: RolloutBatch, ranked: RankedReturns, max_gae_lambda_reduction: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return advantages and the critic's targets, if any, `[steps, members, episodes]`."""


class StepAdvantages(AdvantageEstimator):
    """`credit="step"`: GAE over the shaped estimates of φ(R) plus the critic."""

    def compute_advantages(
        self, batch: RolloutBatch, ranked: RankedReturns, max_gae_lambda_reduction: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        processes, is_paired = self.processes, self.use_common_random_numbers
        phi, active_mask = processes.get_local_shard(ranked.phi.centered).float(), batch.active_mask
        estimates = compute_shaped_estimates(
            batch, self.preference, ranked.ranking, ranked.phi, processes
        )
        if self.gae_lambda is None:
            fraction = gae.compute_nonterminal_variance_fraction(
                gae.compute_td_errors(estimates, phi, active_mask),
                active_mask,
                is_paired,
                processes,
            )
            gae_lambda = 1 - max_gae_lambda_reduction.float() * fraction.clamp(
                _MIN_VARIANCE_FRACTION
            )
        else:
            gae_lambda = phi.new_full((), self.gae_lambda)
        # A batch of equal returns has no signal, so it must not propagate the critic's errors.
        estimates.addcmul_(batch.values, have_distinct_returns(ranked.ranking).float())
        td_errors = gae.compute_td_errors(estimates, phi, active_mask)
        paired_errors = gae.subtract_control_variate(td_errors, processes) if is_paired else None
        advantages = gae.compute_gae(td_errors, gae_lambda)
        value_targets = batch.values + advantages
        if paired_errors is not None:
            advantages = mask_inactive(gae.compute_gae(paired_errors, gae_lambda), active_mask)
        return advantages, value_targets


class PublishedAdvantages(AdvantageEstimator):
    """`credit="published"`: φ(R) minus its mean, for every step of the episode."""

    def compute_advantages(
        self, batch: RolloutBatch, ranked: RankedReturns, max_gae_lambda_reduction: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        advantages = ranked.phi.centered - self._compute_baseline(ranked)
        advantages = self.processes.get_local_shard(advantages).float().expand_as(batch.values)
        return mask_inactive(advantages, batch.active_mask), None

    def _compute_baseline(self, ranked: RankedReturns) -> Tensor | float:
        return 0.0


class LeaveOneOutAdvantages(PublishedAdvantages):
    """`credit="episode"`: φ(R) minus its leave-one-out baseline."""

    def _compute_baseline(self, ranked: RankedReturns) -> Tensor | float:
        if not ranked.epoch:  # later epochs have importance weights, for which it is not defined
            phi, centered_returns = ranked.phi, ranked.returns - ranked.returns.mean(-1, True)
            cpt_term = phi.cpt_coefficient * ranked.ranking.advantages()
            self._baseline = phi.centered - cpt_term - phi.linear_coefficient * centered_returns
        return self._baseline


ESTIMATORS: dict[str, type[AdvantageEstimator]] = {
    "step": StepAdvantages,
    "episode": LeaveOneOutAdvantages,
    "published": PublishedAdvantages,
}
