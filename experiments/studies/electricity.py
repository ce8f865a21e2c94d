"""A house with solar panels and a battery trades electricity for a day (Lepel and Barakat)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import cptrl
from cptrl.envs import problems
from experiments.common import callbacks, plots
from experiments.common.intervals import FloatArray
from experiments.common.study import Study, StudyOptions, define_study

STEPS = {"neutral": 1e7, "very-averse": 3e7, "very-seeking": 1.4e7}
PUBLISHED = {"neutral": -0.07, "very-averse": -0.63, "very-seeking": 0.52}
TEST_DAYS, RECORDED_DAYS = 200_000, 20_000
HOURS = np.arange(6, 30, 2)
SCHEDULE = ("energy sold", "charge", "solar supply", "selling price")
BIN_EDGES = np.linspace(-1.5, 1.5, 76)


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """The profits and daily schedules of a home battery under three attitudes to risk."""

    seeds: int = 3
    """Number of seeds per attitude."""


class Run(NamedTuple):
    profits: FloatArray
    schedule: FloatArray
    """The mean of each of `SCHEDULE` at each of `HOURS`."""


@define_study("electricity", Options)
def main(study: Study) -> None:
    runs = study.run_populations(_train_case, STEPS)
    for attitude in STEPS:
        case = problems.cases()[f"electricity-{attitude}"]
        for name in STEPS:
            values = [float(case.preference.value(run.profits)) for run in runs[name]]
            row = study.add_result(f"{attitude} value, {name} agent", values)
            if name == attitude:
                row |= {"published": PUBLISHED[name], "best known": case.optimum}

    densities = {name: np.stack(list(map(_compute_density, runs[name])), -1) for name in STEPS}
    schedules = {name: np.stack([run.schedule for run in runs[name]], -1) for name in STEPS}
    profit_rows = [
        {"agent": name, "from": low, "to": high, "density": density}
        for name, x in densities.items()
        for low, high, density in zip(BIN_EDGES, BIN_EDGES[1:], x.mean(-1), strict=False)
    ]
    schedule_rows = [
        {"agent": name, "hour": hour % 24, **dict(zip(SCHEDULE, means, strict=True))}
        for name, x in schedules.items()
        for hour, means in zip(HOURS, x.mean(-1).T, strict=True)
    ]
    study.save_table("profits", profit_rows)
    study.save_table("schedules", schedule_rows)
    study.save_figure(_plot_results(densities, schedules))


def _train_case(study: Study, attitude: str) -> list[Run]:
    case, log_directory = (
        problems.cases()[f"electricity-{attitude}"],
        study.get_log_directory(attitude),
    )
    steps = STEPS[attitude] / (20 if study.quick else 1)
    agents = study.train_agents(case.env, case.preference, steps, log_directory=log_directory)
    return [_evaluate_agent(study, *pair) for pair in zip(agents, study.seeds, strict=True)]


def _evaluate_agent(study: Study, agent: cptrl.CPTPG, seed: int) -> Run:
    profits = cptrl.evaluate(agent, agent.env, study.scale_budget(TEST_DAYS), seed=seed).returns
    trajectories = callbacks.collect_trajectories(agent, study.scale_budget(RECORDED_DAYS), seed)
    _, charge, solar, demand, price = np.moveaxis(trajectories.observations, -1, 0)
    sold = np.minimum(trajectories.actions[..., 0], charge + solar - demand)
    return Run(profits, np.mean([sold, charge, solar, price], -1, dtype=float))


def _compute_density(run: Run) -> FloatArray:
    counts, _ = np.histogram(run.profits, BIN_EDGES)
    return np.asarray(counts / len(run.profits) / np.diff(BIN_EDGES))


def _plot_results(densities: dict[str, FloatArray], schedules: dict[str, FloatArray]) -> Figure:
    figure, ((profit, price), (sales, battery)) = plots.create_subplots(2, 2, height=3)
    for name, color in zip(STEPS, ("C0", "C2", "C3"), strict=True):
        label, centers = name.replace("-", " "), (BIN_EDGES[1:] + BIN_EDGES[:-1]) / 2
        plots.plot_mean_band(profit, centers, densities[name], c=color, label=label)
        plots.plot_mean_band(sales, HOURS, schedules[name][0], c=color, marker=".")
        plots.plot_mean_band(battery, HOURS, schedules[name][1], c=color, marker=".")
    price.plot(HOURS, schedules["neutral"][3, :, 0], c="C6", marker=".")
    sales.axhline(0, color="black", linewidth=0.5)
    profit.set(title="A day's profit", xlabel="profit", ylabel="density", ylim=(0, None))
    profit.legend()
    price.set(title="Selling price (buying costs 0.253)", ylabel="price of a unit")
    sales.set(title="Mean sales (negative: purchases)", ylabel="units in two hours")
    battery.set(title="Mean charge (capacity 15)", ylabel="units")
    for axes in (price, sales, battery):
        axes.set_xticks(HOURS[::2], [f"{hour % 24:02}:00" for hour in HOURS[::2]])
        axes.set_xlabel("time of day")
    return figure
