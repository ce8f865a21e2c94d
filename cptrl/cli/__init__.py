"""The `cptrl` command. Each subcommand is a module of `commands` with a `main(args)`."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Mapping
from importlib import import_module

from cptrl.cli.terminal import escape_output
from cptrl.errors import InputError

_GC_THRESHOLD = 50_000
COMMANDS = {
    "trade": ("cptrl.cli.commands.trade", "Train a trading agent, and test it on later prices"),
    "backtest": ("cptrl.cli.commands.backtest", "Test a trading agent on other prices"),
    "act": ("cptrl.cli.commands.act", "Print a trading agent's decision for the newest bar"),
    "train": ("cptrl.cli.commands.train", "Train an agent on a Gymnasium environment"),
    "resume": ("cptrl.cli.commands.resume", "Resume an interrupted run of trade or train"),
    "fit": ("cptrl.cli.commands.fit", "Fit a preference to subjects' choices or trajectories"),
    "inspect": ("cptrl.cli.commands.inspect", "Show how a price file is read"),
    "export": ("cptrl.cli.commands.export", "Write an agent's policy as ONNX"),
}


def main(args: list[str] | None = None) -> int:
    """Run `cptrl` with `args`, by default the process's arguments, and return the exit status."""
    return launch("cptrl", COMMANDS) if args is None else dispatch("cptrl", COMMANDS, args)


def launch(program: str, commands: Mapping[str, tuple[str, str]]) -> int:
    """Tune the process for running one command, and `dispatch` its command-line arguments."""
    # The dependencies allocate a million long-lived objects. Garbage collection during their import
    # and at exit would take a third of a short command's time.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    # torch's threads busy-wait. With OpenMP's default spin count, two runs that share cores are
    # each ten times slower than with this one.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    return dispatch(program, commands, sys.argv[1:])


@escape_output()
def dispatch(program: str, commands: Mapping[str, tuple[str, str]], args: list[str]) -> int:
    """Run the subcommand named by `args[0]`, and print any input error as one line.

    Args:
        program: Program name for the usage text.
        commands: Module path and one-line summary, by subcommand name.
        args: Command-line arguments after the program name.

    Returns:
        The exit status: 0 on success, 2 for invalid input, or 128 plus a signal's number.
    """
    if not args or args[0] in ("-h", "--help"):
        width = max(map(len, commands)) + 2
        listing = (f"  {name:<{width}}{summary}" for name, (_, summary) in commands.items())
        print(f"usage: {program} NAME [--help] [OPTIONS]\n", *listing, sep="\n")
        return 0
    try:
        if args[0] not in commands:
            raise InputError(f"{args[0]!r} is not one of {', '.join(commands)}.")
        import_module(commands[args[0]][0]).main(args[1:])
    except BrokenPipeError:  # as from `| head`
        return 1
    except (InputError, OSError) as error:
        _print_error(" ".join(["error:", *str(error).splitlines()]), error)
        return 2
    except KeyboardInterrupt as interrupt:
        _print_error("interrupted", interrupt)
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    return 0


def _print_error(line: str, error: BaseException) -> None:
    print(line, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
