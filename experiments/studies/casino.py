"""Barberis's casino: a loss-averse gambler enters a run of fair bets with a stopping plan."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

import cptrl
from cptrl import tabular
from cptrl.envs import problems
from experiments.common import plots
from experiments.common.study import Study, StudyOptions, define_study

ROUNDS, STEPS, STAKE, BET = (5, 6), 5e5, 10.0, 1
MIN_PROBABILITY = 0.002  # less probable nodes and edges are not plotted
PREFERENCE = problems.cases()["casino-5"].preference  # the same for every number of rounds


class Options(StudyOptions):
    """When a gambler with human preferences leaves a fair casino: learned against exact."""


@define_study("casino", Options)
def main(study: Study) -> None:
    tables = {}
    for rounds, runs in study.run_populations(_train_case, ROUNDS).items():
        plan = tabular.optimal_plan(problems.casino(rounds), PREFERENCE)
        values, visitations = zip(*runs, strict=True)
        study.add_result(f"CPT value, {rounds} rounds", values, plan.value)
        tables[rounds, "exact"] = _compute_visitation(plan, rounds)
        tables[rounds, "learned"] = pd.concat(visitations).groupby(["bets", "winnings"]).mean()
    plans = pd.concat(tables, names=["rounds", "plan"]).reset_index()
    study.save_table("plans", plans.to_dict("records"))
    study.save_figure(_plot_results(plans))


def _train_case(study: Study, rounds: int) -> list[tuple[float, pd.DataFrame]]:
    mdp, log_directory = problems.casino(rounds), study.get_log_directory(f"{rounds}-rounds")
    return [
        (float(tabular.exact_value(mdp, agent, PREFERENCE)), _compute_visitation(agent, rounds))
        for agent in study.train_agents(mdp, PREFERENCE, STEPS, log_directory=log_directory)
    ]


def _compute_visitation(gambler: cptrl.CPTPG | tabular.Plan, rounds: int) -> pd.DataFrame:
    """Return the exact probabilities of reaching and of stopping at each (bets, winnings)."""
    outcomes = np.array(list(itertools.product((-STAKE, STAKE), repeat=rounds)))
    occupancy, state, steps = np.full(len(outcomes), 1 / len(outcomes)), None, []
    for step in range(rounds + 1):
        winnings = outcomes[:, :step].sum(1)
        if step == rounds:
            p_bet = np.zeros(len(outcomes))
        elif isinstance(gambler, tabular.Plan):
            p_bet = gambler(step, step, winnings)[:, BET].numpy()
        else:
            observations = np.full(len(outcomes), step)
            policy, state = gambler.distribution(observations, state, reward=outcomes[:, step - 1])
            p_bet = policy[:, BET].astype(float)
        visitation = pd.DataFrame({"bets": step, "winnings": winnings, "reach": occupancy})
        steps.append(visitation.assign(leave=occupancy * (1 - p_bet)))
        occupancy = occupancy * p_bet
    return pd.concat(steps).groupby(["bets", "winnings"]).sum()


def _plot_results(plans: pd.DataFrame) -> Figure:
    figure, grid = plots.create_subplots(len(ROUNDS), 3, height=3.1)
    for rounds, (*trees, outcome) in zip(ROUNDS, grid, strict=True):
        styles = {"exact": (-1.8, "C6"), "learned": (1.8, "C0")}
        for axes, (name, (shift, color)) in zip(trees, styles.items(), strict=True):
            plan = plans[(plans["rounds"] == rounds) & (plans["plan"] == name)]
            nodes = _plot_tree(axes, plan[plan["reach"] > MIN_PROBABILITY], rounds)
            axes.set_title(f"{rounds} rounds: {name} plan")
            pmf = plan.groupby("winnings")["leave"].sum()
            outcome.bar(pmf.index + shift, pmf, 3.6, color=color, label=name)
        figure.colorbar(nodes, ax=trees[-1], label="P(bet again)")
        outcome.set(title="What is taken home", xlabel="winnings", ylabel="probability")
        outcome.set_xticks(np.arange(-1, rounds + 1) * STAKE)
        outcome.set_xlim(-2.5 * STAKE, (rounds + 0.5) * STAKE)
        outcome.legend()
    return figure


def _plot_tree(axes: Axes, plan: pd.DataFrame, rounds: int) -> PathCollection:
    """Draw each bet as a fork whose line width increases with its probability."""
    continuing = plan["reach"] - plan["leave"]
    for step, winnings, probability in zip(plan["bets"], plan["winnings"], continuing, strict=True):
        if probability > MIN_PROBABILITY:
            fork = [step + 1, step, step + 1], winnings + STAKE * np.array([-1, 0, 1])
            axes.plot(*fork, color="0.7", linewidth=5 * probability**0.5, zorder=0)
    axes.set(xlabel="bets made", ylabel="winnings", xticks=range(rounds + 1))
    axes.set_ylim(-2.5 * STAKE, (rounds + 0.5) * STAKE)
    p_bet = continuing / plan["reach"]
    return axes.scatter(plan["bets"], plan["winnings"], 90, p_bet, vmin=0, vmax=1, ec="black")
