"""Model comparison by cross-validated log-likelihood and AIC."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from cptrl.errors import InputError
from cptrl.inverse.estimators.empirical_bayes import fit_empirical_bayes
from cptrl.inverse.estimators.trust_region import minimize_loss
from cptrl.inverse.models.lottery_choice import LotteryModel
from cptrl.inverse.result import Fit
from cptrl.utils.devices import check_memory
from cptrl.utils.validation import validate_integer


def compare(fits: Mapping[str, Fit], folds: int = 5, seed: int = 0) -> pd.DataFrame:
    """Rank fits to the same data by k-fold cross-validation over responses.

    A subject without an estimate in any one fit is excluded from every fit's score.

    Args:
        fits: Fits by name.
        folds: The number of random folds.
        seed: Seeds the assignment of responses to folds.

    Returns:
        One row per fit, best first. `held_out` is the cross-validated log-likelihood,
        `log_likelihood_difference` its difference from the best, and `difference_standard_error`
        the standard error of that difference across folds.
    """
    validate_integer("folds", folds, 2)
    validate_integer("seed", seed, 0)
    results = list(fits.values()) if isinstance(fits, Mapping) else []
    if not results or not all(isinstance(x, Fit) and _match_data(x, results[0]) for x in results):
        raise InputError("fits must map names to fits of the same data, as {name: fit}.")
    # Refitting a separable subject would not move theta, which already fits the held-out data.
    failures = [
        np.take(x.estimate.failures, x.likelihood.observations.subject_indices) for x in results
    ]
    if not (scored_mask := (np.array(failures) == "").all(0)).any():
        raise InputError('No subject has an estimate in every fit. Use pooling="partial".')
    counts = results[0].likelihood.observations.counts
    check_memory(8 * folds * (len(counts) + 4 * len(results)), "cpu", "Lower folds.")
    whole_counts = np.ceil(counts).astype(np.int64)
    fold_counts = np.random.default_rng(seed).multinomial(whole_counts, np.ones(folds) / folds).T
    fold_counts = fold_counts * (counts / whole_counts.clip(min=1))
    scores = np.array([[_score_fold(fit, x, scored_mask) for x in fold_counts] for fit in results])
    differences = scores[scores.sum(-1).argmax()] - scores
    columns = {
        "parameters": [fit.degrees_of_freedom for fit in results],
        "log_likelihood": [fit.log_likelihood for fit in results],
        "aic": [fit.aic for fit in results],
        "held_out": scores.sum(-1),
        "log_likelihood_difference": differences.sum(-1),
        "difference_standard_error": differences.std(-1, ddof=1) * folds**0.5,
    }
    return pd.DataFrame(columns, list(fits)).sort_values("log_likelihood_difference")


def _match_data(first: Fit, second: Fit) -> bool:
    """Stimuli are indexed in order of appearance, so their lotteries are compared too."""

    def list_arrays(fit: Fit) -> list[np.ndarray]:
        observations, model = fit.likelihood.observations, fit.likelihood.model
        fields = vars(model).values() if isinstance(model, LotteryModel) else []
        lotteries = (x.numpy(force=True) for x in fields if isinstance(x, torch.Tensor))
        return [observations.stimuli, observations.responses, observations.counts, *lotteries]

    left, right = list_arrays(first), list_arrays(second)
    return len(left) == len(right) and all(map(np.array_equal, left, right))


@torch.no_grad()
def _score_fold(fit: Fit, test_counts: np.ndarray, scored_mask: np.ndarray) -> float:
    """Refit the subjects, and any population, without `test_counts`, and score those."""
    likelihood, observations = fit.likelihood, fit.likelihood.observations
    training, test = (
        replace(likelihood, observations=observations._replace(counts=counts))
        for counts in ((observations.counts - test_counts).clip(min=0), test_counts * scored_mask)
    )
    indices = likelihood.subject_indices
    if fit.estimate.population is None:
        result = minimize_loss(training, fit.estimate.theta, indices)
    else:
        result, _ = fit_empirical_bayes(training)
    return float((test.data.counts * test.predict(result.theta, indices).log_densities).sum())
