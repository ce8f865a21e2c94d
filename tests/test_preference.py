import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from cptrl import InputError, Preference, utility, weighting

TK = Preference.tversky_kahneman()
PREFERENCES = [
    TK,
    Preference.cvar(0.3),
    Preference(utility.Entropic(0.3), weighting.Prelec(), weighting.Wang(0.4), reference=0.5),
    Preference(utility.LogProspect(), weighting.GoldsteinEinhorn(), reference=-1),
]
BATCHES = {
    "mixed": [2, -1, 0.5, 2.5, -3, 0],
    "ties": [1, 1, -2, 1, -2, 0, 0, 3, 3],
    "all gains": [1, 4, 2, 2, 9],
    "all losses": [-5, -2, -2, -7],
    "constant": [3, 3, 3, 3],
    "pair": [-1, 2],
}
samples = st.lists(st.integers(-40, 40).map(lambda x: x / 8), min_size=2, max_size=12)
preferences = st.sampled_from(PREFERENCES)


def integrate_levels(preference, batch, integrand, up_to=None):
    """The defining integrals, level by level. `integrand(w, k)` has k samples above the level."""
    total = 0.0
    utilities = preference.utility(np.array(batch) - preference.reference.item()).numpy()
    for sign, curve in ((1, preference.gain_weight), (-1, preference.loss_weight)):
        magnitudes = np.maximum(sign * utilities, 0)
        end = magnitudes.max() if up_to is None else max(sign * up_to, 0)
        levels = sorted({0, end, *magnitudes[magnitudes < end]})
        for low, high in itertools.pairwise(levels):
            above = (magnitudes > low).sum() or (
                (magnitudes == magnitudes.max()).sum() if magnitudes.any() else 1
            )
            total += sign * (high - low) * integrand(lambda p, w=curve: w(p).item(), above)
    return total


def compute_reference_value(preference, batch):
    return integrate_levels(preference, batch, lambda w, k: w(k / len(batch)))


def compute_reference_phi(preference, batch, point):
    n, end = len(batch), preference.utility(point - preference.reference).item()
    return integrate_levels(preference, batch, lambda w, k: n * (w(k / n) - w((k - 1) / n)), end)


def test_lottery_value_and_gradient_match_known_values(device):
    logits = torch.tensor([0.1, -0.3, 0.4, 0, -0.8], dtype=torch.float64, device=device)
    outcomes = logits.new_tensor([-3, -1, 0.5, 2, 6])
    value = TK.value(outcomes, logits.requires_grad_().softmax(0))
    value.backward()
    assert value.item() == pytest.approx(-0.6688352313, abs=1e-10)
    expected = [-0.824336, -0.142957, 0.248989, 0.311655, 0.406648]
    assert logits.grad.tolist() == pytest.approx(expected, abs=1e-6)


def test_sample_value_and_advantages_match_known_values():
    batch = [2, -1, 0.5, 2, -3, 0]
    assert TK.value(batch).item() == pytest.approx(-0.9676129193, abs=1e-10)
    expected = [1.9, -1.106257, 1.049734, 1.9, -6.760232, 0.711224]
    assert TK.advantages(batch).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("preference", PREFERENCES)
@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float64, 1e-9)])
def test_estimators_match_their_definitions(preference, name, dtype, error, device):
    batch, points = BATCHES[name], [-10, -2, -0.25, 0, 1.5, 3, 12]
    returns, n = torch.tensor(batch, dtype=dtype, device=device), len(batch)
    value = compute_reference_value(preference, batch)
    without = [compute_reference_value(preference, batch[:i] + batch[i + 1 :]) for i in range(n)]
    for actual, expected in [
        (preference.value(returns), value),
        (preference.advantages(returns), [n * (value - other) for other in without]),
        (preference.phi(returns), [compute_reference_phi(preference, batch, x) for x in batch]),
        (
            preference.phi(returns, at=points),
            [compute_reference_phi(preference, batch, x) for x in points],
        ),
    ]:
        assert (actual.dtype, actual.device.type) == (dtype, device.type)
        assert actual.tolist() == pytest.approx(expected, rel=error, abs=error)


