"""What reaches stdout and stderr, whatever the file names, cell text and locale."""

import io
import os
import subprocess
import sys

import pytest
from rich.console import Console
from rich.progress import Progress

from cptrl.cli import main
from cptrl.cli.terminal import escape_output

CONTROLS = "\x1b]0;title\x07\x1b[2J\x1b[31m\x9b\r\x08\t\x7f\u202e"
SHORT_TRAINING = ["--steps", "1", "--horizon", "8", "--hidden-size", "8"]


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_printable(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.filterwarnings("ignore:Glyph")
def test_control_characters_in_names_and_cells_are_escaped(make_prices, capsys):
    first, second, run = (f"{stem}{CONTROLS}.x" for stem in ("a", "b", "run"))
    for seed, name in enumerate([first, second]):
        make_prices(400, seed=seed).assign(**{f"note{CONTROLS}": "x"}).to_csv(name)
    commands = [
        (["trade", "--data", first, second, *SHORT_TRAINING, "--out", run], 0),
        (["inspect", first], 0),
        (["resume", run], 0),
        (["inspect", f"absent{CONTROLS}"], 2),
        (["inspect", first, second], 2),
    ]
    for args, expected_status in commands:
        assert main(args) == expected_status
        output = "".join(capsys.readouterr())
        assert is_printable(output)
        # The table reader shows control characters as spaces; all other output escapes them.
        is_from_reader = args[0] == "inspect" and len(args) == 2
        assert is_from_reader or r"\x1b]0;title\x07" in output


def test_ordinary_text_is_unchanged_and_forced_colours_are_dropped(capsys):
    text = "clôture 価格 1\u202f000 € 😀 C:\\x1b"
    with escape_output():
        Console(force_terminal=True, markup=False).print(text, style="bold red")
    assert capsys.readouterr().out == f"{text}\n"


def test_a_progress_bar_still_controls_the_cursor(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with escape_output(), Progress(console=Console(stderr=True, _environ={})) as progress:
        progress.add_task("training")
    assert "\x1b[?25l" in terminal.getvalue()


def test_an_ascii_locale_escapes_other_characters(make_prices):
    make_prices(400).rename(columns={"close": "Clôture"}).to_csv("prices.csv")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    command = [sys.executable, "-m", "cptrl.cli", "inspect", "prices.csv"]
    output = subprocess.check_output(command, env=os.environ | locale)
    assert r"Cl\xf4ture" in output.decode("ascii")
