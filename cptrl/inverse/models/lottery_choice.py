"""Preferences from one-step choices between lotteries, or from certainty equivalents."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.inverse.data.observations import Observations, index_subjects
from cptrl.inverse.data.trials import Trials, read_trials
from cptrl.inverse.diagnostics.dominance import check_dominance
from cptrl.inverse.models.likelihood import Likelihood, Prediction, predict_softmax
from cptrl.inverse.models.parameters import (
    ModelParameters,
    ParameterSpace,
    list_shape_parameters,
    prepare_initial_preference,
)
from cptrl.inverse.result import Fit
from cptrl.inverse.settings import ChoiceTableSettings, FitSettings, pop_fields
from cptrl.preference import Preference, Valuation
from cptrl.tables.reader import Source
from cptrl.tabular.nested.shortfall_risk import Shortfall, drop_impossible_outcomes, has_weighting
from cptrl.utility import Prospect
from cptrl.utils.devices import select_device
from cptrl.utils.validation import validate_choice
from cptrl.weighting import Identity

_EXPONENTS = ("gain_exponent", "loss_exponent")
_NO_WEIGHTING_NOTE = (
    "Probabilities do not vary, so the fit has no probability weighting. To hold a weighting at its"
    " given values, name the other parameters in free."
)


@dataclass(frozen=True)
class LotteryModel:
    """Softmax choice among lotteries. The tensors are `[stimuli, options, outcomes]`."""

    outcomes: Tensor
    probabilities: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outcomes), self.outcomes.shape[1]

    def count_outcomes(self, stimulus_count: int) -> int:
        return stimulus_count * self.outcomes[0].numel()

    def __call__(
        self, parameters: ModelParameters, stimuli: Tensor, warm_start: Tensor | None
    ) -> Prediction:
        values = self.compute_values(parameters, stimuli)
        return predict_softmax(values, parameters, stimuli[:, :0].double())

    def compute_values(
        self, parameters: ModelParameters, stimuli: Tensor, as_equivalents: bool = False
    ) -> Tensor:
        """Return each option's value or certainty equivalent, `[batch, stimuli, options]`."""
        # Batched preference parameters broadcast along the second-to-last axis.
        outcomes, probabilities = (
            x[stimuli.T].transpose(1, 2) for x in (self.outcomes, self.probabilities)
        )
        preference = parameters.preference
        if preference.valuation == "nested":
            values = _compute_shortfalls(parameters, outcomes, probabilities)
            if as_equivalents:  # shortfall is translation-equivariant
                zero = torch.zeros_like(outcomes[:1, :1, :, :1])
                values = values - _compute_shortfalls(parameters, zero, zero + 1)
        elif as_equivalents:
            values = preference.certainty_equivalent(outcomes, probabilities)
        else:
            values = preference.rank(outcomes, probabilities).value()
        return values.permute(2, 0, 1)


@dataclass(frozen=True)
class EquivalentModel(LotteryModel):
    """Certainty equivalents with normal noise. Each stimulus includes its reported equivalent."""

    reported: Tensor

    def __call__(
        self, parameters: ModelParameters, stimuli: Tensor, warm_start: Tensor | None
    ) -> Prediction:
        means = self.compute_values(parameters, stimuli, as_equivalents=True)
        noise = parameters.choice_parameters["noise"].unsqueeze(-1).expand_as(means)
        residuals = (self.reported[stimuli].unsqueeze(-1) - means) / noise
        log_densities = -(residuals**2 + math.log(2 * math.pi)) / 2 - noise.log()
        precisions = torch.cat([noise.detach() ** -2, torch.full_like(means, 2)], -1)
        moments = torch.cat([means, noise.log()], -1)
        return Prediction(log_densities, moments, precisions, stimuli[:, :0].double(), means)


