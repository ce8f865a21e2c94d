import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cptrl
from cptrl import Preference, tabular, utility
from cptrl.cli import main
from cptrl.envs import problems
from experiments.benchmarks import simulated

FREE_AVERSION = ["--free", "loss_aversion", "beta"]


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def choices():
    table = simulated.generate_choices(
        Preference.tversky_kahneman(), 0.3, 3, 300, np.random.default_rng(0)
    )
    table["subject"] = table["subject"].map({0: "007", 1: "7", 2: "8"})
    table.to_csv("choices.csv", index=False)
    return table


def test_log_return_preference_rejects_capital(capsys):
    cptrl.write_preference(Preference(unit="log return"), "returns.json")
    assert main(["trade", "--preference", "returns.json", "--capital", "100"]) == 2
    assert "Omit --capital" in capsys.readouterr().err


def test_subject_ids_stay_text_and_one_subject_can_be_written(choices):
    assert main(["fit", "choices.csv", "--subject", "007", "--unit", "EUR", *FREE_AVERSION]) == 0
    estimates = pd.read_csv("preference-estimates.csv", dtype={"subject": str})
    assert estimates["subject"].unique().tolist() == ["007", "7", "8"]
    written = json.loads(Path("preference.json").read_text())
    assert written["utility"]["loss_aversion"] == pytest.approx(estimates["estimate"][0])
    assert (written["valuation"], written["unit"]) == ("total", "EUR")


def test_subject_ids_are_formula_escaped(choices):
    choices.replace({"subject": {"8": "=1+1"}}).to_csv("choices.csv", index=False, sep=";")
    assert main(["fit", "choices.csv", "--pooling", "partial", *FREE_AVERSION]) == 0
    assert "\n'=1+1," in Path("preference-estimates.csv").read_text()


@pytest.mark.parametrize("task", [[], ["--env", "cptrl/RideSharing-v0"]])
def test_trajectory_fit_is_rejected_by_trade(task, capsys):
    mdp, true = problems.ride_sharing(), Preference(utility.Prospect(0.88, 0.88, 3))
    log = tabular.simulate(mdp, tabular.solve(mdp, true), 5000, beta=1.5)
    log[["state", "action"] if task else log.columns].to_csv("log.csv", index=False)
    assert main(["fit", "log.csv", *task, *FREE_AVERSION]) == 0
    fitted = cptrl.read_preference("preference.json")
    assert float(fitted.utility.loss_aversion) == pytest.approx(3, rel=0.2)
    assert main(["trade", "--preference", "preference.json", "--data", "sp500"]) == 2
    assert "fitted under the nested valuation" in capsys.readouterr().err


@pytest.mark.parametrize("existing_name", ["preference.json", "preference-curves.png"])
def test_existing_outputs_are_not_overwritten(choices, existing_name, capsys):
    Path(existing_name).write_text("mine")
    assert main(["fit", "choices.csv"]) == 2
    assert Path(existing_name).read_text() == "mine"
    assert "never overwritten" in capsys.readouterr().err


EVEN_BETS_CSV = "gain,loss,choice\n" + "".join(
    f"{gain},10,{int(i < gain / 8)}\n" for gain in (10, 20, 30) for i in range(5)
)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "no rows"),
        ("state,action\n0,1\n99,0\n", ["--env", "cptrl/RideSharing-v0"], "line 3: .*unknown state"),
        ("state,action\n0,1\n1,2\n", ["--env", "cptrl/RideSharing-v0"], "line 3: .*unknown action"),
        ("gain,loss,choice\n30,10,1\n10,10,0\n", FREE_AVERSION, "perfectly separable"),
        (
            EVEN_BETS_CSV,
            ["--max-iterations", "1", "--beta", "100", *FREE_AVERSION],
            "did not converge",
        ),
        (
            EVEN_BETS_CSV,
            [*FREE_AVERSION, "loss_weight"],
            "do not identify loss_aversion, loss_weight",
        ),
        (EVEN_BETS_CSV, ["--subject", "x", *FREE_AVERSION], "not among the subjects"),
        (EVEN_BETS_CSV, ["--discount", "0"], "are for trajectories"),
    ],
    ids=range(8),
)
def test_error_is_one_line_and_writes_nothing(text, options, message, capsys):
    Path("data.csv").write_text(text)
    assert main(["fit", "data.csv", *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(message, line)
    assert [path.name for path in Path().iterdir()] == ["data.csv"]


@pytest.mark.parametrize("write_count", range(4))
def test_fit_killed_between_writes_can_be_rerun(write_count, monkeypatch):
    Path("data.csv").write_text(EVEN_BETS_CSV)
    arguments, replace_file, written = ["fit", "data.csv", *FREE_AVERSION], Path.replace, []

    def replace_until_killed(source, target):
        if len(written) == write_count:
            raise SystemExit
        written.append(replace_file(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_killed)
        with pytest.raises(SystemExit):
            main(arguments)
    assert not Path("preference.json").exists()
    assert main([*arguments, "--confidence", "0.9"]) == 0
    assert Path("preference-curves.png").read_bytes().endswith(b"IEND\xaeB`\x82")
    assert len(list(Path().iterdir())) == 4
    assert main(arguments) == 2


def test_empty_output_file_is_replaced():
    Path("data.csv").write_text(EVEN_BETS_CSV)
    Path("preference-curves.png").touch()
    assert main(["fit", "data.csv", *FREE_AVERSION]) == 0
    assert Path("preference-curves.png").stat().st_size


def test_accented_subject_is_written_as_utf8_in_an_ascii_locale(choices):
    choices.replace({"subject": {"8": "Zoë"}}).to_csv("choices.csv", index=False)
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "cptrl.cli", "fit", "choices.csv", *FREE_AVERSION]
    subprocess.run(command, env=os.environ | locale, capture_output=True, check=True)
    assert "Zoë".encode() in Path("preference-estimates.csv").read_bytes()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cptrl.cli", "fit", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--pooling" in process.stdout
    assert "torch" not in process.stderr
