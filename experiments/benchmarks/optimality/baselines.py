"""The default learner against the published algorithm, SPSA and Stable-Baselines3's PPO."""

import dataclasses
import itertools
import math
import time
from functools import partial
from typing import Any

import gymnasium
import numpy as np

import cptrl
from cptrl import trading
from cptrl.envs import problems
from experiments.common.tables import Row
from experiments.common.trials import Trials

STEPS = {"market": 5e5, "grid": 1e5}
_CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "market": [{"credit": "published", "learning_rate": x} for x in (3e-3, 1e-2, 3e-2, 1e-1)],
    "grid": [{"learning_rate": x, "perturbation": y} for x in (0.05, 0.2, 0.8) for y in (0.2, 1)],
}
TASKS, _CONTROL_STEPS, _EPISODE_WINDOW = ("CartPole-v1", "InvertedPendulum-v5"), 3e5, 16


def compare_sample_efficiency(trials: Trials) -> list[Row]:
    """Compare the default learner's CPT value with a tuned baseline's at ten times the steps."""
    rows: list[Row] = []
    tuning = dataclasses.replace(trials, seeds=range(trials.seeds.stop, trials.seeds.stop + 2))
    for problem, candidates in _CANDIDATES.items():
        train = partial(_train_and_evaluate, problem)
        best = int(tuning.score_cases(train, range(len(candidates))).mean(1).argmax())
        ours, baseline = trials.score_cases(train, [None, best])
        rows.append(
            {
                "case": problem,
                "steps": STEPS[problem] * trials.budget_fraction,
                "value": np.median(ours),
                "baseline": f"{'published' if problem == 'market' else 'SPSA'} {candidates[best]}",
                "its value at 10x": np.median(baseline),
                "passed": f"{(ours >= baseline).sum()} of {len(ours)}",
            }
        )
    return rows


def compare_time_to_solve(trials: Trials) -> list[Row]:
    """Time risk-neutral training until recent episodes average the task's reward threshold."""
    rows: list[Row] = []
    for task in TASKS:
        ours, baseline = (trials.score_cases(x, [task])[0] for x in (_time_cptpg, _time_ppo))
        times = {"seconds": np.median(ours), "slowest": ours.max(), "PPO": np.median(baseline)}
        passed = f"{(ours < np.median(baseline)).sum()} of {len(ours)}"
        rows.append({"case": task, **times, "passed": passed})
    return rows


def _train_and_evaluate(problem: str, trials: Trials, candidate: int | None, seed: int) -> float:
    """Train the baseline with the settings at index `candidate`, or if None the default learner."""
    env: Any
    if problem == "market":
        env = trading.Market(trading.read_prices(trading.embedded_file())).split()[0]
        preference = cptrl.Preference.tversky_kahneman()
    else:
        env, preference = problems.scaling_grid(9), problems.averse()
    settings = {} if candidate is None else _CANDIDATES[problem][candidate]
    learner = cptrl.SPSA if settings and problem == "grid" else cptrl.CPTPG
    agent = learner(env, preference, seed=seed, device=trials.device, **settings)
    agent.learn(trials.scale_budget(STEPS[problem] * (10 if settings else 1)))
    return cptrl.evaluate(agent, env, 256 if trials.quick else 4096).cpt_value


def _time_cptpg(trials: Trials, task: str, seed: int) -> float:
    threshold, start_time = _get_reward_threshold(task), time.perf_counter()

    def is_unsolved(agent: cptrl.CPTPG) -> bool:
        return agent.metrics.get("rollout/ep_rew_mean", 0) < threshold

    agent = cptrl.CPTPG(task, cptrl.Preference(), seed=seed, device=trials.device)
    agent.learn(trials.scale_budget(_CONTROL_STEPS), is_unsolved)
    return math.inf if is_unsolved(agent) else time.perf_counter() - start_time


def _time_ppo(trials: Trials, task: str, seed: int) -> float:
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import Logger

    threshold, start_time = _get_reward_threshold(task), time.perf_counter()

    def is_unsolved(*_: object) -> bool:
        latest = itertools.islice(reversed(agent.ep_info_buffer), _EPISODE_WINDOW)
        return bool(sum(episode["r"] for episode in latest) / _EPISODE_WINDOW < threshold)

    agent = PPO("MlpPolicy", task, seed=seed, device=trials.device)
    agent.set_logger(Logger(None, []))  # the default logger leaves a temporary directory
    agent.learn(trials.scale_budget(_CONTROL_STEPS), is_unsolved)
    return math.inf if is_unsolved() else time.perf_counter() - start_time


def _get_reward_threshold(task: str) -> float:
    return gymnasium.spec(task).reward_threshold or math.inf
