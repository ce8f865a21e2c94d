import math

import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import nn

from cptrl import InputError, utility, weighting

UTILITIES = [
    (utility.Linear(), lambda z: z),
    (utility.Prospect(0.7, 1.2, 3), lambda z: z**0.7 if z >= 0 else -3 * (-z) ** 1.2),
    (
        utility.LogProspect(1.5, 2, 3, 0.5),
        lambda z: 1.5 * math.log(1 + 3 * z) if z >= 0 else -2 * math.log(1 - 0.5 * z),
    ),
    (utility.Entropic(0.4), lambda z: (1 - math.exp(-0.4 * z)) / 0.4),
    (utility.Entropic(-2), lambda z: (1 - math.exp(2 * z)) / -2),
    (utility.Entropic(0), lambda z: z),
    (
        utility.Logarithmic(0.5),
        lambda z: 2 * math.log(1 + z / 2) if z >= -1.8 else 2 * math.log(0.1) + 10 * (z + 1.8),
    ),
    (utility.Logarithmic(0), lambda z: z),
]
WEIGHTINGS = [
    (weighting.Identity(), lambda p: p),
    (weighting.TverskyKahneman(0.6), lambda p: p**0.6 / (p**0.6 + (1 - p) ** 0.6) ** (1 / 0.6)),
    (weighting.Prelec(0.5), lambda p: math.exp(-math.sqrt(-math.log(p)))),
    (weighting.GoldsteinEinhorn(0.5, 2), lambda p: 2 * p**0.5 / (2 * p**0.5 + (1 - p) ** 0.5)),
    (weighting.Wang(0.7), lambda p: norm.cdf(norm.ppf(p) + 0.7)),
    (
        weighting.PiecewiseLinear([(0.1, 0.5), (0.6, 0.7)]),
        lambda p: np.interp(p, [0, 0.1, 0.6, 1], [0, 0.5, 0.7, 1]),
    ),
    (weighting.Step(0.25), lambda p: float(p >= 0.25)),
    (weighting.Dual(weighting.Prelec(0.5)), lambda p: 1 - math.exp(-math.sqrt(-math.log(1 - p)))),
]


@pytest.mark.parametrize(("curve", "formula"), UTILITIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_utilities_match_their_formulas(curve, formula, dtype, device):
    points = [-4, -1.8, -0.3, 0, 1e-6, 0.5, 3]
    actual = curve(torch.tensor(points, dtype=dtype, device=device))
    assert (actual.dtype, actual.device.type) == (dtype, device.type)
    assert actual.tolist() == pytest.approx([formula(z) for z in points], rel=1e-5)


@pytest.mark.parametrize(("curve", "formula"), WEIGHTINGS)
def test_weightings_match_their_formulas_with_exact_endpoints(curve, formula, device):
    points = [1e-9, 0.05, 0.25, 0.5, 0.99]
    actual = curve(torch.tensor([0, *points, 1], dtype=torch.float64, device=device)).tolist()
    assert actual[1:-1] == pytest.approx([formula(p) for p in points], rel=1e-6)
    assert (actual[0], actual[-1]) == (0, 1)


@pytest.mark.parametrize(
    "curve", [c for c, _ in UTILITIES[1:] + WEIGHTINGS[1:-2] + WEIGHTINGS[-1:]]
)
def test_parameter_gradients_are_correct_including_at_0_and_1(curve):
    points = torch.tensor([0, 0.03, 0.4, 1], dtype=torch.float64)
    if type(curve).__module__ == utility.__name__:
        points = torch.cat([points, -3 * points])
    names, values = zip(*curve.named_parameters(), strict=True)

    def call_curve(*parameters):
        return torch.func.functional_call(curve, dict(zip(names, parameters, strict=True)), points)

    assert torch.autograd.gradcheck(call_curve, [x.clone().requires_grad_() for x in values])


def test_parameters_are_frozen_by_default_and_can_be_tied():
    assert not any(p.requires_grad for p in utility.Prospect().parameters())
    exponent = nn.Parameter(torch.tensor(0.5))
    tied = utility.Prospect(exponent, exponent, 2)
    tied([4, -4]).sum().backward()
    assert exponent.grad.item() == pytest.approx((1 - 2) * 2 * math.log(4))


def test_a_column_of_parameters_makes_a_batch_of_curves():
    assert utility.Prospect(1, 1, [[1], [3]])([-1, 2]).tolist() == [[-1, 2], [-3, 2]]


@pytest.mark.parametrize(
    "make_curve",
    [
        lambda: utility.Prospect(0),
        lambda: utility.Prospect(loss_aversion=-1),
        lambda: utility.Entropic(math.nan),
        lambda: weighting.TverskyKahneman(0.2),
        lambda: weighting.PiecewiseLinear([(0.5, 0.6), (0.7, 0.4)]),
        lambda: weighting.PiecewiseLinear([0.1, 0.5]),
    ],
)
def test_out_of_range_parameters_raise(make_curve):
    with pytest.raises(InputError, match="must"):
        make_curve()
