"""Rank correlations between a feature and later price moves, beyond what earlier bars explain.

The feature is tested in several transforms, each regressed on the past prices: its level, its
first and second differences, and its autoregressive innovation. A correlation is a leak if it is
both larger than an honest signal's and significant at its effective sample size.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from cptrl.utils.formatting import format_count
from cptrl.utils.lookahead.series import (
    Array,
    compute_basis,
    compute_rank_scores,
    convolve,
    residualize,
    shift,
)

MAX_LEAD_CORRELATION = {"return": 0.42, "volatility": 0.3, "volume": 0.42}
"""The limits for a single later bar. An honest signal's correlation is at most about 0.3."""
MAX_SUM_CORRELATION = 0.6
"""The limit for a sum over later bars. It rises with the variance ratio of that sum."""
MIN_Z_SCORE = 5.5
"""High enough for the thousands of correlations that are tested per feature."""
MAX_HORIZON = 1500
PAST_WINDOWS = (1, 2, 3, 4, 5, 8, 16, 32, 64, 128, 256)
FEATURE_LAGS = (1, 2, 3, 4)
MIN_JUMP_COUNT = 6
MAX_DISCRETE_LEVELS = 10
_MAX_CORRELATION = 0.999  # keeps Fisher's z finite

Finding = tuple[float, str]
"""A rank correlation, and the quantity that it is with."""


