import pytest

from cptrl.tables.csv_escape import escape_formula


@pytest.mark.parametrize("cell", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\n=1", "\tx", "\rx"])
def test_formula_prefix_is_escaped(cell):
    assert escape_formula(cell) == "'" + cell


@pytest.mark.parametrize("cell", ["", "BTC-USD", " 7", "a=b"])
def test_other_text_is_unchanged(cell):
    assert escape_formula(cell) == cell
