"""`cptrl resume`: finish an interrupted run."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from cptrl.cli import run_context
from cptrl.cli.commands import trade, train
from cptrl.cli.config import parse_options
from cptrl.errors import InputError
from cptrl.storage import run_directory
from cptrl.utils.validation import validate_choice

_COMMANDS = {"trade": trade, "train": train}


@dataclass(frozen=True)
class Options:
    """Finish a run from its last checkpoint, as if it had never been interrupted."""

    run: Positional[Path]
    """A run directory that cptrl trade or cptrl train created."""
    device: str | None = None
    """auto, cpu, cuda or cuda:N, overriding the run's config."""
    env: str | None = None
    """The run's environment id. Required for your_module:YourEnv-v0, which imports a module."""


def main(args: list[str]) -> None:
    options = parse_options(Options, args, "cptrl resume")
    run_context.validate_same_on_all_ranks(options.run)
    if (options.run / run_directory.METRICS).exists():
        print(f"{options.run} is finished already.")
        return
    name = run_context.verify_run(options.run)
    validate_choice(f"command in {options.run / run_directory.RUN}", name, tuple(_COMMANDS))
    flags = [f"--config={options.run / run_directory.CONFIG}"]
    flags += [f"--device={options.device}"] if options.device else []
    run_options = parse_options(_COMMANDS[name].Options, flags, f"cptrl {name}")
    if options.env not in (None, env_id := getattr(run_options, "env", None)):
        raise InputError(f"--env must match the run's config ({env_id!r}), got {options.env!r}.")
    run_options.validate_command_line(args)
    with run_context.open_existing_run(options.run, run_options.list_resume_flags()) as run:
        _COMMANDS[name].run_command(run_options, run)
