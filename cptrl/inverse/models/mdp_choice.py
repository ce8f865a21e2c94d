"""Preferences from decisions in a known FiniteMDP, under the nested valuation."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cptrl.envs.finite import FiniteMDP
from cptrl.envs.finite.trajectory_log import read_decisions
from cptrl.envs.from_gymnasium.factory import make_registered_env
from cptrl.errors import InputError
from cptrl.inverse.data.observations import Integers, Observations, as_column, index_subjects
from cptrl.inverse.diagnostics.state_errors import compute_state_errors
from cptrl.inverse.diagnostics.transition_errors import add_transition_error
from cptrl.inverse.models.likelihood import Likelihood, Prediction, predict_softmax
from cptrl.inverse.models.parameters import (
    ModelParameters,
    ParameterSpace,
    list_shape_parameters,
    prepare_initial_preference,
)
from cptrl.inverse.result import Fit
from cptrl.inverse.settings import FitSettings, pop_fields
from cptrl.preference import Preference
from cptrl.tables.reader import Source
from cptrl.tables.settings import TableSettings
from cptrl.tabular.nested.implicit_gradients import attach_gradients
from cptrl.tabular.nested.solver import solve
from cptrl.utils.validation import validate_number

_MAX_SOLVER_ITERATIONS = 300
_DEFAULT_DISCOUNT = 0.95


@dataclass(frozen=True)
class MDPModel:
    """Choice by softmax(β Q). A stimulus is a state, or with a horizon time × states + state."""

    mdp: FiniteMDP
    time_step_count: int
    """The horizon if the policy depends on time, or else 1."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.time_step_count * self.mdp.states, self.mdp.actions

    def count_outcomes(self, stimulus_count: int) -> int:
        return self.time_step_count * self.mdp.rewards.numel()

    def __call__(
        self, parameters: ModelParameters, stimuli: Tensor, warm_start: Tensor | None
    ) -> Prediction:
        acceptance, discount = (parameters.choice_parameters[x] for x in ("acceptance", "discount"))
        # The iteration limit keeps one ill-conditioned trial step from delaying the whole batch.
        warm_options = {"warm_start": warm_start, "max_iterations": _MAX_SOLVER_ITERATIONS}
        options: Any = {} if warm_start is None else warm_options
        solution = solve(self.mdp, parameters.preference, acceptance, discount=discount, **options)
        q = solution.q
        if torch.is_grad_enabled():
            q = attach_gradients(solution, acceptance, discount)
        values = q.flatten(1, -2).take_along_dim(stimuli.unsqueeze(-1), 1)
        return predict_softmax(values, parameters, solution.values.flatten(1))


class MDPFit(Fit):
    """A fit to decisions in a FiniteMDP."""

    @property
    def mdp(self) -> FiniteMDP:
        assert isinstance(self.likelihood.model, MDPModel)
        return self.likelihood.model.mdp

    @property
    def policy(self) -> Tensor:
        """`[..., states, actions]`, with a time axis before the states if there is a horizon."""
        policy = super().policy
        return policy.unflatten(-2, (-1, self.mdp.states)) if self.mdp.truncates else policy

    def states(self) -> pd.DataFrame:
        """Tabulate the policy's error in each state. See `compute_state_errors` for the columns."""
        levels: dict[str, Any] = {"subject": self.subjects} if self.subjects else {}
        levels |= {"time": range(self.mdp.horizon or 1)} if self.mdp.truncates else {}
        levels["state"] = range(self.mdp.states)
        index = pd.MultiIndex.from_product(list(levels.values()), names=list(levels))
        columns = compute_state_errors(self.likelihood, self.estimate, self._list_stimuli())
        return pd.DataFrame(columns, index if len(levels) > 1 else index.get_level_values(0))

    def most_informative(self, count: int = 5) -> pd.DataFrame:
        """Return the `count` rows of `states()` with the largest expected variance reduction."""
        return self.states().nlargest(count, "usefulness")


def fit(
    mdp: FiniteMDP,
    states: Any,
    actions: Any,
    preference: Preference,
    *,
    subjects: Any = None,
    times: Any = None,
    weights: Any = None,
    counts: Any = None,
    unit: str | None = None,
    **settings: Any,
) -> MDPFit:
    """Fit the softmax policy of `tabular.solve` to observed decisions by maximum likelihood.

    Args:
        mdp: The task. The fit runs on its device.
        states: The state index of each decision, `[decisions]`.
        actions: The action index of each decision, `[decisions]`.
        preference: The family, the fixed values and the initial values. It is not modified.
        subjects: The subject id of each decision.
        times: The time step of each decision, from 0. Required if `mdp` has a horizon.
        weights: Each decision's relative weight in the loss.
        counts: How many times each decision was observed.
        unit: The unit of the rewards, recorded in the fitted preference.
        **settings: Fields of `FitSettings`.

    Returns:
        The estimates and their uncertainty, per subject if `subjects` is given.
    """
    if not isinstance(mdp, FiniteMDP):
        raise InputError("mdp must be a FiniteMDP. For one-step lotteries, use fit_choices.")
    options, model = FitSettings(**settings), MDPModel(mdp, (mdp.truncates and mdp.horizon) or 1)
    observations, ids = _build_observations(mdp, states, actions, subjects, times, weights, counts)
    initial = prepare_initial_preference(preference, "nested", unit, mdp.start.device)
    free = [*list_shape_parameters(initial), "beta"] if options.free is None else options.free
    choice_parameters = {"beta": options.beta or 1.0, "discount": mdp.discount}
    choice_parameters |= {"lapse": options.lapse, "acceptance": options.acceptance}
    space = ParameterSpace(initial, choice_parameters, free, options.tied or (), mdp.rewards)
    return MDPFit.from_likelihood(Likelihood(model, space, observations, ids, options))


