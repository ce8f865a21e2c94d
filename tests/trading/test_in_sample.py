"""No edge is claimed on dates that an agent was, or may have been, trained or selected on."""

import shutil
from pathlib import Path

import pytest

import cptrl
from cptrl.trading import Market, Trader, backtest, embedded_file, write_report

FORMAT_1_RUN = Path(__file__).parents[1] / "stored" / "format_1" / "run"


@pytest.fixture
def saved(planted, tmp_path):
    planted[0].save(tmp_path / "agent.safetensors")
    return tmp_path / "agent.safetensors"


@pytest.mark.parametrize("attached_index", [1, 2])
def test_loading_with_another_market_changes_no_verdict(attached_index, planted, saved):
    splits = planted[1:]
    trader = Trader.of(cptrl.load(saved, splits[attached_index]))
    verdicts = [backtest(trader, split).verdict for split in splits]
    assert [verdict.edge for verdict in verdicts] == [False, False, True]
    assert "overlap" in verdicts[0].reason


def test_the_best_constant_is_never_chosen_on_unseen_bars(planted, saved, tmp_path):
    test = planted[-1]
    Trader.of(cptrl.load(saved, test)).save(tmp_path / "run")
    result = backtest(tmp_path / "run", test)
    assert "best constant" not in result.baselines
    write_report(result, tmp_path / "report")


def test_further_training_adds_a_range_that_a_saved_run_keeps(planted, saved, tmp_path):
    _, training, validation, test = planted
    cptrl.load(saved, test.between(800, 1200)).learn(1).save(saved)
    Trader.of(cptrl.load(saved, validation)).save(tmp_path / "run")
    markets = [training, test, test.between(0, 801), test.between(0, 802)]
    reasons = [backtest(tmp_path / "run", market).verdict.reason for market in markets]
    assert ["overlap" in reason for reason in reasons] == [True, True, False, True]


def test_the_dates_of_every_asset_count(make_prices, tmp_path):
    market = Market(make_prices(400), horizon=8)
    first, gap, second = (market.between(x, x + 100) for x in (0, 100, 200))
    agent = cptrl.CPTPG(
        first.concatenate_assets([second]), cptrl.Preference(), hidden_size=4
    ).learn(1)
    agent.save(tmp_path / "agent")
    trader = Trader.of(cptrl.load(tmp_path / "agent", first))
    assert "overlap" in backtest(trader, second).verdict.reason
    assert "overlap" not in backtest(trader, gap).verdict.reason


def test_a_format_1_agent_has_known_dates_only_in_its_run(tmp_path):
    run = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    training, validation, test = Market(embedded_file("sp500")).split()
    trader = Trader.load(run)
    trader.save(tmp_path / "copy")
    for source in (trader, Trader.load(tmp_path / "copy")):
        assert "overlap" in source.check_out_of_sample(training.get_data_ranges()[0])
        assert source.check_out_of_sample(test.get_data_ranges()[0]) is None

    agent = cptrl.load(run / "agent.safetensors", validation)
    Trader.of(agent, validation).save(tmp_path / "converted")
    for source in (agent, tmp_path / "converted"):
        verdict = backtest(source, training).verdict
        assert not verdict.edge
        assert "no complete record" in verdict.reason
