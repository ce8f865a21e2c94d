import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import cptrl
from cptrl.cli import main
from cptrl.trading import Market, Trader

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(("policy", "continuous"), [("gru", False), ("mlp", True)])
def test_onnxruntime_matches_agent_over_an_episode(policy, continuous, make_prices, tmp_path):
    market = Market(make_prices(400, lag=1), horizon=12, continuous=continuous)
    agent = cptrl.CPTPG(market, cptrl.Preference(), policy, hidden_size=8).learn(10_000)
    Trader.of(agent).save(tmp_path)
    assert main(["export", str(tmp_path)]) == 0
    (file,) = tmp_path.glob("*onnx*")
    session = onnxruntime.InferenceSession(file.read_bytes())
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["cptrl"])
    assert metadata["observation"] == ["return", "trend", "target", "exposure"]

    memory = np.zeros(session.get_inputs()[-1].shape, np.float32)
    step = market.reset_at(torch.tensor([100]))
    state, reward, cumulative_reward, outputs = None, None, 0.0, []
    for time in range(12):
        observation = step.observation[0].numpy()
        time_inputs = {"step": np.float32([time]), "total": np.float32([cumulative_reward])}
        actual, memory = session.run(
            None, {"observation": observation, "memory": memory, **time_inputs}
        )
        action, _ = agent.predict(observation, state, reward=reward)
        expected, state = agent.distribution(observation, state, reward=reward)
        assert actual == pytest.approx(expected, abs=1e-5)
        step = market.step(step.state, torch.tensor(np.array([action])), torch.Generator())
        reward = step.reward.item()
        cumulative_reward += reward
        outputs.append(actual)
    assert np.ptp(outputs, axis=0).max() > 0.01


def test_existing_output_file_or_missing_agent_is_an_error(tmp_path, capsys):
    (tmp_path / "existing").write_text("existing")
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "existing")]) == 2
    assert main(["export", str(tmp_path)]) == 2
    exists, missing_error = capsys.readouterr().err.splitlines()
    assert "exists" in exists
    assert "no saved agent" in missing_error


def export_agent(path):
    """Return a function that runs the exported model at an episode's first step."""
    assert main(["export", str(path)]) == 0
    session = onnxruntime.InferenceSession(path.with_suffix(".onnx").read_bytes())
    zeros = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs()}
    zeros.pop("action_mask", None)

    def get_probabilities(state, **mask):
        observation = np.float32(np.arange(len(zeros["observation"])) == state)
        return session.run(None, zeros | {"observation": observation} | mask)[0]

    return get_probabilities


def test_model_of_a_masked_agent_requires_and_applies_the_mask(tmp_path):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    agent = cptrl.CPTPG(taxi, cptrl.Preference(), horizon=5, hidden_size=8).learn(1000)
    agent.save(tmp_path / "taxi.safetensors")
    get_probabilities, env = export_agent(tmp_path / "taxi.safetensors"), gymnasium.make(taxi)
    for seed in range(10):
        state, info = env.reset(seed=seed)
        mask = info["action_mask"]
        actual = get_probabilities(state, action_mask=np.float32(mask))
        assert actual[mask == 0].sum() == 0
        assert actual == pytest.approx(agent.distribution(state, action_mask=mask)[0], abs=1e-5)
    assert not get_probabilities(state, action_mask=np.zeros(6, np.float32)).any()
    with pytest.raises(ValueError, match="action_mask"):
        get_probabilities(state)


def test_mask_is_optional_for_a_format_1_agent(tmp_path):
    path = Path(
        shutil.copy(Path(__file__).parents[1] / "stored/format_1/spsa.safetensors", tmp_path)
    )
    get_probabilities = export_agent(path)
    expected, _ = cptrl.load(path).distribution(0)
    assert get_probabilities(0) == pytest.approx(expected, abs=1e-5)
    mask = np.float32(np.arange(len(expected)) > 0)
    actual = get_probabilities(0, action_mask=mask)
    assert actual == pytest.approx(expected * mask / (expected @ mask), abs=1e-5)