def fit_log(
    log: Source,
    preference: Preference,
    mdp: FiniteMDP | str | None = None,
    *,
    discount: float | None = None,
    skip_bad_rows: bool = False,
    **options: Any,
) -> MDPFit:
    """Call `fit` on a table of logged decisions.

    Args:
        log: A path or DataFrame with state and action, and optionally subject, time and weight.
        preference: The family, the fixed values and the initial values.
        mdp: The task or its Gymnasium id. By default it is estimated from the table's reward and
            next_state columns.
        discount: By default the task's own, or else 0.95.
        skip_bad_rows: Skip invalid rows with a note, instead of raising `InputError`.
        **options: Fields of `TableSettings`, and keywords of `fit`.
    """
    reading, assumptions = pop_fields(options, TableSettings) | {"skip_bad_rows": skip_bad_rows}, []
    is_estimated = mdp is None
    if mdp is None:
        mdp = FiniteMDP.from_transitions(log, discount=_DEFAULT_DISCOUNT, **reading)
    if isinstance(mdp, str):
        mdp = getattr((env := make_registered_env(mdp)).unwrapped, "batched", None)
        if not isinstance(mdp, FiniteMDP):
            mdp = FiniteMDP.from_gymnasium(env, _DEFAULT_DISCOUNT)
    if not isinstance(mdp, FiniteMDP):
        raise InputError("mdp must be a FiniteMDP or a Gymnasium id. See FiniteMDP.from_gymnasium.")
    if discount is not None:
        validate_number("discount", discount, 0, 1)
        mdp = copy.copy(mdp)
        mdp.discount = discount
    decisions, notes = read_decisions(log, mdp.states, mdp.actions, mdp.truncates, **reading)
    result = fit(mdp, preference=preference, **decisions, **options)
    if is_estimated:
        estimate = add_transition_error(
            result.likelihood, result.estimate, mdp, lambda x: MDPModel(x, 1)
        )
        result = replace(result, estimate=estimate)
        assumptions.append(
            "The task was estimated from this log, with actions that were never taken as"
            " unavailable. The intervals include its error, but rarely taken actions can bias the"
            " fit beyond them: give the task if it is known."
        )
    if "discount" not in result.likelihood.space.indices:
        assumptions.append(f"The discount is fixed at {mdp.discount:g}.")
    return replace(result, notes=(*notes, *assumptions))


def _build_observations(
    mdp: FiniteMDP, states: Any, actions: Any, subjects: Any, times: Any, weights: Any, counts: Any
) -> tuple[Observations, list[Any] | None]:
    if not (row_count := len(as_column("states", states))):
        raise InputError("There are no decisions to fit: states is empty.")
    states = _as_indices("states", states, row_count, mdp.states)
    actions = _as_indices("actions", actions, row_count, mdp.actions)
    available, terminal = mdp.available.numpy(force=True), mdp.terminal.numpy(force=True)
    for row in np.flatnonzero(~available[states, actions] | terminal[states])[:1]:
        reason = "is terminal" if terminal[states[row]] else "does not offer it"
        raise InputError(
            f"Decision {row} is action {actions[row]} in state {states[row]}, which {reason}."
        )
    if mdp.truncates:
        if times is None:
            raise InputError("With a horizon the policy depends on the time. Pass times, from 0.")
        states = states + mdp.states * _as_indices("times", times, row_count, mdp.horizon or 1)
    subject_indices, subject_ids = index_subjects(subjects, row_count)
    ones = np.ones_like(states)
    counts = _as_indices("counts", ones if counts is None else counts, row_count, 2**53)
    weights = _as_floats("weights", ones if weights is None else weights, row_count)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("weights must be finite numbers of at least 0.")
    if not np.bincount(subject_indices, weights * counts).all():
        raise InputError("There are no decisions to fit: a subject's weights or counts are all 0.")
    return Observations(subject_indices, states, actions, counts, weights), subject_ids


def _as_floats(name: str, values: Any, row_count: int) -> NDArray[np.float64]:
    return np.asarray(pd.to_numeric(as_column(name, values, row_count), errors="coerce"), float)


def _as_indices(name: str, values: Any, row_count: int, limit: int) -> Integers:
    numbers = _as_floats(name, values, row_count)
    valid_mask = (numbers >= 0) & (numbers < limit) & (numbers == numbers.round())
    for row in np.flatnonzero(~valid_mask)[:1]:
        raise InputError(
            f"{name}[{row}] must be an integer from 0 to {limit - 1}, got"
            f" {as_column(name, values).tolist()[row]!r}."
        )
    return numbers.astype(np.int64)
