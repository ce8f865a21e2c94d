"""The two update rules of Q-learning: temporal-difference and model-based.

Both write to a table `[rows, actions]`, where a row is a state or a (time, state) pair.
The keys of their state dictionaries are stored in checkpoints.
"""

import contextlib

import torch
from torch import Tensor, nn

from cptrl.envs.finite import FiniteMDP
from cptrl.envs.finite.transitions import Transitions
from cptrl.errors import InputError
from cptrl.tabular.nested.shortfall_risk import Shortfall
from cptrl.tabular.nested.solver import MAX_ITERATIONS, solve
from cptrl.tabular.q_learning.sampler import TransitionBatch

LINEAR_BAND_FRACTION, LOCAL_BAND_FRACTION = 1e-4, 1e-3
FINITE_DIFFERENCE_STEP = 1e-3
AVERAGING_START_FRACTION = 1 / 2
SPARSE_UPDATE_RATIO = 8  # above this ratio of table to batch size, indexing beats a full sweep
REPLAN_GROWTH_FACTOR = 1.25
MAX_UNMERGED_TRANSITIONS = 2**20
MAX_INTERMEDIATE_ITERATIONS = 100


class TDUpdate:
    """Q += α [u(δ - reference) - acceptance], for identity weightings.

    α is a learning rate that decays with the visit count of the state-action pair, divided by a
    running mean of u' at its TD errors, so it is invariant to the scale of u and robust to slopes
    near 0 or ∞. No step overshoots all of its targets. The rate does not decay for a pair with
    only one observed outcome, which has no noise to average.
    """

    def __init__(self, q: Tensor, valuation: Shortfall, discount: float, step_scale: float) -> None:
        self.q, self.valuation, self.discount, self.step_scale = q, valuation, discount, step_scale
        self.visits, self.slopes = q.new_zeros(2, q.numel())
        self.max_abs_reward = q.new_zeros(())
        self._averaged_visits, self._weight_sum, self._q_sum = q.new_zeros(3, q.numel())
        # The range of each pair's outcome hashes, initially empty.
        self.min_hash = torch.full_like(self.visits, 2**63 - 1, dtype=torch.int64)
        self.max_hash = torch.full_like(self.min_hash, -(2**63))

    def observe_transitions(self, batch: TransitionBatch) -> None:
        """Apply one TD step for each transition of `batch`."""
        q, valuation = self.q.view(-1), self.valuation
        pairs = torch.add(batch.actions, batch.rows, alpha=self.q.shape[-1])
        is_sparse, next_rows = len(q) > SPARSE_UPDATE_RATIO * len(pairs), batch.next_rows
        next_values = self.q[next_rows].amax(-1) if is_sparse else self.q.amax(-1).take(next_rows)
        next_values.masked_fill_(batch.terminated, 0)
        targets = torch.add(batch.rewards, next_values, alpha=self.discount)
        errors = (targets - (estimates := q.take(pairs))).sub_(valuation.offset)

        # u is linearised within a narrow band around 0. Each transition's own scale caps the
        # band, or a prohibitive penalty elsewhere would make the agent neutral to ordinary risks.
        self.max_abs_reward.clamp_(min=batch.rewards.abs().max())
        band = LINEAR_BAND_FRACTION * self.max_abs_reward.where(self.max_abs_reward > 0, 1.0)
        caps = targets.abs_().add_(estimates.abs_()).mul_(LOCAL_BAND_FRACTION)
        band = band.minimum(caps.where(caps > 0, band))
        clamped = errors.abs().clamp_(min=band).copysign_(errors)
        utilities, perturbed = (
            valuation.preference.utilities(torch.add(valuation.offset, clamped, alpha=factor))
            for factor in (1, 1 + FINITE_DIFFERENCE_STEP)
        )
        secants = (utilities - valuation.acceptance).div_(clamped)
        # Capped by the secant, or an exponential's derivative would dominate the running mean.
        slopes = perturbed.sub(utilities).div_(clamped).div_(FINITE_DIFFERENCE_STEP)
        slopes.clamp_(max=secants)

        visited, bins = pairs.unique(return_inverse=True) if is_sparse else (slice(None), pairs)
        visits = self.visits[visited]
        count, secant, slope, increment = (
            bins.bincount(x, len(visits)) for x in (None, secants, slopes, errors.mul_(secants))
        )
        noisy_visits = visits * self._detect_stochastic_pairs(pairs, batch, visited)
        rate = (count > 0) / (count + noisy_visits / self.step_scale).clamp_(min=1)  # per sample
        slope = (1 - rate * count).clamp_(min=0) * self.slopes[visited] + rate * slope
        q[visited] += rate * increment / slope.maximum(rate * secant).clamp_(min=1e-300)
        self.slopes[visited], self.visits[visited] = slope, visits + count

    def finalize_interval(self, progress: float) -> None:
        """Accumulate Q's mean over the last half of training, and adopt it at `progress` 1."""
        self._check_finite()
        q = self.q.view(-1)
        weights = (self.visits - self._averaged_visits) * (progress > AVERAGING_START_FRACTION)
        self._averaged_visits.copy_(self.visits)
        self._weight_sum += weights
        self._q_sum += weights * q.nan_to_num(neginf=0.0)
        if progress >= 1:
            mean_q = self._q_sum / self._weight_sum
            q.copy_(mean_q.where((self._weight_sum > 0) & q.isfinite(), q))
            self._weight_sum.zero_()
            self._q_sum.zero_()

    def state_dict(self) -> dict[str, Tensor]:
        state = {"visits": self.visits, "slopes": self.slopes, "largest": self.max_abs_reward}
        return state | {"lowest": self.min_hash, "highest": self.max_hash}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
        self._averaged_visits.copy_(self.visits)

    def get_averaging_state(self) -> dict[str, Tensor]:
        """Return the tensors, beyond `state_dict`, needed to resume an unfinished `learn`."""
        self._check_finite()
        return {"counted": self._averaged_visits, "weight": self._weight_sum, "sum": self._q_sum}

    def _detect_stochastic_pairs(
        self, pairs: Tensor, batch: TransitionBatch, visited: Tensor | slice
    ) -> Tensor:
        """Record the outcomes of `batch`, and mask the `visited` pairs that have had several."""
        hashes = batch.next_rows.masked_fill(batch.terminated, -1) + batch.rewards.view(torch.int64)
        self.min_hash.scatter_reduce_(0, pairs, hashes, "amin")
        self.max_hash.scatter_reduce_(0, pairs, hashes, "amax")
        return self.min_hash[visited] < self.max_hash[visited]

    def _check_finite(self) -> None:
        if self.q.isnan().any() or self.q.isposinf().any() or not self.slopes.isfinite().all():
            raise InputError(
                "Q is no longer finite: a reward is NaN or infinite, or the utility overflows."
                " Lower its curvature or rescale the rewards."
            )


