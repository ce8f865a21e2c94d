import json
import subprocess
import sys

import pytest

from cptrl import InputError
from cptrl.cli.commands.inspect import main


@pytest.fixture
def path(tmp_path):
    (tmp_path / "prices.csv").write_text("Date;Close\n02/01/2024;11,5\n01/01/2024;10,5\n")
    return str(tmp_path / "prices.csv")


def test_json_summary(path, capsys):
    main([path, "--json", "--day-first"])
    summary = json.loads(capsys.readouterr().out)
    assert "Sorted the rows, which were newest first." in summary.pop("notes")
    assert summary == {
        "rows": 2,
        "start": "2024-01-01T00:00:00",
        "end": "2024-01-02T00:00:00",
        "first_close": 10.5,
        "last_close": 11.5,
        "columns": ["close"],
    }


def test_flags_named_in_an_error_resolve_it(path, capsys):
    with pytest.raises(InputError, match="--day-first or --no-day-first"):
        main([path])
    main([path, "--no-day-first", "--decimal", ","])
    assert "end         2024-02-01T00:00:00" in capsys.readouterr().out


def test_torch_is_not_imported(path):
    code = "import sys; from cptrl.cli.commands.inspect import main; "
    code += "main(sys.argv[1:]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, path, "--day-first"], text=True)
    assert "pandas" in output.split()
    assert "torch" not in output.split()


def test_embedded_market_name_is_accepted(capsys):
    main(["sp500", "--json"])
    assert json.loads(capsys.readouterr().out)["rows"] == 5031
