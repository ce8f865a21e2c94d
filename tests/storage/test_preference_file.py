"""Any file gives either the preference that it states or a one-line error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cptrl
from cptrl import InputError, Preference, utility, weighting

FIELDS = {"aversion": "2", "knot": "0.5", "reference": "1", "unit": '"£"', "version": "1"}
TEMPLATE = (
    '{{"version": {version}, "reference": {reference}, "unit": {unit},'
    ' "utility": {{"kind": "Prospect", "gain_exponent": 1, "loss_exponent": 1,'
    ' "loss_aversion": {aversion}}},'
    ' "gain_weight": {{"kind": "Dual",'
    ' "weighting": {{"kind": "PiecewiseLinear", "knots": [[0.5, {knot}]]}}}}}}'
)
VALID_TEXT = TEMPLATE.format(**FIELDS)
INVALID_VALUES = [
    *("NaN", "Infinity", "-Infinity", "1e999", "9" * 400, "9" * 5000, "true", "false", '"0.5"'),
    *("null", "[]", "[0.5, 0.5]", "[[0.5], []]", "{}", '{"kind": "Linear"}', '"\\u001b[2J\\n"'),
    *("[" * 80 + "0.5" + "]" * 80, "[" * 100_000, "0,5", "", "'a'"),
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("preferences") / "mine.json"


def try_read_preference(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    try:
        return cptrl.read_preference(path)
    except InputError as error:
        message = str(error)
    assert message.isprintable()
    assert path.name in message
    return None


def has_expected_value(preference):
    """From 1, outcomes of 0 and 5 are a doubled loss of 1 and a gain of 4."""
    return preference.value([0, 5]).item() == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_common_encodings_are_read(path, encoding):
    preference = try_read_preference(path, VALID_TEXT.replace(" ", "\r\n").encode(encoding))
    assert has_expected_value(preference)
    assert preference.unit == "£"


@settings(max_examples=50)
@given(st.floats(1e-300, 1e300), st.floats(-1e300, 1e300), st.text(min_size=1))
def test_a_preference_round_trips_exactly(path, exponent, reference, unit):
    written = Preference(
        utility.Prospect([[exponent], [1]]), weighting.Wang(reference), None, reference, unit=unit
    )
    cptrl.write_preference(written, path)
    assert repr(cptrl.read_preference(path)) == repr(written)
    path.write_text(json.dumps(json.loads(path.read_bytes()), ensure_ascii=False), "utf-8")
    assert cptrl.read_preference(path).unit == unit


@settings(max_examples=120)
@given(st.sampled_from(list(FIELDS)), st.sampled_from(INVALID_VALUES))
def test_a_value_of_the_wrong_type_is_rejected(path, field, invalid_value):
    preference = try_read_preference(path, TEMPLATE.format(**FIELDS | {field: invalid_value}))
    if field == "unit" and invalid_value.startswith(('"', "null")):
        assert has_expected_value(preference)
    else:
        assert preference is None


@settings(max_examples=200)
@given(
    st.recursive(
        st.sampled_from([None, True, -1, 0.5, "Dual", "Step", "Linear", "PiecewiseLinear", "\n"]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from(["kind", "weighting", "level", "knots", "custom", "self", "\n"]),
                inner,
            )
        ),
    ),
    st.sampled_from(["utility", "loss_weight", "reference", "valuation", "version"]),
)
def test_any_nesting_gives_a_valid_preference_or_an_error(path, value, key):
    preference = try_read_preference(path, json.dumps({key: value}))
    assert preference is None or preference.value([-3, 3]).abs().max() <= 4


@settings(max_examples=50)
@given(st.integers(0, len(VALID_TEXT) - 1), st.binary(max_size=4).filter(lambda x: b"}" not in x))
def test_a_truncated_file_is_rejected(path, offset, invalid_value):
    assert try_read_preference(path, VALID_TEXT.encode()[:offset] + invalid_value) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"reference": 0, "reference": 1}', "'reference' is a duplicate key"),
        ('{"utility": "Prospect"}', "utility must be a JSON object"),
        ('{"utility": {"kind": "Entropic", "k": 2}}', "one of kind, risk_aversion, .* 'k'"),
        ('{"loss_weight": {"kind": "Step"}}', "Step is missing .*'level'"),
        pytest.param(" " * 10_000_001, "over 10 MB", id="large"),
    ],
)
def test_an_invalid_file_names_the_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        cptrl.read_preference(path)


@pytest.mark.parametrize(
    "name", [".", "", "a\0", VALID_TEXT * 2, "cvar:", "cvar:nan", "entropic:inf"]
)
def test_an_unknown_name_is_rejected(name):
    with pytest.raises(InputError):
        cptrl.read_preference(name)
