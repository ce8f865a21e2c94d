"""Cluster-robust errors of a completely pooled fit, with each subject as one cluster."""

import torch
from torch import Tensor

from cptrl.inverse.data.observations import Integers
from cptrl.inverse.models.likelihood import Likelihood, compute_jacobian


@torch.enable_grad()
def compute_cluster_score_covariance(
    likelihood: Likelihood, theta: Tensor, clusters: Integers
) -> tuple[Tensor, Tensor]:
    """Estimate the covariance of the score from its variation between clusters.

    This is the one-step jackknife (CR3): with cluster scores s and informations I_g that sum to
    I, omitting a cluster moves the estimate by (I - I_g)⁻¹ s. The plain sandwich uses I⁻¹ s,
    which is too small for few or unequal clusters.

    Args:
        likelihood: Of all observations, pooled as one subject.
        theta: The pooled estimate, `[1, size]`.
        clusters: The cluster index of each row of `likelihood.observations`.

    Returns:
        The covariance, `[1, size, size]`, and its degrees of freedom, `[1]`: the effective number
        of clusters (Kish) minus 1.
    """
    data, observations = likelihood.data, likelihood.observations
    theta = theta.clone().requires_grad_()
    prediction = likelihood.predict(theta, likelihood.subject_indices)
    response_scores = compute_jacobian(prediction.log_densities, theta)[0]
    jacobian = compute_jacobian(prediction.moments, theta)[0]
    row_clusters, stimuli, responses = (
        torch.tensor(x, device=theta.device)
        for x in (clusters, observations.stimuli, observations.responses)
    )
    slots, sizes = torch.searchsorted(data.stimuli[0], stimuli), row_clusters.bincount().tolist()

    def compute_information(rows: Tensor) -> Tensor:
        weights = prediction.precisions[0, slots[rows]] * data.row_weights[rows, None]
        row_jacobian = jacobian[slots[rows]].flatten(0, 1)
        return (row_jacobian * weights.view(-1, 1)).T @ row_jacobian

    groups = row_clusters.argsort(stable=True).split(sizes)
    informations = torch.stack([compute_information(rows) for rows in groups])
    scores = torch.stack(
        [data.row_weights[x] @ response_scores[slots[x], responses[x]] for x in groups]
    )
    inverses = torch.linalg.pinv(informations.sum(0) - informations, atol=1e-7, hermitian=True)
    scores = scores + (informations @ inverses @ scores.unsqueeze(-1)).squeeze(-1)
    scores = scores - scores.mean(0)
    totals = torch.stack([data.row_weights[rows].sum() for rows in groups])
    dof = (totals.sum() ** 2 / totals.square().sum() - 1).clamp(min=1)
    return (scores.T @ scores * (1 - 1 / len(groups)))[None], dof[None]
