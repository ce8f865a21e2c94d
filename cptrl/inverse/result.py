"""The result of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.inverse.diagnostics.failures import (
    FAILURE_MESSAGES,
    compute_initial_values,
    detect_reversed_coding,
)
from cptrl.inverse.diagnostics.intervals import compute_intervals
from cptrl.inverse.estimators.independent import Estimate, estimate_parameters
from cptrl.inverse.estimators.typical import compute_typical_theta
from cptrl.inverse.models.likelihood import Likelihood
from cptrl.inverse.report.summary import format_subjects, format_summary, list_notes
from cptrl.preference import Preference
from cptrl.utils.devices import check_memory
from cptrl.utils.formatting import format_count, quote_value

_THETA_TOLERANCE = 1e-6
_BYTES_PER_OUTCOME = 150  # of a prediction without its gradient


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """Estimates for one subject, or with a leading dimension or index over `subjects`.

    An unidentified parameter has an estimate of NaN and an infinite standard error. `preference`
    and `beta` then hold one of the many values that predict the data equally well.
    """

    likelihood: Likelihood
    estimate: Estimate
    notes: Sequence[str] = ()
    """How the data were read, and what was assumed."""
    unanswered: int = 0
    """The number of trials without a response."""

    @classmethod
    def from_likelihood(
        cls, likelihood: Likelihood, notes: Sequence[str] = (), unanswered: int = 0
    ) -> Self:
        """Maximise `likelihood`. Raise `InputError` if no subject has an estimate."""
        subjects, clusters = likelihood.subjects or [], None
        if likelihood.settings.pooling == "complete":
            if len(subjects) > 1:
                mask = detect_reversed_coding(likelihood, compute_initial_values(likelihood))
                _reject_reversed_subjects(subjects, mask.tolist())
                clusters = likelihood.observations.subject_indices
                notes = [*notes, f"Errors are clustered by subject ({len(subjects):,} subjects)."]
            else:
                likelihood = replace(
                    likelihood, settings=replace(likelihood.settings, pooling="none")
                )
            likelihood = likelihood.pool_subjects()
        estimate = estimate_parameters(likelihood, clusters)
        if estimate.population is not None:
            _reject_reversed_subjects(subjects, [x == "reversed" for x in estimate.failures])
        if all(estimate.failures):
            raise InputError(f"There is no estimate: {FAILURE_MESSAGES[estimate.failures[0]]}.")
        if unanswered:
            notes = [*notes, f"Left out {format_count(unanswered, 'unanswered trial')}."]
        return cls(likelihood, estimate, tuple(notes), unanswered)

    @property
    def subjects(self) -> list[Any] | None:
        return self.likelihood.subjects

    @property
    def preference(self) -> Preference:
        """The fitted preference: a batch for several subjects. See also `of` and `typical`."""
        space, theta = self.likelihood.space, self.estimate.theta
        if len(theta) == 1:
            return space.build_preference(theta[0])
        return space.build_parameters(theta).preference

    @property
    def typical(self) -> Preference:
        """The population centre under partial pooling, or else the median subject's preference."""
        return self.likelihood.space.build_preference(self._typical_theta)

    @cached_property
    def _typical_theta(self) -> Tensor:
        if self.estimate.population is not None:
            return self.estimate.population.prior.mean
        return compute_typical_theta(self.likelihood, self.estimate)

    @property
    def beta(self) -> Any:
        return self.trait("beta")

    def trait(self, name: str) -> Any:
        """Return a choice parameter, whether free or fixed: a number, or `[subjects, 1]`.

        Args:
            name: One of beta, lapse, discount, acceptance and noise.
        """
        _, values = self.likelihood.space.build_parameters(self.estimate.theta)
        if name not in values:
            raise InputError(f"name must be one of {', '.join(values)} for this fit, got {name!r}.")
        return float(values[name]) if len(self.estimate.theta) == 1 else values[name]

    @property
    @torch.no_grad()
    def policy(self) -> Tensor:
        """Response probabilities for each distinct stimulus, `[..., stimuli, responses]`."""
        if self.likelihood.model.shape[1] == 1:
            raise InputError("Certainty equivalents have no policy. See fit.preference.")
        parameters = self.likelihood.space.build_parameters(self.estimate.theta)
        policy = self.likelihood.model(parameters, self._list_stimuli(), None).precisions
        return policy[0] if self.subjects is None else policy

    @property
    def log_likelihood(self) -> float:
        """The unweighted log-likelihood of all the data, in nats."""
        return float(self.estimate.log_likelihoods.sum())

    @property
    def log_likelihoods(self) -> "pd.Series[float]":
        return pd.Series(self.estimate.log_likelihoods.numpy(force=True), self.subjects)

    @cached_property
    def degrees_of_freedom(self) -> float:
        """The number of free parameters of all subjects; under partial pooling, the effective."""
        likelihood, theta = self.likelihood, self.estimate.theta
        if (population := self.estimate.population) is None:
            return theta.numel()
        information = likelihood.approximate_loss(theta, likelihood.subject_indices).information
        hat_matrices = torch.linalg.solve(information + population.prior.precision, information)
        leverages = hat_matrices.diagonal(0, -2, -1)
        return float(leverages.sum() + (1 - leverages.mean(0)).sum())

    @property
    def aic(self) -> float:
        return 2 * self.degrees_of_freedom - 2 * self.log_likelihood

    @property
    def estimates(self) -> Any:
        """A Series by parameter, or a DataFrame of subjects by parameters."""
        return self._pivot_column("estimate")

    @property
    def standard_errors(self) -> Any:
        return self._pivot_column("standard_error")

    @property
    def unidentified(self) -> list[str]:
        """The parameters that have no estimate for any subject."""
        return self.likelihood.space.select_names(self.estimate.no_estimate_mask.all(0))

    @property
    def arbitrary(self) -> list[str]:
        """The unidentified parameters that the optimiser moved from their initial values."""
        space, estimate = self.likelihood.space, self.estimate
        moved_mask = ((estimate.theta - space.initial_theta).abs() > _THETA_TOLERANCE).any(0)
        return space.select_names(estimate.no_estimate_mask.all(0) & moved_mask)

    @property
    def assumed(self) -> list[str]:
        """The preference's parameters that are fixed or unidentified."""
        space = self.likelihood.space
        names = [x for x in self.unidentified if x not in space.choice_parameters]
        return [*space.fixed_names, *names]

    @property
    def population(self) -> pd.DataFrame:
        """Under partial pooling: the centre, its confidence interval and the subjects' range."""
        if (population := self.estimate.population) is None:
            raise InputError('Only a fit with pooling="partial" estimates a population.')
        theta, mask = population.prior.mean[None], self.estimate.no_estimate_mask.all(0)[None]
        mean = self.estimate.select(0)._replace(theta=theta, no_estimate_mask=mask)
        centre, subjects = (
            compute_intervals(self.likelihood, mean._replace(covariance=covariance[None]))
            for covariance in (population.mean_covariance, population.prior.precision.inverse())
        )
        columns = {**centre, "people_lower": subjects["lower"], "people_upper": subjects["upper"]}
        return pd.DataFrame(columns, pd.Index(self.likelihood.space.indices, name="parameter"))

    def of(self, subject: Any) -> Self:
        """Return the fit of one subject, whose id is compared as text."""
        if str(subject) not in (ids := list(map(str, self.subjects or []))):
            available = format_subjects(ids) or "there are none"
            raise InputError(f"{quote_value(subject)} is not among the subjects: {available}.")
        estimate = self.estimate.select(index := ids.index(str(subject)))
        if reason := FAILURE_MESSAGES.get(estimate.failures[0]):
            raise InputError(f"Subject {quote_value(subject)} has no estimate: {reason}.")
        rows = self.likelihood.observations.subject_indices == index
        return type(self)(self.likelihood.pool_subjects(rows), estimate, self.notes)

    def to_frame(self) -> pd.DataFrame:
        """Tabulate `estimate`, `standard_error`, `lower`, `upper` and `status`.

        Returns:
            One row per parameter, and per subject if there are subjects.
        """
        index = pd.Index(names := list(self.likelihood.space.indices), name="parameter")
        if self.subjects is not None:
            index = pd.MultiIndex.from_product([pd.Index(self.subjects, name="subject"), index])
        columns = compute_intervals(self.likelihood, self.estimate)
        status = np.where(np.isnan(columns["estimate"]), "not identified", "ok")
        failures = np.repeat(self.estimate.failures, len(names))
        return pd.DataFrame(columns | {"status": np.where(failures == "", status, failures)}, index)

    def __repr__(self) -> str:
        population = None if self.estimate.population is None else self.population
        notes = [*self.notes, *list_notes(self.likelihood, self.estimate, self.arbitrary)]
        scores = f"log-likelihood {self.log_likelihood:.3f}, AIC {self.aic:.1f}"
        return format_summary(self.likelihood, scores, self.to_frame(), population, notes)

    def _list_stimuli(self) -> Tensor:
        """Return every stimulus index for each subject, `[subjects, stimuli]`."""
        theta, model = self.estimate.theta, self.likelihood.model
        byte_count = len(theta) * model.count_outcomes(model.shape[0]) * _BYTES_PER_OUTCOME
        check_memory(byte_count, theta.device, "Use fit.of(subject) instead.")
        return torch.arange(model.shape[0], device=theta.device).expand(len(theta), -1)

    def _pivot_column(self, column: str) -> Any:
        values, names = self.to_frame()[column], list(self.likelihood.space.indices)
        if self.subjects is None:
            return values
        subjects = pd.Index(self.subjects, name="subject")
        return pd.DataFrame(values.to_numpy().reshape(len(subjects), -1), subjects, names)


def _reject_reversed_subjects(subjects: list[Any], mask: list[bool]) -> None:
    """Raise if a subject is reverse-coded, which would bias a pooled estimate."""
    if ids := format_subjects(subjects, mask):
        raise InputError(f"There is no estimate: for {ids} {FAILURE_MESSAGES['reversed']}.")
