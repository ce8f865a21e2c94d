import json
import math

import numpy as np
import pytest

from cptrl import InputError
from cptrl.storage import agent_file, files

VALUES = [-math.inf, 1.5, math.inf]


def parse_strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_non_finite_results_are_written_as_null(tmp_path):
    text = 'NaN, \\" -Infinity\\'
    content = {"interval": VALUES, "Infinity": np.float32("nan"), "note": text}
    files.write_json(tmp_path / "metrics.json", content)
    expected = {"interval": [None, 1.5, None], "Infinity": None, "note": text}
    assert parse_strictly((tmp_path / "metrics.json").read_text()) == expected


def test_versioned_files_are_valid_json_and_keep_infinities(tmp_path):
    path = tmp_path / "live.json"
    files.write_versioned_json(path, "live", {"values": VALUES})
    assert parse_strictly(path.read_text())["values"] == VALUES
    with files.open_versioned_json(path, "live") as content:
        assert json.dumps(content["values"]) == json.dumps(VALUES)  # as a checksum would see it


def test_an_agent_header_is_valid_json_and_round_trips(tmp_path):
    path = tmp_path / "agent.safetensors"
    header = {"bounds": VALUES, "progress": {}, "figures": {"loss": math.nan}}
    agent_file.write_agent(path, agent_file.AgentCheckpoint(header, {}))
    assert parse_strictly(json.loads(path.read_bytes()[8:])["__metadata__"]["cptrl"])
    restored = agent_file.read_agent(path).header
    assert restored["bounds"] == VALUES
    assert math.isnan(restored["figures"]["loss"])


def test_an_input_error_while_loading_names_the_file(tmp_path):
    files.write_versioned_json(path := tmp_path / "run.json", "run", {})
    with (
        pytest.raises(InputError, match=r"run\.json: fee is negative"),
        files.open_versioned_json(path, "run"),
    ):
        raise InputError("fee is negative")
