"""Small random problems, to test a learner on cases that it was not tuned for."""

import numpy as np
from numpy.random import Generator
from torch import nn

from cptrl import utility, weighting
from cptrl.envs.finite import FiniteMDP
from cptrl.preference import Preference
from cptrl.utils.validation import validate_integer


def random_problem(seed: int) -> tuple[FiniteMDP, Preference]:
    """Sample from `seed` a small MDP with a reward scale of 0.001 to 1,000, and a preference."""
    validate_integer("seed", seed, 0)
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-3, 3)
    mdp = _sample_mdp(rng, scale)
    reference = rng.choice([0, scale * rng.normal()])
    return mdp, Preference(_sample_utility(rng, scale), *_sample_weightings(rng), reference)


def _sample_mdp(rng: Generator, scale: float) -> FiniteMDP:
    shape = rng.integers(3, 7), rng.integers(2, 5), rng.integers(2, 4)
    state_count, action_count, outcome_count = shape
    reward_stds = rng.uniform(0.2, 1.5, (state_count, action_count, 1))
    # Rewards in tenths make cumulative rewards coincide, which keeps the exact methods fast.
    rewards = scale * rng.normal(0, reward_stds, shape).round(1)
    return FiniteMDP(
        rng.dirichlet(np.ones(outcome_count), (state_count, action_count)),
        rng.integers(state_count, size=shape),
        rewards,
        horizon=int(rng.integers(2, 6)),
        terminal=[state_count - 1] if rng.random() < 0.5 else None,
    )


def _sample_utility(rng: Generator, scale: float) -> nn.Module:
    """Sample a utility whose curvature is relative to the reward `scale`."""
    gain_exponent, loss_exponent = rng.uniform(0.5, 1.2, 2)
    gain_rate, loss_rate = rng.uniform(0.3, 2, 2) / scale
    loss_aversion, curvature = rng.uniform(1, 3), rng.uniform(-0.4, 0.6) / scale
    families = (
        utility.Linear(),
        utility.Prospect(
            gain_exponent, loss_exponent, loss_aversion * scale ** (gain_exponent - loss_exponent)
        ),
        utility.LogProspect(scale, loss_aversion * scale, gain_rate, loss_rate),
        utility.Entropic(curvature),
        utility.Logarithmic(curvature / 2),
    )
    return families[rng.integers(len(families))]


def _sample_weightings(rng: Generator) -> tuple[nn.Module, nn.Module]:
    """Sample the probability weighting functions of gains and of losses."""
    gain, loss = rng.uniform(0.5, 0.95, 2)
    elevation = rng.uniform(0.6, 1.3)
    wang = weighting.Wang(rng.uniform(-0.75, 0.75))
    piecewise_linear = weighting.PiecewiseLinear([rng.uniform(0.1, 0.9, 2)])
    cvar = Preference.cvar(rng.uniform(0.1, 0.5))
    families = (
        (weighting.Identity(), weighting.Identity()),
        (weighting.TverskyKahneman(gain), weighting.TverskyKahneman(loss)),
        (weighting.Prelec(gain), weighting.Prelec(loss)),
        (weighting.GoldsteinEinhorn(gain, elevation), weighting.GoldsteinEinhorn(loss, elevation)),
        (wang, weighting.Dual(wang)),
        (piecewise_linear, weighting.Dual(piecewise_linear)),
        (cvar.gain_weight, cvar.loss_weight),
    )
    return families[rng.integers(len(families))]
