"""The negative log-likelihood of a batch of parameters, its gradient and Fisher information."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cptrl.errors import InputError
from cptrl.inverse.data.observations import Observations, ResponseCounts
from cptrl.inverse.models.parameters import ModelParameters, ParameterSpace
from cptrl.inverse.settings import FitSettings
from cptrl.utils.devices import check_memory

_BYTES_PER_OUTCOME = 400  # peak usage, with the graph of two backward passes


class Prediction(NamedTuple):
    """A model's response distributions for a batch of parameters and their stimuli."""

    log_densities: Tensor
    """`[batch, stimuli, responses]`; 0 for an unavailable response."""
    moments: Tensor
    precisions: Tensor
    """The Fisher information of one response is Σ precision × d(moment) d(moment)ᵀ."""
    warm_start: Tensor
    """Solver state that accelerates a prediction at nearby parameters, `[batch, ...]`."""
    values: Tensor
    """The noise-free value of each response, `[batch, stimuli, responses]`."""


class ResponseModel(Protocol):
    """A distribution over responses, given parameters and a stimulus (a trial or a state)."""

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of stimuli and of options. A continuous response counts as one option."""

    def count_outcomes(self, stimulus_count: int) -> int:
        """Count the outcomes that one batch row evaluates, for memory estimates."""

    def __call__(
        self, parameters: ModelParameters, stimuli: Tensor, warm_start: Tensor | None
    ) -> Prediction:
        """Predict the responses to `stimuli`, indices of shape `[batch, stimuli]`."""


class QuadraticApproximation(NamedTuple):
    """The loss to second order, `[batch, ...]`. It is ∞ for a row whose prediction failed."""

    loss: Tensor
    gradient: Tensor
    information: Tensor
    warm_start: Tensor


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A response model and its data.

    Methods take `theta`, `[batch, size]`, and `subject_indices`, `[batch]`: the subject on whose
    data each row is evaluated.
    """

    model: ResponseModel
    space: ParameterSpace
    observations: Observations
    subjects: list[Any] | None
    settings: FitSettings
    negates_beta: bool = False
    """Whether the option of lower value is the more probable, as under reversed coding."""

    @cached_property
    def data(self) -> ResponseCounts:
        """The observations, aggregated by subject, stimulus and response."""
        is_kl, device = self.settings.loss == "kl", self.space.initial_theta.device
        return self.observations.aggregate(self.model.shape[1], is_kl, device)

    @cached_property
    def subject_indices(self) -> Tensor:
        return torch.arange(len(self.data.counts), device=self.data.counts.device)

    def pool_subjects(self, rows: Any = slice(None)) -> "Likelihood":
        """Return the likelihood of the observations at `rows`, as those of one subject."""
        subset = Observations._make(column[rows] for column in self.observations)
        observations = subset._replace(subject_indices=0 * subset.subject_indices)
        return replace(self, observations=observations, subjects=None)

    def with_counts(self, stimuli: Tensor, counts: Tensor) -> "Likelihood":
        """Return the likelihood of one subject's expected `counts`, `[len(stimuli), responses]`."""
        rows, responses = (counts > 0).nonzero().T
        columns = 0 * rows, stimuli[rows], responses, counts[rows, responses], 1.0 + 0 * rows
        observations = Observations._make(column.numpy(force=True) for column in columns)
        return replace(self, observations=observations, subjects=None)

    def check_batch_memory(self, batch_size: int) -> None:
        """Raise `InputError` if `batch_size` simultaneous optimisations do not fit in memory."""
        outcome_count = batch_size * self.model.count_outcomes(self.data.counts.shape[1])
        advice = "Lower starts, fit fewer subjects at once, or shorten the task's horizon."
        check_memory(outcome_count * _BYTES_PER_OUTCOME, self.data.counts.device, advice)

    def predict(
        self, theta: Tensor, subject_indices: Tensor, warm_start: Tensor | None = None
    ) -> Prediction:
        """Predict each row's responses to the stimuli that its subject saw."""
        parameters = self.space.build_parameters(theta)
        if self.negates_beta:
            parameters.choice_parameters["beta"] = -parameters.choice_parameters["beta"]
        return self.model(parameters, self.data.stimuli[subject_indices], warm_start)

    def compute_loss(self, prediction: Prediction, subject_indices: Tensor) -> Tensor:
        """Return the weighted negative log-likelihood in nats, `[batch]`."""
        return -(self.data.weighted_counts[subject_indices] * prediction.log_densities).sum((1, 2))

    @torch.enable_grad()
    def approximate_loss(
        self,
        theta: Tensor,
        subject_indices: Tensor,
        warm_start: Tensor | None = None,
        with_information: bool = True,
    ) -> QuadraticApproximation:
        """Expand the loss at `theta`. The information is 0 unless `with_information` is set."""
        theta = theta.detach().requires_grad_()
        information = theta.new_zeros(*theta.shape, theta.shape[-1])
        try:
            prediction = self.predict(theta, subject_indices, warm_start)
        except InputError:  # an overflow in one row fails the batch, so bisect it
            if warm_start is None:
                initial = self.predict(self.space.initial_theta[None], subject_indices[:1])
                warm_start = initial.warm_start.expand(len(theta), -1)
            if len(theta) == 1:
                loss = theta.new_full((1,), torch.inf)
                return QuadraticApproximation(loss, theta.detach() * 0, information, warm_start)
            halves = zip(theta.chunk(2), subject_indices.chunk(2), warm_start.chunk(2), strict=True)
            results = (self.approximate_loss(*half, with_information) for half in halves)
            return QuadraticApproximation._make(map(torch.cat, zip(*results, strict=True)))
        loss = self.compute_loss(prediction, subject_indices)
        gradient = _compute_gradient(loss.sum(), theta, retain_graph=with_information)
        if with_information:
            visit_counts = self.data.weighted_counts[subject_indices].sum(-1)
            information = compute_fisher_information(prediction, theta, visit_counts)
        finite_mask = (loss + gradient.sum(-1) + information.sum((1, 2))).isfinite()
        gradient, information = (x.nan_to_num(0.0, 0.0, 0.0) for x in (gradient, information))
        loss = loss.detach().where(finite_mask, torch.inf)
        return QuadraticApproximation(loss, gradient, information, prediction.warm_start)