class ModelBasedUpdate:
    """Q solves the empirical MDP, since a probability weighting has no TD update."""

    def __init__(self, q: Tensor, valuation: Shortfall, discount: float) -> None:
        self.q, self.valuation, self.discount = q, valuation, discount
        self._buffer: list[Transitions] = []
        self._count = self._merged_count = 0
        self._count_at_last_solve = q.new_zeros(())

    @property
    def visits(self) -> Tensor:
        """The visit count of each state-action pair, `[rows * actions]`."""
        if not self._buffer:
            return self.q.new_zeros(self.q.numel())
        observed = self._merge_buffer()
        pairs = observed.states * self.q.shape[-1] + observed.actions
        return pairs.bincount(observed.weights, self.q.numel()).to(self.q)

    def observe_transitions(self, batch: TransitionBatch) -> None:
        """Add `batch` to the transition counts."""
        next_states = batch.next_rows.masked_fill(batch.terminated, len(self.q))
        columns = batch.rows, batch.actions, next_states, batch.rewards, batch.terminated
        weights = torch.ones_like(batch.rewards)
        self._buffer.append(Transitions._make(column.cpu() for column in (*columns, weights)))
        self._count += len(weights)
        if self._count - self._merged_count > MAX_UNMERGED_TRANSITIONS:
            self._merge_buffer()

    def finalize_interval(self, progress: float) -> None:
        """Solve the empirical MDP at `progress` 1, and whenever the data have grown by 25%."""
        is_final = progress >= 1
        if not is_final and self._count < REPLAN_GROWTH_FACTOR * self._count_at_last_solve:
            return
        self._count_at_last_solve.fill_(self._count)
        arguments = self._build_model(), self.valuation.preference, self.valuation.acceptance
        values = nn.functional.pad(self.q.amax(-1), (0, 1))
        max_iterations = MAX_ITERATIONS if is_final else MAX_INTERMEDIATE_ITERATIONS
        # At discount 1, a model from few transitions can have unbounded values.
        with contextlib.nullcontext() if is_final else contextlib.suppress(InputError):
            self.q.copy_(solve(*arguments, warm_start=values, max_iterations=max_iterations).q[:-1])

    def state_dict(self) -> dict[str, Tensor]:
        return self._merge_buffer()._asdict() if self._buffer else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if state:
            self._buffer = [Transitions(**state)]
            self._count = int(state["weights"].sum())
            self._count_at_last_solve.fill_(self._count)

    def get_averaging_state(self) -> dict[str, Tensor]:
        """Return the tensors, beyond `state_dict`, needed to resume an unfinished `learn`."""
        return {"planned": self._count_at_last_solve}

    def _merge_buffer(self) -> Transitions:
        self._buffer = [
            Transitions._make(map(torch.cat, zip(*self._buffer, strict=True))).merge_duplicates()
        ]
        self._merged_count = self._count
        return self._buffer[0]

    def _build_model(self) -> FiniteMDP:
        """An unvisited pair terminates the episode, and so keeps its initial value of 0."""
        sink, action_count = self.q.shape
        probabilities, next_states, rewards = self._merge_buffer().build_tables(
            sink + 1, action_count
        )
        unvisited = probabilities.sum(-1) == 0
        probabilities[unvisited, 0], next_states[unvisited] = 1, sink
        rewards[unvisited] = float(self.valuation.offset)
        probabilities[:-1][self.q.isneginf().cpu()] = 0
        mdp = FiniteMDP(probabilities, next_states, rewards, sink, self.discount, terminal=[sink])
        return mdp.to(self.q.device)
