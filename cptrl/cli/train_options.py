"""The options and the training procedure that `trade` and `train` share."""

import itertools
import shlex
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import cptrl
from cptrl.algorithms.cptpg.settings import LearnerSettings
from cptrl.cli.config import find_flag_value, format_toml
from cptrl.cli.run_context import Run, create_run
from cptrl.errors import InputError
from cptrl.storage import run_directory
from cptrl.storage.files import get_lock_path
from cptrl.utils.validation import validate_integer, validate_number

if TYPE_CHECKING:
    from cptrl.algorithms.cptpg.learner import CPTPG
    from cptrl.tabular.q_learning.learner import QLearning
    from cptrl.training.loop import TrainingLoop


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    preference: str = "tk"
    """tk (Tversky and Kahneman's median subject), neutral, cvar:0.1, entropic:2 or a file."""
    steps: float | None = None
    """Environment steps to train for, such as 2e6."""
    policy: Literal["gru", "mlp", "tabular"] = "gru"
    """The policy network. Only gru is recurrent."""
    seed: int = 0
    """Random seed. The same seed reproduces the run."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    out: Path | None = None
    """A new or empty directory for the run. By default, a numbered one under runs/."""
    config: Path | None = None
    """A TOML file of these options, such as a run's config.toml. Flags override it."""
    learner: LearnerSettings = field(default_factory=LearnerSettings)

    def __post_init__(self) -> None:
        validate_integer("seed", self.seed, 0)
        if self.steps is not None:
            validate_number("steps", self.steps, 1)

    def create_run(self, command: str) -> AbstractContextManager[Run]:
        """Create the run directory of the subcommand `command`, with these options as config."""
        config_text = format_toml(self.with_absolute_paths())
        return create_run(
            command, self.out, config_text, self.list_input_files(), self.list_resume_flags()
        )

    def list_resume_flags(self) -> list[str]:
        """Return each flag that imports code, followed by its value. No file may supply these."""
        return []

    def validate_command_line(self, args: list[str]) -> None:
        """Raise unless the options that import code are in `args`, not only in a config file."""
        for flag, value in itertools.batched(self.list_resume_flags(), 2):
            if find_flag_value(args, flag) != value:
                raise InputError(
                    f"{self.config} names {value!r}, which imports a module, and loading a file"
                    f" runs no code. If you trust that module, add {shlex.join([flag, value])}."
                )

    def list_input_files(self) -> list[Path]:
        """Return the paths of the user's files that the run depends on."""
        return [Path(self.preference)]

    def with_absolute_paths(self) -> Self:
        """Return a copy whose config.toml reproduces the run from any directory."""
        file = Path(self.preference)
        return replace(self, preference=str(file.absolute())) if file.is_file() else self


def create_agent(options: TrainingOptions, directory: Path, env: Any, **arguments: Any) -> "CPTPG":
    """Create an agent on `env` that logs under `directory`. `arguments` are passed to `CPTPG`."""
    return cptrl.CPTPG(
        env,
        cptrl.read_preference(options.preference),
        options.policy,
        options.seed,
        options.device,
        directory / run_directory.TENSORBOARD,
        **arguments,
        **asdict(options.learner),
    )


def learn_and_save(agent: "CPTPG | QLearning", steps: float, run: Run) -> None:
    """Train for `steps`, or resume the agent in `run`. The last checkpoint becomes its file."""
    agent_path = run.directory / run_directory.AGENT
    checkpoint_path = run.directory / run_directory.CHECKPOINT
    if agent_path.exists():
        _restore_agent(agent, agent_path)
        return
    _learn_or_resume(agent, steps, checkpoint_path)
    if run.is_main_process:
        cptrl.write_preference(agent.preference, run.directory / run_directory.PREFERENCE)
        checkpoint_path.replace(agent_path)
        get_lock_path(checkpoint_path).unlink(missing_ok=True)  # the run's lock remains


def learn_and_save_population(agents: "dict[Path, CPTPG]", budgets: list[float], run: Run) -> None:
    """Train `agents` in one population, or resume it, and save each in its own directory."""
    checkpoint_path = run.directory / run_directory.CHECKPOINT
    if not checkpoint_path.exists() and any(any(x.glob("*.safetensors")) for x in agents):
        # Each agent has its own file: the population has finished, or the run has format 1.
        for (directory, agent), steps in zip(agents.items(), budgets, strict=True):
            learn_and_save(agent, steps, run._replace(directory=directory))
        return
    _learn_or_resume(cptrl.Population.from_agents(agents.values()), budgets, checkpoint_path)
    if run.is_main_process:
        for directory, agent in agents.items():
            cptrl.write_preference(agent.preference, directory / run_directory.PREFERENCE)
            agent.save(directory / run_directory.AGENT)
        checkpoint_path.unlink()
        get_lock_path(checkpoint_path).unlink(missing_ok=True)


def _learn_or_resume(learner: "TrainingLoop", steps: Any, checkpoint_path: Path) -> None:
    if checkpoint_path.exists():
        _restore_agent(learner, checkpoint_path)
        learner.resume(progress_bar=True, checkpoint=checkpoint_path)
    else:
        learner.learn(steps, progress_bar=True, checkpoint=checkpoint_path)


def _restore_agent(agent: "TrainingLoop", path: Path) -> None:
    from cptrl.storage import agent_file  # it imports torch, which --help must not

    try:
        checkpoint = agent_file.read_agent(path)
        if not agent.matches_header(checkpoint.header):
            raise InputError(f"{path} belongs to another run.")
    except InputError as error:
        raise InputError(f"{error} Delete it to train that agent from step 0.") from None
    agent.restore(checkpoint)
    if isinstance(agent, cptrl.CPTPG) and not agent.has_complete_data_ranges:
        # Format 1 stores no dates, but a run trains only on its own checksummed input files.
        for env in (agent.env, agent.validation_env):
            if env is not None:
                agent.record_data_ranges(env)
        agent.has_complete_data_ranges = True


def get_training_metrics(agent: "CPTPG") -> dict[str, float]:
    """Return the `train` section of metrics.json."""
    return {"steps": agent.num_timesteps, "steps_per_second": agent.metrics["time/fps"]}