class CorrelationTest:
    """The test for one price table, which holds the regressors and targets that features share.

    Args:
        prices: `close` and optionally `volume`, `[bars]` each.
        rows: The bars to use.
    """

    def __init__(self, prices: Mapping[str, Array], rows: slice) -> None:
        self.rows, self.stride = rows, rows.step or 1
        close = self.close = prices["close"][rows]
        bar_count, log_close = len(close), np.log(close)
        returns = log_close - shift(log_close, 1)
        returns -= returns.mean()
        series = {"return": returns, "volatility": compute_rank_scores(np.abs(returns))}
        if "volume" in prices:
            series["volume"] = compute_rank_scores(prices["volume"][rows])
        # With a stride, a slow honest signal accumulates, as the variance ratio shows, and a
        # volatility estimate from the skipped bars is better than any from these.
        stride_variance = self.stride * np.diff(np.log(prices["close"])).var()
        self.stride_ratios = dict.fromkeys(series, 1.0 if self.stride == 1 else 1e9)
        if self.stride > 1:
            self.stride_ratios["return"] = max(returns.var() / (stride_variance or 1), 1)
        windows = [np.ones(size) for size in PAST_WINDOWS if size <= bar_count // 12]
        sums = {name: [convolve(x, window) for window in windows] for name, x in series.items()}
        bases = {name: compute_basis(shift(x, 1) for x in sums[name]) for name in series}
        innovations = {name: residualize(x, bases[name]) for name, x in series.items()}
        self.innovations = {name: compute_rank_scores(x) for name, x in innovations.items()}
        # In a synthetic market without noise, such as a sine wave, causal features predict too.
        is_predictable = innovations["return"].var() < 0.1 * returns.var() + 1e-24
        is_smooth = np.diff(compute_rank_scores(returns)).var() < 0.2
        self.is_deterministic = is_predictable or is_smooth
        controls = [close - shift(close, 1), returns**2, *sums["volatility"][::4]]
        # The price level is no control: a slow feature's residual on it has a spurious correlation.
        self.past_basis = compute_basis(controls + sums["return"])
        series["volatility"] = self.innovations["volatility"]  # its level is honestly predictable

        longest = min(bar_count / 6, MAX_HORIZON)
        horizons = sorted({round(2 ** (k / 2)) for k in range(int(2 * math.log2(longest)) + 1)})
        # A flat kernel gives the change of price, and a triangular one that of its mean.
        self.kernels = [("return", np.ones(size)) for size in horizons]
        self.kernels += [("return", np.arange(size, 0.0, -1)) for size in horizons[2:]]
        self.kernels += [("volatility", np.ones(size)) for size in horizons]
        # [kernels, bars] each, and zero where the window passes the last bar.
        self.future, self.past, self.valid = np.zeros((3, len(self.kernels), bar_count))
        self.variance_ratios = np.ones(len(self.kernels))
        for index, (name, kernel) in enumerate(self.kernels):
            stop = bar_count - len(kernel)
            future = convolve(series[name][::-1], kernel)[::-1][1 : stop + 1]
            self.future[index, :stop] = compute_rank_scores(future)
            self.past[index, :stop] = compute_rank_scores(convolve(series[name], kernel)[:stop])
            self.valid[index, :stop] = 1
            white_noise_variance = series[name].var() * (kernel @ kernel)
            ratio = max(future.var() / (white_noise_variance or 1), 1)
            self.variance_ratios[index] = ratio * self.stride_ratios[name]

    def find_leak(self, feature: Array) -> str | None:
        """Describe the later quantity that `feature`, `[bars]`, reveals, if there is one."""
        if self.is_deterministic:
            return None
        findings: list[Finding] = []
        for level in self._list_levels(feature[self.rows]):
            change = level - shift(level, 1)
            differences = [level, change, change - shift(change, 1)]
            residuals = [residualize(x, self.past_basis) for x in differences]
            lags = (residualize(shift(level, lag), self.past_basis) for lag in FEATURE_LAGS)
            residuals.append(residualize(residuals[0], compute_basis(lags)))
            for scores in map(compute_rank_scores, residuals):
                findings += [*self._test_leads(scores), *self._test_sums(scores)]
            # The residuals of a discrete feature rank its ties by noise, so test it as it is too.
            if len(np.unique(level)) <= MAX_DISCRETE_LEVELS:
                findings += self._test_sums(compute_rank_scores(level))
            # The level itself consists of jumps only if it flags isolated bars, two changes each.
            is_flag = np.count_nonzero(change) > 1.5 * np.count_nonzero(level - np.median(level))
            for transform in differences[0 if is_flag else 1 :] + residuals[1:]:
                findings += self._test_jumps(transform - np.median(transform))
        return "{1} (rank correlation {0:.2f})".format(*max(findings)) if findings else None

    def _list_levels(self, values: Array) -> list[Array]:
        if values.min() <= 0:
            return [values]
        log_ratio = np.log(values / self.close)
        is_price = abs(np.median(log_ratio)) < 0.2
        return [np.log(values), log_ratio if is_price else values]

    def _test_jumps(self, deviations: Array) -> Iterator[Finding]:
        """Test a sparse series on its few large values, whose correlation the others dilute."""
        sizes = np.abs(deviations)
        jumps = np.flatnonzero(sizes > 8 * np.median(sizes) + 1e-6 * sizes.max())
        if len(jumps) >= MIN_JUMP_COUNT and sizes[jumps] @ sizes[jumps] > 0.8 * sizes @ sizes:
            magnitudes = compute_rank_scores(sizes[jumps]) + math.sqrt(3)  # shifted to be positive
            yield from self._test_sums(np.sign(deviations[jumps]) * magnitudes, jumps)

    def _test_leads(self, scores: Array) -> Iterator[Finding]:
        """Test the cross-correlation with each series' innovation at every lead."""
        bar_count, max_lead = len(scores), int(0.6 * len(scores))
        leads = np.arange(-max_lead, max_lead + 1)
        counts = bar_count - np.abs(leads)
        for name, innovation in self.innovations.items():
            products = convolve(np.r_[innovation, np.zeros(max_lead)], scores[::-1])[-len(leads) :]
            squares = products**2 / counts
            peak = np.argmax(squares * (leads > 0))
            correlation = min(abs(products[peak]) / counts[peak], _MAX_CORRELATION)
            # Periodic or persistent series correlate at many leads, and a leak at a few.
            inflation = max(np.partition(squares, -4)[:-4].mean(), 1)
            z_score = math.atanh(correlation) * math.sqrt(counts[peak] / inflation)
            limit = MAX_LEAD_CORRELATION[name] + 1.5 / math.sqrt(counts[peak])
            unexplained = (1 - correlation**2) * self.stride_ratios[name]
            if unexplained < 1 - limit**2 and z_score > MIN_Z_SCORE:
                lead = format_count(int(leads[peak]) * self.stride, "bar")
                yield correlation, f"the {name} {lead} later"

    def _test_sums(self, scores: Array, jumps: NDArray[np.intp] | None = None) -> Iterator[Finding]:
        """Test the partial correlation with each later sum, given the earlier sum."""
        rows = slice(None) if jumps is None else jumps
        future, past, valid = self.future[:, rows], self.past[:, rows], self.valid[:, rows]
        if jumps is not None:  # jumps may honestly mark times of high or low volatility
            is_volatility = np.array([[name == "volatility"] for name, _ in self.kernels])
            means = future.sum(1, keepdims=True) / valid.sum(1, keepdims=True).clip(1)
            future = future - means * valid * is_volatility
        past_squares = np.vecdot(past, past) + 1e-9
        score_slopes, cross = past @ scores / past_squares, np.vecdot(past, future)
        covariances = future @ scores - score_slopes * cross
        score_squares = valid @ scores**2 - score_slopes**2 * past_squares
        future_squares = np.vecdot(future, future) - cross**2 / past_squares
        r_squared = covariances**2 / np.maximum(score_squares * future_squares, 1e-9)
        r_squared = r_squared.clip(max=_MAX_CORRELATION**2)
        # An honest signal predicts the drift, which raises the variance ratio, and not the noise.
        unexplained = (1 - r_squared) * self.variance_ratios
        max_unexplained = 1 - MAX_SUM_CORRELATION**2
        for index in np.flatnonzero(unexplained < max_unexplained):
            name, kernel = self.kernels[index]
            residuals = np.zeros(self.future.shape[1])
            residuals[rows] = valid[index] * scores - score_slopes[index] * past[index]
            weights = convolve(residuals, kernel)
            # Bartlett's correction for overlapping windows.
            inflation = weights @ weights / max(residuals @ residuals * (kernel @ kernel), 1e-9)
            effective_count = valid[index].sum() / max(inflation, 1)
            correlation = math.sqrt(r_squared[index])
            if jumps is not None:  # a cluster of jumps within one window is one observation
                effective_count = min(effective_count, 2 * len(np.unique(jumps // len(kernel))))
            fisher_z, std_error = math.atanh(correlation), max(effective_count - 4, 1e-9) ** -0.5
            # The margin is wider for jumps, which are few and are the strongest part of a signal.
            lower_bound = math.tanh(fisher_z - (0.7 if jumps is None else 2.5) * std_error)
            is_large = (1 - lower_bound**2) * self.variance_ratios[index] < max_unexplained
            if is_large and fisher_z > MIN_Z_SCORE * std_error:
                horizon = format_count(len(kernel) * self.stride, "bar")
                yield correlation, f"the {name} over the next {horizon}"
