"""Potential-based shaping: estimates of φ(R) before each step, from the cumulative reward.

With φ held fixed, the CPT gradient is the ordinary gradient of E[φ(R)]. A reward of φ(S') - φ(S)
for a step that takes the cumulative reward from S to S' makes that a sum, which admits a critic.
Step tensors are `[steps, members, episodes]`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cptrl.algorithms.advantages.annealing import AnnealedPhi
from cptrl.preference import Preference
from cptrl.ranking import Ranking
from cptrl.rollouts.batch import RolloutBatch, mask_inactive
from cptrl.utils.distributed import ProcessGroup

_GRID_POINT_COUNT, _SMOOTHED_POINT_COUNT = 1025, 512
_MIN_STEPS_FOR_NORMAL = 16  # a sum of fewer rewards is too far from normal


def compute_potential(
    preference: Preference, ranking: Ranking, phi: AnnealedPhi, points: Tensor
) -> Tensor:
    """Interpolate φ at `points` on a uniform grid over the range of the batch's returns.

    Shaping need not be exact. Outside the grid φ is extrapolated at its typical derivative, since
    the true one there can be huge, as in a batch of only gains.
    """
    low, high = ranking.outcomes[:, :1], ranking.outcomes[:, -1:]
    grid = _create_grid(low, high, _GRID_POINT_COUNT)
    exact = ranking.phi_at(preference.utilities(grid))
    values = phi.cpt_coefficient * exact + phi.linear_coefficient * grid - phi.mean
    return interpolate_linear(values, low, high, phi.typical_derivative, points)


def compute_expected_potential(
    preference: Preference,
    ranking: Ranking,
    phi: AnnealedPhi,
    cumulative_rewards: Tensor,
    returns: Tensor,
    processes: ProcessGroup,
) -> Tensor:
    """Return E φ(cumulative reward + G), for a normal G with the moments of the reward-to-go.

    Early in a long episode a reward matters by φ's derivative at the possible returns. Its
    derivative at the cumulative reward, with the kink at the reference, would add mostly noise.
    """
    to_go, episode_count = returns - cumulative_rewards, phi.centered.shape[-1]
    mean = processes.all_reduce_sum(to_go.sum(-1, keepdim=True)) / episode_count
    squares = to_go.sub_(mean).square_().sum(-1, keepdim=True)
    variance = processes.all_reduce_sum(squares) / episode_count
    low, high = ranking.outcomes[:, :1], ranking.outcomes[:, -1:]
    low, high = low - (high - low) / 2, high + (high - low) / 2
    grid = _create_grid(low, high, _SMOOTHED_POINT_COUNT)
    values = compute_potential(preference, ranking, phi, grid).float()
    # Smoothing preserves a line, and subtracting the chord makes φ periodic for the FFT.
    chord = _create_grid(values[:, :1], values[:, -1:], _SMOOTHED_POINT_COUNT)
    frequencies = torch.fft.rfftfreq(_SMOOTHED_POINT_COUNT, dtype=values.dtype, device=grid.device)
    frequencies = frequencies / (grid[:, 1:2] - grid[:, :1]).float()
    attenuation = (-2 * torch.pi**2 * variance * frequencies.square()).nan_to_num_(0).exp_()
    smoothed = torch.fft.irfft(torch.fft.rfft(values - chord) * attenuation) + chord
    return interpolate_linear(
        smoothed, low, high, phi.typical_derivative, cumulative_rewards + mean
    )


def compute_shaped_estimates(
    batch: RolloutBatch,
    preference: Preference,
    ranking: Ranking,
    phi: AnnealedPhi,
    processes: ProcessGroup,
) -> Tensor:
    """Estimate φ(R) before each step without a critic: the potential plus its mean residual."""
    rewards, active_mask = batch.rewards.float(), batch.active_mask
    cumulative = pad(rewards[:-1].cumsum(0), (0, 0, 0, 0, 1, 0))
    if active_mask is None and len(rewards) >= _MIN_STEPS_FOR_NORMAL:
        returns = cumulative[-1] + rewards[-1]
        estimates = compute_expected_potential(
            preference, ranking, phi, cumulative, returns, processes
        )
    else:
        estimates = compute_potential(preference, ranking, phi, cumulative)
    residuals = processes.get_local_shard(phi.centered).float() - estimates
    sums = mask_inactive(residuals, active_mask).sum(-1, keepdim=True)
    if active_mask is None:
        return estimates.add_(processes.all_reduce_sum(sums) / phi.centered.shape[-1])
    local = torch.cat([sums, active_mask.sum(-1, keepdim=True)], -1)
    sums, counts = processes.all_reduce_sum_ragged(local).split(1, -1)
    return estimates.addcdiv_(sums, counts.clamp(min=1))


def interpolate_linear(
    values: Tensor, low: Tensor, high: Tensor, outer_derivative: Tensor, points: Tensor
) -> Tensor:
    """Interpolate `values`, `[..., grid points]` from `low` to `high`, at `points`, `[..., n]`."""
    last_index = values.shape[-1] - 1
    spacing, low, high = (x.to(points) for x in ((high - low) / last_index, low, high))
    clamped = points.clamp(low, high)
    position = ((clamped - low) / spacing).nan_to_num_(0, 0, 0).clamp_(0, last_index)
    index = position.long()
    left, difference = (
        table.to(points).expand(*points.shape[:-1], -1).gather(-1, index)
        for table in (values, pad(values.diff(), (0, 1)))
    )
    inside = left.addcmul_(difference, position.frac_())
    return inside.addcmul_(points - clamped, outer_derivative.to(points))


def _create_grid(low: Tensor, high: Tensor, point_count: int) -> Tensor:
    indices = torch.arange(point_count, dtype=low.dtype, device=low.device)
    return low + (high - low) / (point_count - 1) * indices
