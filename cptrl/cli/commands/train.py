"""`cptrl train`: an agent for any Gymnasium environment."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

import tyro

import cptrl
from cptrl.algorithms.cptpg.settings import LearnerSettings
from cptrl.cli.config import parse_options
from cptrl.cli.run_context import Run
from cptrl.cli.train_options import (
    TrainingOptions,
    create_agent,
    get_training_metrics,
    learn_and_save,
)
from cptrl.errors import InputError
from cptrl.storage import run_directory
from cptrl.storage.files import write_json
from cptrl.tabular.q_learning.settings import QSettings
from cptrl.utils.validation import validate_integer

_DEFAULT_STEPS = 500_000


@dataclass(frozen=True, kw_only=True)
class Options(TrainingOptions):
    """Train an agent on a Gymnasium environment, by default for 500,000 steps, and evaluate it."""

    env: str
    """A Gymnasium id, such as CartPole-v1 or cptrl/Casino-v0, or your_module:YourEnv-v0.
    The last form imports your_module, so it must be given as a flag, not only in a config."""
    algorithm: Annotated[Literal["cptpg", "q"], tyro.conf.arg(aliases=["--learner"])] = "cptpg"
    """The CPT policy gradient, or risk-sensitive Q-learning for discrete environments."""
    horizon: int | None = None
    """Maximum steps per episode. Required if the environment has no time limit."""
    test_episodes: int | None = None
    """Episodes for the final evaluation. By default 10,000, or 200 if stepping is slow."""
    q: QSettings = field(default_factory=QSettings)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.test_episodes is not None:
            validate_integer("test_episodes", self.test_episodes, 2, 10_000_000)
        if self.algorithm == "q":
            values = {"policy": self.policy, **asdict(self.learner)}
            # Q-learning never compiles, and every config.toml of release 0.1.0 sets this to false.
            values["compile"] = self.learner.compile or None
            defaults = {"policy": TrainingOptions.policy, **asdict(LearnerSettings())}
        else:
            values, defaults = asdict(self.q), asdict(QSettings())
        if unused := [name for name in defaults if values[name] != defaults[name]]:
            other = "cptpg" if self.algorithm == "q" else "q"
            raise InputError(f"--{unused[0].replace('_', '-')} is only for --learner {other}.")

    def list_resume_flags(self) -> list[str]:
        return ["--env", self.env] if ":" in self.env else []


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "cptrl train")
    options.validate_command_line(args)
    with options.create_run("train") as run:
        run_command(options, run)


def run_command(options: Options, run: Run) -> None:
    """Train or resume the agent in `run`, then evaluate it and write the metrics."""
    from cptrl.envs.batched import get_capabilities  # it imports torch, which --help must not

    agent: Any
    if options.algorithm == "cptpg":
        agent = create_agent(options, run.directory, options.env, horizon=options.horizon)
        learn_and_save(agent, options.steps or _DEFAULT_STEPS, run)
    elif run.is_main_process:
        agent = _train_q_learner(options, run)
    if not run.is_main_process:
        return
    default_count = 200 if get_capabilities(agent.env).has_expensive_steps else 10_000
    episode_count = options.test_episodes or default_count
    result = cptrl.evaluate(agent, agent.env, episode_count, seed=options.seed)
    test = {
        "cpt_value": result.cpt_value,
        "interval": result.interval,
        "interval_open_reason": result.open_reason,
        "mean_return": result.returns.mean(),
        "quantiles": result.quantiles,
    }
    write_json(
        run.directory / run_directory.METRICS, {"train": get_training_metrics(agent), "test": test}
    )
    print(result)


def _train_q_learner(options: Options, run: Run) -> Any:
    preference = cptrl.read_preference(options.preference)
    log_directory = run.directory / run_directory.TENSORBOARD
    arguments = options.env, preference, options.seed, options.device, log_directory
    agent = cptrl.tabular.QLearning(*arguments, horizon=options.horizon, **asdict(options.q))
    learn_and_save(agent, options.steps or _DEFAULT_STEPS, run)
    return agent
