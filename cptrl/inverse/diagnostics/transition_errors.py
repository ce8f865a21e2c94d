"""The error in fitted parameters that comes from estimating the MDP from the same log."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cptrl.envs.finite import FiniteMDP
from cptrl.inverse.diagnostics.identifiability import detect_large_variance
from cptrl.inverse.estimators.independent import Estimate
from cptrl.inverse.estimators.trust_region import minimize_loss
from cptrl.inverse.estimators.typical import compute_median_theta
from cptrl.inverse.models.likelihood import Likelihood, ResponseModel

_PILOT_RESAMPLE_COUNT, _RESAMPLE_COUNT, _REFIT_ITERATIONS = 8, 30, 3


@torch.no_grad()
def add_transition_error(
    likelihood: Likelihood,
    estimate: Estimate,
    mdp: FiniteMDP,
    build_model: Callable[[FiniteMDP], ResponseModel],
) -> Estimate:
    """Widen the covariances of `estimate` by a parametric bootstrap of the transitions.

    Each resample redraws the outcomes of every state-action pair, and refits the median subject's
    expected choice counts. Noise in the MDP also biases the fit, so the second moment is taken
    about the estimate rather than about the resamples' mean.

    Args:
        mdp: The empirical MDP of the decisions in `likelihood`, without a horizon.
        build_model: Returns the response model for a resampled MDP.
    """
    pooled, theta = likelihood.pool_subjects(), compute_median_theta(estimate)[None]
    states, counts = pooled.data.stimuli[0], pooled.data.counts[0]
    settings = replace(likelihood.settings, method="natural", max_iterations=_REFIT_ITERATIONS)
    rng = np.random.default_rng(settings.seed)

    def sample_shifts(centre: Tensor, resample_count: int) -> Tensor:
        policy = pooled.predict(centre, pooled.subject_indices).precisions[0]
        target = pooled.with_counts(states, policy * counts.sum(-1, keepdim=True))
        models = (
            build_model(_resample_mdp(mdp, states, counts, rng)) for _ in range(resample_count)
        )
        resamples = (replace(target, model=model, settings=settings) for model in models)
        return (
            torch.cat([minimize_loss(x, centre, x.subject_indices).theta for x in resamples])
            - centre
        )

    # The bias grows with beta, which it lowers, so it is measured again at a corrected point.
    shifts = sample_shifts(theta, _PILOT_RESAMPLE_COUNT)
    shifts = sample_shifts(theta - shifts.mean(0), _RESAMPLE_COUNT)
    error = shifts.T @ shifts / _RESAMPLE_COUNT
    covariance, population = estimate.covariance + error, estimate.population
    if population is not None:
        population = population._replace(mean_covariance=population.mean_covariance + error)
    mask = estimate.no_estimate_mask | detect_large_variance(error)
    return estimate._replace(covariance=covariance, no_estimate_mask=mask, population=population)


def _resample_mdp(
    mdp: FiniteMDP, states: Tensor, counts: Tensor, rng: np.random.Generator
) -> FiniteMDP:
    """Redraw `counts`, `[len(states), actions]`, outcomes of each action in `states`."""
    weights = mdp.probabilities * mdp.available.unsqueeze(-1)
    draws = rng.multinomial(counts.long().cpu().numpy(), mdp.probabilities[states].cpu().numpy())
    frequencies = weights.new_tensor(draws) / counts.unsqueeze(-1)
    weights[states] = frequencies.where(counts.unsqueeze(-1) > 0, weights[states])
    tables = weights, mdp.next_states, mdp.rewards
    return FiniteMDP(*tables, mdp.start, mdp.discount, mdp.horizon, mdp.terminal).to(weights.device)
