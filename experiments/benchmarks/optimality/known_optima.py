"""Problems whose optimal value is known. Only the step budget differs between them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import cptrl
from cptrl import tabular, trading
from cptrl.envs import problems
from experiments.common.intervals import FloatArray
from experiments.common.tables import Row
from experiments.common.trials import Trials

# name: (steps, minimum passing score)
FINITE = {
    "one-choice": (1.5e6, 0.95),
    "house-money": (3e5, 0.95),
    "house-money-entropic": (1e5, 0.98),
    "mixed-bet": (1e6, 0.8),
    **{f"scaling-grid-{n}": (n * 6e4, 0.98) for n in (3, 5, 9, 15)},
    **{f"busy-{x}-{y}": (4e5, 0.98) for x in ("town", "city") for y in ("neutral", "averse")},
    **{f"casino-{rounds}": (5e5, 0.95) for rounds in (5, 6)},
}
ELECTRICITY = {"neutral": (1e7, 0.27), "very-averse": (5e7, -0.34), "very-seeking": (1.4e7, 0.81)}
RANDOM_PROBLEMS, RANDOM_STEPS = range(5000, 5020), 2e5
SIGNAL_BARS, SIGNAL_LAG = 15_000, 5
SIGNAL = {"gru": (5e6, 0.8), "Markov mlp": (5e6, 0.8)}


def _summarize_scores(case: str, steps: float, scores: FloatArray, target: float) -> Row:
    statistics = {"worst": scores.min(), "median": np.median(scores), "best": scores.max()}
    passed = f"{(scores >= target).sum()} of {len(scores)}"
    return {"case": case, "steps": float(steps), "target": target, **statistics, "passed": passed}


def _score_table(
    run_case: Callable[..., list[float]], table: dict[str, tuple[float, float]], trials: Trials
) -> list[Row]:
    """Summarise `run_case` on each case of `table`, which maps names to (steps, target)."""
    scores = trials.run_populations(run_case, table)
    return [
        _summarize_scores(name, steps * trials.budget_fraction, np.array(scores[name]), target)
        for name, (steps, target) in table.items()
    ]


def score_random_problems(trials: Trials) -> list[Row]:
    """Score exact values on a scale from the uniform policy to `optimal_plan`."""
    scores = trials.score_cases(_score_random_case, RANDOM_PROBLEMS[: 2 if trials.quick else None])
    cases = {"median problem": np.median(scores, 0), "every problem": scores.ravel()}
    steps = RANDOM_STEPS * trials.budget_fraction
    return [_summarize_scores(name, steps, x, 0.98) for name, x in cases.items()]


def _score_finite_case(trials: Trials, name: str) -> list[float]:
    """Score the exact value on a scale from the simpler policy (or 0) to the optimum."""
    case = problems.cases()[name]
    assert isinstance(case.env, cptrl.FiniteMDP)
    agents = trials.train_agents(case.env, case.preference, FINITE[name][0])
    values = [tabular.value_bounds(case.env, agent, case.preference).lower for agent in agents]
    baseline = case.simpler or 0
    return [(float(value) - baseline) / (case.optimum - baseline) for value in values]


def _score_electricity_case(trials: Trials, attitude: str) -> list[float]:
    """Estimate the CPT value from a million episodes."""
    case = problems.cases()[f"electricity-{attitude}"]
    agents = trials.train_agents(case.env, case.preference, ELECTRICITY[attitude][0])
    pairs = zip(agents, trials.seeds, strict=True)
    return [
        cptrl.evaluate(x, case.env, trials.scale_budget(1e6), seed=seed).cpt_value
        for x, seed in pairs
    ]


def _score_random_case(trials: Trials, problem: int, seed: int) -> float:
    mdp, preference = problems.random_problem(problem)
    agents = (cptrl.CPTPG(mdp, preference), trials.train_agent(mdp, preference, RANDOM_STEPS, seed))
    uniform, value = (float(tabular.exact_value(mdp, agent, preference)) for agent in agents)
    return (value - uniform) / (float(tabular.optimal_plan(mdp, preference).value) - uniform)


def _score_signal_case(trials: Trials, name: str) -> list[float]:
    return [_score_signal_run(trials, name, seed) for seed in trials.seeds]


def _score_signal_run(trials: Trials, name: str, seed: int) -> float:
    """Score the return on 100,000 later bars as a fraction of the best rule's."""
    noise = np.random.default_rng(seed).normal(0, 0.01, SIGNAL_BARS + 100_000)
    returns = lfilter([1], [1, *[0] * (SIGNAL_LAG - 1), -0.3], noise)
    times = pd.date_range("2020-01-01", periods=len(returns), freq="h")
    market = trading.Market(pd.DataFrame({"close": 100 * np.exp(returns.cumsum())}, times))
    training, validation, _ = market.between(0, SIGNAL_BARS).split()
    preference, markov = cptrl.Preference.tversky_kahneman(), name == "Markov mlp"
    options = {"validation_env": validation, "policy": "mlp" if markov else "gru", "markov": markov}
    agent = trials.train_agent(training, preference, SIGNAL[name][0], seed, **options)
    evaluation = cptrl.evaluate(agent, market.between(SIGNAL_BARS, len(returns)), 8192)
    bands, fee = np.linspace(0, 0.005, 11), market.settings.fee
    best = max(_evaluate_band_rule(returns[SIGNAL_BARS:], band, fee) for band in bands)
    return float(evaluation.returns.mean() / market.horizon / best)


def _evaluate_band_rule(returns: FloatArray, band: float, fee: float) -> float:
    """Return the mean return per bar of following the signal where it exceeds `band`."""
    signal = pd.Series(returns).shift(SIGNAL_LAG)
    position = signal.where(signal.abs() > band).apply(np.sign).ffill().fillna(0)
    return float((position * returns).mean() - fee * position.diff().abs().mean())


PARTS: dict[str, Callable[[Trials], list[Row]]] = {
    "problems": partial(_score_table, _score_finite_case, FINITE),
    "electricity": partial(_score_table, _score_electricity_case, ELECTRICITY),
    "random": score_random_problems,
    "signal": partial(_score_table, _score_signal_case, SIGNAL),
}
