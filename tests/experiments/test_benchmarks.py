import csv

import pytest

from cptrl.cli import dispatch
from experiments.__main__ import EXPERIMENTS


def run_experiment(*args):
    return dispatch("experiments", EXPERIMENTS, list(map(str, args)))


def read_rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def test_no_arguments_lists_the_experiments(capsys):
    assert run_experiment() == 0
    assert "trading" in capsys.readouterr().out


def test_no_agent_exceeds_an_exact_optimum(tmp_path):
    assert (
        run_experiment("optimality", "--quick", "--only", "random", "signal", "--out", tmp_path)
        == 0
    )
    assert all(0 < float(row["best"]) <= 1 for row in read_rows(tmp_path / "random.csv"))
    assert [row["case"] for row in read_rows(tmp_path / "signal.csv")] == ["gru", "Markov mlp"]
    assert run_experiment("optimality", "--quick", "--only", "random", "--out", tmp_path) == 2


def test_memory_benchmark_reports_peak_memory(tmp_path):
    pytest.importorskip("resource")
    assert run_experiment("speed", "--quick", "--only", "memory", "--out", tmp_path) == 0
    (row,) = read_rows(tmp_path / "memory.csv")
    assert float(row["peak GB"]) > 0.1
