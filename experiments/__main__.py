"""`python -m experiments [NAME]`: the studies and benchmarks."""

from cptrl.cli import launch

STUDIES = {
    "stochastic": "Stochastic against deterministic policies; the estimators' bias",
    "memory": "Policies with memory against Markov ones",
    "scaling": "CPT-PG against SPSA on growing grids",
    "traffic": "Routes through a busy town and city",
    "electricity": "A home battery under three attitudes to risk",
    "casino": "Why a loss-averse gambler plays, and when they stop",
    "attitudes": "Trading agents across preferences, against PPO",
    "mujoco": "Neutral against loss-averse control",
    "gridworld": "Five agents' routes, and recovery of their preferences",
    "sample-complexity": "The inverse learner's error against data size",
    "ridesharing": "Waiting out a price surge, and the incentive to ride",
    "humans": "Preferences fitted to human choices",
}
EXPERIMENTS = {
    "trading": (
        "cptrl.cli.commands.trade",
        "Train a trading agent on hourly BTC-USD: `cptrl trade`",
    ),
    **{
        name: (f"experiments.studies.{name.replace('-', '_')}", summary)
        for name, summary in STUDIES.items()
    },
    "optimality": ("experiments.benchmarks.optimality", "How close training gets to known optima"),
    "speed": ("experiments.benchmarks.speed", "Steps per second, against the peers"),
}

if __name__ == "__main__":
    raise SystemExit(launch("python -m experiments", EXPERIMENTS))
