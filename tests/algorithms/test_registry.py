import json

import pytest
import safetensors.torch
import torch
from torch import nn

import cptrl
from cptrl import InputError, Preference, utility, weighting
from cptrl.envs import problems
from cptrl.storage import agent_file

TK = Preference.tversky_kahneman()


class Cubic(nn.Module):
    def forward(self, z):
        return z + z**3


@pytest.mark.parametrize(
    ("learner", "env", "options"),
    [
        (cptrl.CPTPG, problems.Electricity(), {}),
        (cptrl.CPTPG, problems.house_money(), {"policy": "mlp", "markov": True, "hidden_size": 5}),
        (cptrl.CPTPG, problems.house_money(), {"policy": "tabular"}),
        (cptrl.SPSA, problems.Electricity(), {}),
    ],
)
def test_a_loaded_agent_is_the_same_agent(learner, env, options, device, tmp_path):
    agent = learner(env, TK, device=device, **options).learn(3000)
    agent.save(tmp_path / "new" / "agent")
    loaded = cptrl.load(tmp_path / "new" / "agent", device=device)
    assert type(loaded) is learner
    assert (loaded.settings, loaded.num_timesteps) == (agent.settings, agent.num_timesteps)
    assert cptrl.evaluate(loaded, env, 99).cpt_value == cptrl.evaluate(agent, env, 99).cpt_value
    with pytest.raises(InputError, match="env="):
        loaded.learn(1)


@pytest.mark.parametrize("validated", [False, True])
def test_training_continues_exactly_after_loading(validated, tmp_path):
    env = problems.casino(3)
    options = {"validation_env": env if validated else None, "device": "cpu"}
    agent = cptrl.CPTPG(env, TK, **options).learn(2000)
    agent.save(tmp_path / "agent")
    loaded = cptrl.load(tmp_path / "agent", env, **options)
    for policy in ("last_policy", "policy"):
        states = [getattr(x.learn(1000), policy).state_dict() for x in (agent, loaded)]
        torch.testing.assert_close(*states, atol=0, rtol=0)


def test_users_own_classes_are_asked_for_and_never_imported(tmp_path):
    env, preference, path = problems.house_money(), Preference(Cubic()), tmp_path / "agent"
    agent = cptrl.CPTPG(env, preference, nn.LSTM(5, 3)).learn(2000)
    agent.save(path)
    with pytest.raises(InputError, match=r"LSTM.*policy="):
        cptrl.load(path, preference=preference)
    with pytest.raises(InputError, match=r"Cubic.*preference="):
        cptrl.load(path, policy=nn.LSTM(5, 3))
    with pytest.raises(InputError, match="does not fit"):
        cptrl.load(path, policy=nn.LSTM(5, 4), preference=preference)
    loaded = cptrl.load(path, policy=nn.LSTM(5, 3), preference=preference)
    assert loaded.distribution(1)[0].tolist() == agent.distribution(1)[0].tolist()


def test_absent_short_foreign_and_newer_files_are_rejected_by_name(tmp_path):
    cptrl.CPTPG(problems.one_choice(), TK).save(tmp_path / "whole")
    (tmp_path / "short").write_bytes((tmp_path / "whole").read_bytes()[:-100])
    torch.save({}, tmp_path / "pickled")
    safetensors.torch.save_file({}, tmp_path / "foreign")
    safetensors.torch.save_file({}, tmp_path / "newer", {"cptrl": json.dumps({"version": 99})})
    for name in ("absent", "short", "pickled", "foreign", "newer"):
        with pytest.raises(InputError, match=name + (".*Upgrade" if name == "newer" else "")):
            cptrl.load(tmp_path / name)


@pytest.mark.parametrize(
    "preference",
    [
        TK,
        Preference.var(0.2),
        Preference.cvar(0.1),
        Preference(valuation="total", unit="USD"),
        Preference(utility.LogProspect(), weighting.Prelec(), weighting.Wang(0.3), reference=1.5),
    ],
)
def test_preferences_survive_their_files(preference, tmp_path):
    cptrl.write_preference(preference, tmp_path / "mine.json")
    assert repr(cptrl.read_preference(tmp_path / "mine.json")) == repr(preference)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_typed_preference_file_needs_only_what_is_not_neutral(encoding, tmp_path):
    text = '{"utility": {"kind": "Prospect", "gain_exponent": 1, "loss_exponent": 1}}'
    (tmp_path / "mine.json").write_text(text, encoding)
    assert cptrl.read_preference(tmp_path / "mine.json").value([-1, 1]).item() == -0.625


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        '{"utilty": {}}',
        '{"version": 2}',
        '{"reference": "zero"}',
        '{"utility": {"kind": "Curve"}}',
        '{"utility": {"kind": "Prelec"}}',
        '{"utility": {"kind": "Prospect", "lambda": 2}}',
        '{"gain_weight": {"kind": "Dual", "weighting": 3}}',
    ],
)
def test_a_broken_preference_file_is_named(text, tmp_path):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(InputError, match=r"mine\.json"):
        cptrl.read_preference(tmp_path / "mine.json")


def test_any_flipped_bit_is_rejected_or_harmless(tmp_path):
    agent = cptrl.CPTPG(problems.one_choice(), TK, hidden_size=2).learn(100)
    agent.save(path := tmp_path / "agent")
    content, rejected_count = path.read_bytes(), 0
    for index in range(0, len(content), 37):
        path.write_bytes(content[:index] + bytes([content[index] ^ 4]) + content[index + 1 :])
        try:
            loaded = cptrl.load(path)
        except InputError as error:
            rejected_count += str(path) in str(error)
        else:
            torch.testing.assert_close(loaded.policy.state_dict(), agent.policy.state_dict())
    assert rejected_count > 0.97 * len(content) / 37


@pytest.mark.parametrize("settings", [{"validation_env": "planted:Env-v0"}, {"hidden_size": -1}])
def test_a_files_settings_are_only_settings(settings, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    cptrl.CPTPG(problems.one_choice(), TK).save(path := tmp_path / "agent")
    checkpoint = agent_file.read_agent(path)
    checkpoint.header["settings"] |= settings
    agent_file.write_agent(path, checkpoint)
    with pytest.raises(InputError, match=f"agent.*{next(iter(settings))}"):
        cptrl.load(path)