def fit_choices(
    table: Source,
    preference: Preference,
    *,
    valuation: Valuation = "total",
    unit: str | None = "money",
    device: str | torch.device = "cpu",
    **options: Any,
) -> Fit:
    """Fit a preference to one-step choices or certainty equivalents by maximum likelihood.

    Args:
        table: A path or DataFrame with one row per trial.
        preference: The family, the fixed values and the initial values. It is not modified.
        valuation: `"total"` values a lottery by its CPT value, `"nested"` by its shortfall.
        unit: The unit of the outcomes, recorded in the fitted preference.
        device: The torch device to fit on.
        **options: Fields of `FitSettings` and `ChoiceTableSettings`.

    Returns:
        The estimates and their uncertainty, per subject if the table has a subject column.
    """
    validate_choice("valuation", valuation, ("total", "nested"))
    table_settings = ChoiceTableSettings(**pop_fields(options, ChoiceTableSettings))
    settings, trials = FitSettings(**options), read_trials(table, table_settings)
    initial = prepare_initial_preference(preference, valuation, unit, select_device(device))
    model, stimuli = _build_model(trials, initial.reference.device)
    initial.value(model.outcomes, model.probabilities)  # raises if the utility overflows
    indices, subject_ids = index_subjects(trials.subjects, len(stimuli))
    responses = np.zeros_like(indices) if trials.choices is None else trials.choices
    observations = Observations(indices, stimuli, responses, trials.counts, trials.weights)
    check_dominance(trials, indices, settings.lapse)

    free, notes = list(settings.free or ()), trials.notes
    if settings.free is None:
        free = [
            *list_shape_parameters(initial),
            "weighting",
            *["beta"] * (trials.choices is not None),
        ]
        # An initial weighting that the data cannot correct would bias the utility.
        if has_weighting(initial) and not _has_varying_probabilities(
            trials, float(initial.reference)
        ):
            initial.gain_weight, initial.loss_weight = Identity(), Identity()
            notes.append(_NO_WEIGHTING_NOTE)
    choice_parameters = {"acceptance": settings.acceptance} if valuation == "nested" else {}
    if settings.acceptance and not choice_parameters:
        raise InputError(f'acceptance={settings.acceptance} requires valuation="nested".')
    if trials.choices is None:
        if settings.beta or settings.lapse or {"beta", "lapse"} & set(free):
            raise InputError(
                "beta and lapse require a table of choices. This table holds certainty"
                " equivalents, whose parameter is noise."
            )
        choice_parameters["noise"] = (float(model.outcomes.abs().max()) or 1.0) / 10
        free.append("noise")
    else:
        choice_parameters |= {"beta": settings.beta or 1.0, "lapse": settings.lapse}
    tied = _get_default_ties(initial, trials, free) if settings.tied is None else settings.tied
    space = ParameterSpace(initial, choice_parameters, free, tied, model.outcomes)
    likelihood = Likelihood(model, space, observations, subject_ids, settings)
    return Fit.from_likelihood(likelihood, notes, trials.unanswered_count)


def _compute_shortfalls(
    parameters: ModelParameters, outcomes: Tensor, probabilities: Tensor
) -> Tensor:
    """Solve for shortfall values, attaching their implicit gradient in `parameters`."""
    acceptance = parameters.choice_parameters["acceptance"]
    valuation = Shortfall(parameters.preference, acceptance, outcomes.device)
    values = valuation(outcomes, probabilities)
    return (
        values
        + valuation.compute_gradient_surrogate(outcomes, probabilities, values, acceptance)[0]
    )


def _build_model(trials: Trials, device: torch.device) -> tuple[LotteryModel, Any]:
    """Return a model of the distinct stimuli, and each trial's stimulus index."""
    reported = np.zeros(len(trials.weights)) if trials.equivalents is None else trials.equivalents
    lotteries = np.concatenate([trials.outcomes, trials.probabilities], -1)
    rows = np.c_[lotteries.reshape(len(reported), -1), reported]
    stimuli = pd.DataFrame(rows).groupby([*range(rows.shape[1])], sort=False).ngroup().to_numpy()
    first_rows = np.unique(stimuli, return_index=True)[1]
    outcomes, probabilities, equivalents = (
        torch.from_numpy(x[first_rows]).to(device) for x in (*trials[:2], reported)
    )
    outcomes = drop_impossible_outcomes(outcomes, probabilities)
    if trials.equivalents is None:
        return LotteryModel(outcomes, probabilities), stimuli
    return EquivalentModel(outcomes, probabilities, equivalents), stimuli


def _has_varying_probabilities(trials: Trials, reference: float) -> bool:
    """Return whether either weighting is evaluated at two or more probabilities in (0, 1)."""
    for sign in (1, -1):
        magnitudes = sign * (trials.outcomes - reference)
        order = np.argsort(-magnitudes, -1)
        magnitudes = np.take_along_axis(magnitudes, order, -1).clip(min=0)
        tails = np.take_along_axis(trials.probabilities, order, -1).cumsum(-1).round(9)
        is_used = (np.diff(magnitudes, append=0) < 0) & (tails > 0) & (tails < 1)
        if len(np.unique(tails[is_used])) > 1:
            return True
    return False


def _get_default_ties(initial: Preference, trials: Trials, free: list[str]) -> tuple[str, ...]:
    """Tie the exponents, which are confounded with λ except in equivalents of unmixed lotteries."""
    are_free = all({"utility", x, f"utility.{x}"}.intersection(free) for x in _EXPONENTS)
    has_mixed = ((trials.outcomes > 0).any(-1) & (trials.outcomes < 0).any(-1)).any()
    confounded = isinstance(initial.utility, Prospect) and (has_mixed or trials.equivalents is None)
    return ("=".join(_EXPONENTS),) if confounded and are_free else ()
