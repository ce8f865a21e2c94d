"""TD errors, a control variate and generalised advantage estimation (GAE).

Step tensors are `[steps, members, episodes]`, and per-member scalars `[members, 1]`.
"""

import torch
from torch import Tensor

from cptrl.rollouts.batch import mask_inactive
from cptrl.utils.distributed import ProcessGroup


def compute_td_errors(estimates: Tensor, phi: Tensor, active_mask: Tensor | None) -> Tensor:
    """Return each step's change in `estimates` of φ(R). The final estimate is `phi`."""
    if active_mask is not None:
        estimates = estimates.where(active_mask, phi)
    return estimates.diff(dim=0, append=phi.unsqueeze(0))


def compute_gae(td_errors: Tensor, gae_lambda: Tensor) -> Tensor:
    """Overwrite `td_errors` with the advantages A_t = Σk λ^k td_errors_t+k, and return them."""
    rows = td_errors.unbind()
    for row, next_row in zip(rows[-2::-1], rows[::-1], strict=False):
        row.addcmul_(next_row, gae_lambda)
    return td_errors


def subtract_control_variate(td_errors: Tensor, processes: ProcessGroup) -> Tensor:
    """Reduce the variance of `td_errors` using common random numbers.

    Episodes i and i + episodes / 2 share environment noise and sample actions independently,
    so each one's TD errors are a control variate for the other's.
    """
    paired_errors = td_errors.roll(td_errors.shape[-1] // 2, dims=-1)
    coefficient = _divide_sums(td_errors * paired_errors, paired_errors.square(), processes)
    return td_errors - coefficient * paired_errors


def compute_nonterminal_variance_fraction(
    td_errors: Tensor, active_mask: Tensor | None, is_paired: bool, processes: ProcessGroup
) -> Tensor:
    """Return the fraction of the variance of φ(R) that arises before each episode's last step.

    Only that part can be removed by a smaller λ. It is near 1 in a market, and near 0 with only
    terminal rewards.
    """
    nonterminal = (subtract_control_variate(td_errors, processes) if is_paired else td_errors)[:-1]
    nonterminal = mask_inactive(nonterminal, None if active_mask is None else active_mask[1:])
    return _divide_sums(nonterminal.square(), td_errors.square(), processes)


def _divide_sums(numerator: Tensor, denominator: Tensor, processes: ProcessGroup) -> Tensor:
    local_sums = torch.stack([x.sum(0).sum(-1, keepdim=True) for x in (numerator, denominator)])
    return torch.div(*processes.all_reduce_sum(local_sums)).nan_to_num(nan=0, posinf=0, neginf=0)
