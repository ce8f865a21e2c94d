"""Every code block in the manual runs, in order, in an empty directory."""

import hashlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import cptrl
from cptrl.cli import dispatch, main
from experiments.__main__ import EXPERIMENTS

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    page.name: blocks
    for page in PAGES
    if (blocks := re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text("utf-8")))
}
MINIMAL_STEPS = ["--steps", "1"]


def run_command(line):
    match shlex.split(line, comments=True):
        case ["make", target]:  # the recipe's earlier lines only install
            recipe = subprocess.check_output(["make", "-sn", "-C", ROOT, target], text=True)
            run_command(recipe.splitlines()[-1].removeprefix(".venv/bin/"))
        case ["python", "-m", "pytest", *_]:
            pass  # already running
        case ["python", "-m", "experiments", *args]:
            assert dispatch("experiments", EXPERIMENTS, args + MINIMAL_STEPS) == 0
        case ["python", *args]:
            subprocess.run([sys.executable, *args], check=True)
        case ["cptrl", *args]:
            assert main(args + MINIMAL_STEPS * (args[0] in ("trade", "train"))) == 0
        case _:
            pytest.fail(f"No test runs {line}")


@pytest.mark.parametrize("page", BLOCKS)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for language, block in BLOCKS[page]:
        if language == "python":
            exec(block, namespace)
        elif language == "console":
            for line, expected_output in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", block):
                run_command(line)
                assert expected_output.removesuffix("...\n") in capsys.readouterr().out
        elif language == "json":
            Path("preference.json").write_text(block)
            cptrl.read_preference("preference.json")
        elif language == "toml":  # for the commands that follow
            Path("config.toml").write_text(block)
        else:
            assert language == "text"
    if page == "own-environments.md":
        assert namespace["strong"]["neutral"] > 0.9
        assert namespace["strong"]["tk"] < 0.1
    if page == "fitting-tutorial.md":
        fitted = cptrl.read_preference("mine.json")
        assert float(fitted.utility.loss_aversion) == pytest.approx(2.25, rel=0.3)
        assert Path("mine-curves.png").read_bytes().startswith(b"\x89PNG")
        assert Path("my-agent/preference.json").read_text() == Path("mine.json").read_text()
        assert main(["trade", "--preference", "mine.json", "--data", "sp500"]) == 2
        assert "--capital" in capsys.readouterr().err
    if page == "tutorial.md":
        assert Path("spx/live.json").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


@pytest.mark.parametrize("file", sorted(ROOT.glob("data/*.gz")), ids=lambda file: file.name)
def test_embedded_prices_have_their_stated_checksums(file):
    assert hashlib.sha256(file.read_bytes()).hexdigest() in (ROOT / "data/README.md").read_text()
