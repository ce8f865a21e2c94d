import pandas as pd
import pytest
from matplotlib.image import imread

from cptrl.cli import dispatch
from experiments.__main__ import EXPERIMENTS


@pytest.fixture
def run_quick_study(tmp_path):
    """Run a study with --quick, check its output files, and return its tables by name."""

    def run(name, *args):
        output_directory = tmp_path / name
        args = [name, "--quick", "--out", output_directory, *args]
        assert dispatch("experiments", EXPERIMENTS, list(map(str, args))) == 0
        assert imread(output_directory / f"{name}.png").std() > 0
        assert list(output_directory.glob("tensorboard/**/events.*"))
        tables = {file.stem: pd.read_csv(file) for file in output_directory.glob("*.csv")}
        return tables | {"results": tables["results"].set_index("quantity")}

    return run