def test_a_million_tied_float32_returns_keep_their_precision():
    n, wins = 1_000_000, 300_000
    returns = (torch.arange(n) < wins).float()
    w = TK.gain_weight
    expected = [n * (w(wins / n) - w(k / (n - 1))).item() for k in (wins - 1, wins)]
    assert TK.advantages(returns)[[0, -1]].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_unbatched_row_matches_batched_ranking(dtype):
    returns = torch.randn(50_000, dtype=dtype, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(TK.advantages(returns), TK.advantages(returns[None])[0])


@given(preferences, samples, st.data())
def test_value_is_monotone_in_outcomes(preference, batch, data):
    increments = data.draw(st.lists(st.floats(0, 3), min_size=len(batch), max_size=len(batch)))
    assert preference.value(np.add(batch, increments)) >= preference.value(batch) - 1e-12
    for weights in (preference.phi(sorted(batch)), preference.advantages(sorted(batch))):
        assert (weights.diff() >= -1e-12).all()


@given(preferences, samples, st.data())
def test_estimators_are_permutation_invariant(preference, batch, data):
    order = data.draw(st.permutations(range(len(batch))))
    shuffled = np.array(batch)[order]
    assert torch.allclose(preference.value(shuffled), preference.value(batch))
    assert torch.allclose(preference.advantages(shuffled), preference.advantages(batch)[order])


@given(samples)
def test_the_neutral_preference_is_the_mean_and_reinforce(batch):
    returns, neutral = torch.tensor(batch, dtype=torch.float64), Preference()
    others = (returns.sum() - returns) / (len(batch) - 1)
    assert torch.allclose(neutral.value(returns), returns.mean())
    assert torch.allclose(neutral.phi(returns), returns)
    assert torch.allclose(neutral.advantages(returns), returns - others)


@given(preferences, samples)
def test_the_certainty_equivalent_has_the_same_value(preference, batch):
    equivalent = preference.certainty_equivalent(batch)
    assert preference.value([equivalent.item()]).item() == pytest.approx(
        preference.value(batch).item(), abs=1e-9
    )


@pytest.mark.parametrize("probability", [1e-15, 1e-9, 0.5])
def test_certainty_equivalent_is_accurate_in_a_wide_bracket(probability):
    expected = 1e12 * TK.gain_weight(probability).item() ** (1 / 0.88)
    lottery = [0, 1e12], [1 - probability, probability]
    assert TK.certainty_equivalent(*lottery).item() == pytest.approx(expected, rel=1e-9)
    assert Preference().certainty_equivalent(*lottery).item() == pytest.approx(1e12 * probability)


def test_certainty_equivalent_of_a_constant_with_saturated_utility():
    assert Preference.entropic(1).certainty_equivalent([100, 100]).item() == 100


def test_entropic_certainty_equivalent_has_its_closed_form_and_gradient():
    preference = Preference.entropic(0.5).requires_grad_()
    outcomes = torch.tensor([-1.0, 0.5, 4], dtype=torch.float64, requires_grad=True)
    k = preference.utility.risk_aversion
    closed = -(-k * outcomes).exp().mean().log() / k
    actual = preference.certainty_equivalent(outcomes)
    torch.testing.assert_close(actual, closed)
    torch.testing.assert_close(*(torch.autograd.grad(x, (outcomes, k)) for x in (actual, closed)))


@pytest.mark.parametrize("method", ["value", "phi", "advantages", "certainty_equivalent"])
def test_leading_dimensions_are_batches(method):
    returns = torch.randn(2, 3, 7, generator=torch.Generator().manual_seed(0))
    row_by_row = torch.stack([getattr(TK, method)(row) for row in returns.flatten(0, 1)])
    torch.testing.assert_close(getattr(TK, method)(returns).flatten(0, 1), row_by_row)

    def make_preference(aversion, curvature):
        return Preference(utility.Prospect(1, 1, aversion), weighting.Prelec(curvature))

    row = returns[0, 0]
    batched = getattr(make_preference([[1.0], [2.0]], [[0.5], [0.9]]), method)(row)
    unbatched = [
        getattr(make_preference(*parameters), method)(row) for parameters in ((1, 0.5), (2, 0.9))
    ]
    torch.testing.assert_close(batched, torch.stack(unbatched))


@pytest.mark.parametrize("n", [10, 30, 70])
@pytest.mark.parametrize("tenths", range(1, 10))
@pytest.mark.parametrize("shift", [-100, -5.5, 100])
def test_cvar_and_var_are_tail_mean_and_quantile_on_both_sides_of_zero(n, tenths, shift):
    returns, worst = np.arange(n) + shift, n * tenths // 10
    cvar, var = Preference.cvar(tenths / 10), Preference.var(tenths / 10)
    assert cvar.value(returns).item() == pytest.approx(returns[:worst].mean())
    assert var.value(returns).item() == returns[worst - 1]
    assert var.value(returns, np.full(n, 1 / n, np.float32)).item() == returns[worst - 1]


def test_a_widened_var_averages_the_quantiles_in_its_band():
    assert Preference.var(0.3, 0.2).value(np.arange(100) - 50).item() == pytest.approx(-20.5)


def test_rare_and_impossible_outcomes_have_the_right_weight_and_finite_gradients():
    outcomes = torch.tensor([-5, 0, 1e6, 1e7], dtype=torch.float64, requires_grad=True)
    probabilities = outcomes.new_tensor([0, 1, 1e-20, 0]).requires_grad_()
    value = TK.value(outcomes, probabilities)
    assert value.item() == pytest.approx(1e6**0.88 * 1e-20**0.61)
    assert all(g.isfinite().all() for g in torch.autograd.grad(value, (outcomes, probabilities)))


def test_user_defined_modules_need_only_forward():
    class Cubic(nn.Module):
        def forward(self, z):
            return z**3

    class Root(nn.Module):
        def forward(self, p):
            return p.sqrt()

    preference = Preference(Cubic(), Root())
    assert preference.value([2, 0, 0, 0]).item() == 4
    assert preference.certainty_equivalent([2, 0, 0, 0]).item() == pytest.approx(4 ** (1 / 3))


def test_float32_returns_stay_distinct_where_their_utilities_would_not():
    advantages = Preference.entropic(1).advantages(torch.tensor([20.0, 21.0]))
    gap = math.exp(-20) - math.exp(-21)
    assert advantages.tolist() == pytest.approx([-gap, gap], rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TK.value([1, math.nan, 2]), "NaN or infinite"),
        (lambda: TK.advantages([1, -math.inf]), "NaN or infinite"),
        (lambda: TK.value([]), "at least one"),
        (lambda: TK.advantages([1]), "at least two"),
        (lambda: TK.value([1, 2], [0.5, 0.6]), "sum to 1"),
        (lambda: TK.value([1, 2], [1.0]), "one probability"),
        (lambda: Preference.entropic(1).value([-1000, 0]), "overflows"),
        (lambda: Preference.entropic(1).value(torch.tensor([-100.0, 0])), "not finite"),
        (lambda: Preference.entropic(1).advantages([50, 60]), "one value"),
        (lambda: Preference.entropic(1).certainty_equivalent([35, 40]), "one value"),
        (lambda: Preference(utility.Prospect), "instance"),
        (lambda: Preference(nn.Sigmoid()), r"u\(0\) = 0"),
        (lambda: Preference(gain_weight=nn.Tanh()), r"w\(1\) = 1"),
        (lambda: Preference(nn.PReLU()), "float64"),
        (lambda: TK.value([1, None]), r"Expected numbers .* not \[1, None\]"),
        (lambda: TK.value([[1, 2]] * 2, [[0.5, 0.5]] * 3), "one probability"),
        (lambda: TK.value([[1], [1, 2]]), "rows of equal length"),
        (lambda: Preference(utility.Prospect([0.5, 0.9])), "of utility must be a number"),
        (lambda: Preference(None, weighting.Dual(weighting.Wang([0, 1]))), "a column"),
        (lambda: Preference(reference=[0, 1]), "reference must be a number"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
