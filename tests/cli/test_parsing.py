"""Any config file gives either the options that it states or a one-line error."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cptrl import InputError
from cptrl.algorithms.cptpg.settings import LearnerSettings
from cptrl.cli.commands import train
from cptrl.cli.commands.trade import Options
from cptrl.cli.config import format_toml, parse_options
from cptrl.trading.prices.settings import ReadSettings
from cptrl.trading.settings import MarketSettings

NAMES = st.text(st.sampled_from("aé£½価😀𠮷\\\"' =#-_.[]\t\n\x7f"), min_size=1, max_size=8)
CONFIG = 'seed = 3\ndata = ["prix é.csv"]\n[market]\nfee = 0.001\n[learner]\nmarkov = true\n'
EXPECTED_OPTIONS = Options(
    seed=3,
    data=("prix é.csv",),
    market=MarketSettings(fee=0.001),
    learner=LearnerSettings(markov=True),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("configs") / "fee=0.toml"


def read_config(path, content, *flags):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return replace(parse_options(Options, [*flags, "--config", str(path)], "trade"), config=None)


def try_read_config(path, content):
    try:
        return read_config(path, content)
    except InputError as error:
        message = str(error)
    assert message.isprintable()
    assert path.name in message
    return None


@settings(max_examples=40)
@given(
    st.lists(NAMES, min_size=1, max_size=3),
    NAMES,
    st.lists(st.floats(-100, 100), min_size=1, max_size=3, unique=True),
    st.sampled_from([None, True, False]),
)
@example(["½¼¾§§"], "--help", [-1e-5], None)
def test_saved_options_round_trip(path, files, sheet, positions, day_first):
    options = Options(
        data=tuple(f"C:\\{name}" for name in files),
        market=MarketSettings(positions=tuple(positions)),
        reading=ReadSettings(sheet=sheet, day_first=day_first, encoding="cp1251"),
    )
    assert read_config(path, format_toml(options)) == options


def test_an_undecodable_file_name_is_rejected():
    with pytest.raises(InputError, match="not Unicode"):
        format_toml(Options(data=("caf\udce9.csv",)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_common_encodings_are_read(path, encoding):
    assert read_config(path, CONFIG.replace("\n", "\r\n").encode(encoding)) == EXPECTED_OPTIONS


def test_flags_override_the_config_and_never_extend_its_lists(path):
    options = read_config(path, CONFIG, "--no-markov", "--data", "b")
    assert options == replace(EXPECTED_OPTIONS, data=("b",), learner=LearnerSettings())
    with pytest.raises(InputError, match="stray"):
        read_config(path, 'data = ["a"]', "stray")


def test_values_are_validated_after_flags_override_them(path):
    options = read_config(path, "horizon = 3\ndelay = 5", "--horizon", "10")
    assert options.market == MarketSettings(horizon=10, delay=5)


def test_values_are_converted_to_their_fields_types(path):
    text = 'Train-End = 2024-01-31\nclose_column = 3\ndata = ["a", "--seed"]\nsteps = 2000'
    options = read_config(path, text)
    assert (options.study.train_end, options.reading.close_column) == ("2024-01-31", "3")
    assert (options.data, options.steps) == (("a", "--seed"), 2000.0)


def test_an_alias_is_a_key_and_a_required_option_may_come_from_a_flag(path):
    path.write_text('learner = "q"')
    options = parse_options(train.Options, [f"--config={path}", "--env=Taxi-v4"], "train")
    assert (options.algorithm, options.env) == ("q", "Taxi-v4")
    with pytest.raises(InputError, match="Missing arguments: --env"):
        parse_options(train.Options, [f"--config={path}"], "train")


def test_infinite_and_unset_values_round_trip(path):
    @dataclass(frozen=True)
    class Bounds:
        interval: tuple[float, ...] = ()
        limit: float | None = None
        config: Path | None = None

    expected = Bounds((-math.inf, math.inf), config=path)
    path.write_text(format_toml(expected))
    assert parse_options(Bounds, [f"--config={path}"], "bounds") == expected


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--seed"], "--seed requires a value"),
        (["--steps", "many"], "--steps: .*'many'"),
        (["--compare", "all"], "--compare must be one of neutral, markov, got 'all'"),
        (["--sede", "1"], "Unrecognised arguments: --sede 1"),
    ],
)
def test_an_invalid_flag_is_named_in_one_line(args, message):
    with pytest.raises(InputError, match=rf"^{message}.* See trade --help\.$"):
        parse_options(Options, args, "trade")


def test_negated_keys_and_home_paths_are_accepted(path):
    options = read_config(path, 'no-adjusted = true\nout = "~/run"\nseparator = "~"')
    assert options == Options(
        out=Path.home() / "run", reading=ReadSettings(adjusted=False, separator="~")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed = 1\n[study]\nseed = 2", "'seed' is set twice"),
        ("hidden_size = 8\nhidden-size = 9", "set twice"),
        ("adjusted = true\nno_adjusted = true", "set twice"),
        ("help = true", "not an option"),
        ('config = "other.toml"', "not an option"),
        ("data = [true]", "cannot be true or false"),
        ('policy = "lstm"', "'policy' must be .*gru.*, got 'lstm'"),
        ("seed = 1.5", "'seed' must be INT, got 1.5"),
        ("market = 1", "not an option"),
        ('data = ["a\\u0000"]', "cannot hold"),
        ('markov = "false"', "must be true or false"),
        ("compare = true", "cannot be true or false"),
        ("steps = nan", "^steps must be a number"),
        pytest.param("seed = " + "9" * 5000, "not valid TOML", id="long"),
        pytest.param("seed = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param(b"#" * 10_000_001, "over 10 MB", id="large"),
        (b"PK\x03\x04\x81\x8d", "not text"),
    ],
)
def test_an_invalid_config_names_the_cause(path, content, message):
    with pytest.raises(InputError, match=message):
        read_config(path, content)


def test_a_directory_is_rejected(path):
    with pytest.raises(InputError, match="cannot be read"):
        parse_options(Options, [f"--config={path.parent}"], "trade")


VALID_VALUES = {  # by key: a getter, and the parsed form of each valid entry of VALUES
    "seed": (lambda x: x.seed, {"7": 7, '"7"': 7, "[7]": 7}),
    "fee": (lambda x: x.market.fee, {"0.01": 0.01}),
    "markov": (lambda x: x.learner.markov, {"true": True, "false": False}),
    "policy": (lambda x: x.policy, {}),
    "compare": (lambda x: x.study.compare, {"[]": ()}),
    "positions": (
        lambda x: x.market.positions,
        {"7": (7,), '"7"': (7,), "[7]": (7,), "0.01": (0.01,), "-1": (-1,), "[-1, 7]": (-1, 7)},
    ),
}
VALUES = [
    *("7", '"7"', "[7]", "0.01", "-1", "[-1, 7]", "true", "false", "[]", "[[7]]", "[true]"),
    *("nan", "-inf", "1e999", '""', '"-h"', '["-h"]', "[{a = 7}]", "2024-01-31", "09:30:00"),
    json.dumps("a\n\x1b[2J"),
]


@settings(max_examples=80)
@given(st.sampled_from(list(VALID_VALUES)), st.sampled_from(VALUES))
def test_a_value_of_the_wrong_type_is_rejected(path, key, value):
    get_value, expected_values = VALID_VALUES[key]
    options = try_read_config(path, f"{key} = {value}")
    assert (options and get_value(options)) == expected_values.get(value)


@settings(max_examples=50)
@given(st.integers(0, len(CONFIG)), st.binary(max_size=3), st.booleans())
def test_corruption_does_not_change_earlier_keys(path, offset, inserted_bytes, truncate):
    content = CONFIG.encode()
    options = try_read_config(
        path, content[:offset] + inserted_bytes + (b"" if truncate else content[offset:])
    )
    assert options is None or offset <= len("seed = 3") or options.seed == 3
