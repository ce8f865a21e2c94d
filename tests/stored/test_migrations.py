import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from cptrl import InputError, trading
from cptrl.storage import agent_file, migrations
from cptrl.trading.settings import MarketSettings

FORMAT_1 = Path(__file__).with_name("format_1")


def test_live_state_survives_a_new_settings_field(tmp_path):
    @dataclass(frozen=True)
    class ExtendedSettings(MarketSettings):
        new_field: float = 0.0

    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    trader = trading.Trader.load(run)
    trader = replace(trader, settings=ExtendedSettings(**vars(trader.settings)))
    prices = trading.read_prices(trading.embedded_file("sp500"))[:-1]
    expected = json.loads((FORMAT_1 / "expected.json").read_text())["decision"]
    decision = trading.LiveTrader(trader, run / "live.json").act(prices)
    assert decision.period_bar == expected["period_bar"]

    other_trader = replace(trader, settings=replace(trader.settings, fee=0.002))
    with pytest.raises(InputError, match="another agent"):
        trading.LiveTrader(other_trader, run / "live.json").act(prices)


@pytest.mark.parametrize(("version", "expected"), [(1, "abc"), (2, "ac"), (3, "a")])
def test_migrations_run_in_order_from_the_stored_version(version, expected, monkeypatch):
    steps = [lambda x: {"text": x["text"] + "b"}, lambda x: {"text": x["text"] + "c"}]
    monkeypatch.setitem(migrations._MIGRATIONS, "run", steps)
    content = {"version": version, "text": "a"}
    assert migrations.migrate_content("run", Path("run.json"), content) == {"text": expected}


@pytest.mark.parametrize("version", [0, 99, "1", 1.0, True, None])
def test_unknown_versions_are_rejected(version):
    with pytest.raises(InputError, match=r"run\.json has (the )?format"):
        migrations.migrate_content("run", Path("run.json"), {"version": version})


def test_optional_format_1_keys_get_defaults():
    header, tensors = agent_file.read_agent(FORMAT_1 / "q.safetensors")
    assert header["course"] == {"start": 0, "goal": 0, "key": 0}
    assert header["progress"]["logged"] == 0
    assert (tensors["update.lowest"] == torch.iinfo(torch.int64).min).all()
    assert (tensors["update.highest"] == torch.iinfo(torch.int64).max).all()
