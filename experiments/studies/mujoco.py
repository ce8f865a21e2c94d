"""A neutral and a loss-averse agent on one of Gymnasium's MuJoCo tasks."""

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import cptrl
from cptrl.utils.validation import validate_number
from experiments.common import plots
from experiments.common.intervals import FloatArray
from experiments.common.options import require_extras
from experiments.common.study import Study, StudyOptions, define_study
from experiments.common.tables import Row

EVAL_EPISODES = 100
_CURVES = {"rollout/ep_rew_mean": "mean", "returns/q05": "5th percentile"}
_POINT_COUNT = 61


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """A neutral agent against Tversky and Kahneman's loss-averse one, in continuous control."""

    seeds: int = 8
    """Number of seeds per case."""
    env: str = "InvertedPendulum-v5"
    """A Gymnasium task, such as Hopper-v5 or Reacher-v5."""
    steps: float = 3e5
    """Training steps per run."""
    reference: float | None = None
    """The reference point. By default it is halfway from an untrained agent's mean return to the
    trained neutral agents', which suits rewards of any sign and size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_number("steps", self.steps, 1)
        cptrl.Preference(reference=self.reference or 0)  # validate before training


class Run(NamedTuple):
    curves: FloatArray
    """`[1 + curves, points]`: the steps, then each of `_CURVES` at the logged batches."""
    returns: FloatArray
    """Returns of the evaluation episodes after training."""


@define_study("mujoco", Options)
def main(study: Study) -> None:
    with require_extras("mujoco", "This study"):
        import_module("mujoco")
    options, neutral = study.options, cptrl.Preference()
    initial_agent = cptrl.CPTPG(options.env, neutral, seed=options.seed, device=study.device)
    untrained_return = _sample_returns(study, initial_agent, 0).mean()
    agent_runs = study.run_cases(partial(_train_case, neutral), ["neutral"])
    midpoint = (untrained_return + np.mean([run.returns for run in agent_runs["neutral"]])) / 2
    reference = float(midpoint if options.reference is None else options.reference)
    averse = cptrl.Preference.tversky_kahneman(reference)
    agent_runs |= study.run_cases(partial(_train_case, averse), ["loss-averse"])

    study.add_result("untrained: mean return", untrained_return)
    study.add_result("reference", reference)
    for name, runs in agent_runs.items():
        _add_results(study, name, np.array([run.returns for run in runs]), averse)
    _save_tables(study, agent_runs)
    study.save_figure(_plot_results(agent_runs, options.env, reference))


def _train_case(preference: cptrl.Preference, study: Study, name: str, seed: int) -> Run:
    # The simulator takes most of the time, so seeds run in separate workers, not as a population.
    log_directory = study.get_log_directory(name, seed)
    agent = cptrl.CPTPG(study.options.env, preference, "gru", seed, study.device, log_directory)
    logged: dict[float, list[float]] = {}

    def record_metrics(agent: cptrl.CPTPG) -> None:
        point = [agent.num_timesteps, *(agent.metrics[tag] for tag in _CURVES)]
        logged.setdefault(agent.metrics["time/time_elapsed"], point)  # not every batch is logged

    agent.learn(study.scale_budget(study.options.steps), record_metrics)
    return Run(np.array(list(logged.values())).T, _sample_returns(study, agent, seed))


def _sample_returns(study: Study, agent: cptrl.CPTPG, seed: int) -> FloatArray:
    episode_count = 8 if study.quick else EVAL_EPISODES
    return cptrl.evaluate(agent, study.options.env, episode_count, seed=seed).returns


def _add_results(study: Study, name: str, returns: FloatArray, averse: cptrl.Preference) -> None:
    metrics = {
        "mean return": returns.mean(1),
        "5th percentile": np.percentile(returns, 5, axis=1),
        "% below the reference": 100 * (returns < averse.reference.item()).mean(1),
        "loss-averse certainty equivalent": averse.certainty_equivalent(returns).numpy(),
        "worst seed's mean return": returns.mean(1).min(),
    }
    for quantity, values in metrics.items():
        study.add_result(f"{name}: {quantity}", values)


def _save_tables(study: Study, agent_runs: dict[str, list[Run]]) -> None:
    curves: list[Row] = []
    episodes: list[Row] = []
    for name, runs in agent_runs.items():
        for seed, run in zip(study.seeds, runs, strict=True):
            labels, columns = {"agent": name, "seed": seed}, ["steps", *_CURVES.values()]
            curves += [labels | dict(zip(columns, x, strict=True)) for x in run.curves.T.tolist()]
            episodes += [labels | {"return": x} for x in run.returns.tolist()]
    study.save_table("curves", curves)
    study.save_table("episodes", episodes)


def _plot_results(agent_runs: dict[str, list[Run]], task: str, reference: float) -> Figure:
    figure, (*training, final) = plots.create_subplots(1, 3, sharey=True)
    last_step = min(run.curves[0, -1] for runs in agent_runs.values() for run in runs)
    steps = np.linspace(0, last_step, _POINT_COUNT)
    for (name, runs), color in zip(agent_runs.items(), ("C0", "C2"), strict=True):
        for row, axes in enumerate(training, 1):
            values = [np.interp(steps, run.curves[0], run.curves[row]) for run in runs]
            plots.plot_mean_band(axes, steps / 1000, np.transpose(values), color=color, label=name)
        returns = np.sort([run.returns for run in runs], axis=None)
        final.step(np.arange(1, len(returns) + 1) * 100 / len(returns), returns, color=color)
    for axes, statistic in zip(training, _CURVES.values(), strict=True):
        axes.set(title=f"Training batches: {statistic}", xlabel="steps (thousands)")
    final.set(title="After training, all seeds", xlabel="percentile of episodes", xscale="log")
    final.xaxis.set_major_formatter("{x:g}")
    for axes in (*training, final):
        axes.axhline(reference, label="reference", **plots.EXACT_STYLE)
    training[0].set_ylabel(f"return in {task}")
    training[0].legend(loc="lower right")
    return figure