def compute_jacobian(outputs: Tensor, theta: Tensor) -> Tensor:
    """Differentiate `outputs`, `[batch, ...]`, in `theta`, `[batch, size]`, for independent rows.

    A vector-Jacobian product is linear in its cotangent, so differentiating it gives one Jacobian
    column per backward pass, for any module that autograd supports.

    Returns:
        `[*outputs.shape, size]`.
    """
    cotangent = torch.zeros_like(outputs, requires_grad=True)
    vjp = _compute_gradient((outputs * cotangent).sum(), theta, create_graph=True).sum(0)
    return torch.stack([_compute_gradient(x, cotangent, retain_graph=True) for x in vjp], -1)


def compute_fisher_information(prediction: Prediction, theta: Tensor, counts: Tensor) -> Tensor:
    """Sum the information about `theta` in `counts`, `[batch, stimuli]`, responses.

    Returns:
        `[batch, size, size]`.
    """
    jacobian = compute_jacobian(prediction.moments, theta)
    weighted = jacobian * (prediction.precisions * counts.unsqueeze(-1)).unsqueeze(-1)
    return weighted.flatten(1, 2).mT @ jacobian.flatten(1, 2)


def predict_softmax(values: Tensor, parameters: ModelParameters, warm_start: Tensor) -> Prediction:
    """Choose by (1 - lapse) softmax(β values) + lapse × uniform.

    Args:
        values: `[batch, stimuli, responses]`; -∞ marks an unavailable response.
    """
    beta, lapse = (parameters.choice_parameters[x].unsqueeze(-1) for x in ("beta", "lapse"))
    available = ~values.isneginf()
    logits = (beta * values.where(available, 0)).where(available, -1e300)
    log_policy = logits - logits.logsumexp(-1, keepdim=True)
    if lapse.any():
        lapse_probability = lapse / available.sum(-1, keepdim=True)
        log_policy = ((1 - lapse) * log_policy.exp() + lapse_probability).log()
    log_policy = log_policy.where(available, 0)
    policy = log_policy.detach().exp() * available
    return Prediction(log_policy, log_policy, policy, warm_start, values)


def _compute_gradient(output: Tensor, inputs: Tensor, **options: Any) -> Tensor:
    """Like `autograd.grad`, but 0 where `output` does not depend on `inputs`."""
    if not output.requires_grad:
        return torch.zeros_like(inputs)
    return torch.autograd.grad(output, inputs, materialize_grads=True, **options)[0]
