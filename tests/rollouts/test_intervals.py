import numpy as np
import pytest
from scipy import stats

from cptrl import Preference, utility, weighting
from cptrl.rollouts.intervals import SamplingModel, estimate_value_interval
from cptrl.utils.tails import sample_upper_tail

TK = Preference.tversky_kahneman()


def compute_true_value(preference, distribution):
    """The value of a fine discretisation whose cells shrink geometrically into both tails."""
    edges = np.append(0, np.geomspace(1e-20, 0.5, 5000))
    centres = (edges[1:] + edges[:-1]) / 2
    outcomes = np.append(distribution.ppf(centres), distribution.isf(centres))
    return preference.value(outcomes, np.tile(np.diff(edges), 2)).item()


@pytest.mark.parametrize(
    ("preference", "distribution"),
    [(TK, stats.lognorm(1)), (Preference.cvar(0.1), stats.t(4))],
    ids=["tk-lognormal", "cvar-t4"],
)
def test_coverage_with_heavy_tails(preference, distribution):
    expected = compute_true_value(preference, distribution)
    samples = distribution.rvs((50, 200), random_state=np.random.default_rng(0))
    low, high = np.array([estimate_value_interval(preference, x)[:2] for x in samples]).T
    assert np.mean((low < expected) & (expected < high)) >= 0.92
    assert np.median(high - low) < np.inf


@pytest.mark.parametrize("preference", [TK, Preference.cvar(0.1), Preference()])
@pytest.mark.parametrize("count", [200, 1000])
def test_exact_coverage_of_a_rare_loss(preference, count):
    expected, coverage = preference.value([1, -60], [0.995, 0.005]).item(), 0
    for loss_count in range(13):
        returns = np.where(np.arange(count) < loss_count, -60.0, 1.0)
        low, high, _ = estimate_value_interval(preference, returns)
        assert low < high
        coverage += stats.binom.pmf(loss_count, count, 0.005) * (low <= expected <= high)
    assert coverage >= 0.95


@pytest.mark.parametrize(("count", "max_ratio"), [(200, 1.3), (10_000, 1.1)])
def test_interval_of_a_normal_mean_is_close_to_the_classical_one(count, max_ratio):
    returns = np.random.default_rng(0).normal(5, 2, count)
    low, high, reason = estimate_value_interval(Preference(), returns)
    assert 0.9 < (high - low) / (3.92 * stats.sem(returns)) < max_ratio
    assert (low + high) / 2 == pytest.approx(returns.mean(), abs=0.3 * stats.sem(returns))
    assert reason is None


def test_bounded_binary_returns_give_the_clopper_pearson_interval():
    returns = (np.arange(100) < 7).astype(float)
    interval = estimate_value_interval(Preference(), returns, SamplingModel((0, 1)))
    assert interval[:2] == pytest.approx(stats.binomtest(7, 100).proportion_ci(), rel=0.1)


def test_only_the_heavy_side_is_open():
    returns = stats.pareto(1).rvs(1000, random_state=np.random.default_rng(0))
    low, high, reason = estimate_value_interval(TK, returns)
    assert 1 < low < high == np.inf
    assert "upper tail" in reason
    assert np.isfinite(estimate_value_interval(Preference.cvar(0.1), returns)[:2]).all()


@pytest.mark.parametrize(
    ("preference", "max_value"), [(Preference.cvar(0.1), 1), (Preference.entropic(1), 0.65)]
)
def test_constant_returns_are_bounded_above_if_gains_are(preference, max_value):
    returns = 1 + 1e-7 * (np.arange(200) % 2)  # the rounding of float32 rewards
    low, high, reason = estimate_value_interval(preference, returns)
    assert low == -np.inf
    assert high == pytest.approx(max_value, abs=0.02)
    assert "all returns equal 1" in reason


def test_too_small_a_sample_is_open():
    returns = np.random.default_rng(0).normal(size=1000)
    for arguments in [(returns[:5],), (returns, SamplingModel(independent_count=5))]:
        low, high, reason = estimate_value_interval(TK, *arguments)
        assert (low, high) == (-np.inf, np.inf)
        assert "sample size is 5" in reason


def test_interval_is_deterministic_and_equivariant():
    def make_preference(reference):
        return Preference(utility.Prospect(1, 1, 2), weighting.Wang(0.3), reference=reference)

    returns = np.random.default_rng(0).standard_t(5, 300)
    expected = np.array(estimate_value_interval(make_preference(0), returns)[:2])
    actual = estimate_value_interval(make_preference(7), 7 + 1e-3 * returns[::-1])
    assert actual[:2] == pytest.approx(1e-3 * expected)


@pytest.mark.parametrize("shape", [-0.4, 0.01, 0.5])
def test_tail_posterior_recovers_the_pareto_shape(shape):
    rng = np.random.default_rng(0)
    values = np.sort(stats.genpareto(shape).rvs(200_000, random_state=rng))
    tail = sample_upper_tail(values, 1000, rng)
    assert tail.shape.mean() == pytest.approx(shape, abs=0.1)
    expected = np.diff(stats.genpareto(shape).isf(np.array([100, 100 / np.e]) / len(values)))
    assert np.median(tail.compute_excess(100.0, 1.0)) == pytest.approx(expected[0], rel=0.2)
