import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.console.csv_export import escape_cell


@pytest.mark.parametrize("text", ["007", "1e5", "3-4", "4111111111111111", "-1", " =1", "'a"])
def test_formula_or_lossy_number_is_escaped(text):
    assert escape_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "7", "230425980", "acct-007", "0x1f", "a=b"])
def test_other_text_is_unchanged(text):
    assert escape_cell(text) == text


@given(st.text("=+-@;\t\r\n \"'a1", max_size=8))
def test_escaped_cell_contains_no_formula_under_any_delimiter(text):
    cells = re.split(r"[;\t\r\n]", escape_cell(text))
    assert not any(cell.lstrip(' "').startswith(tuple("=+-@")) for cell in cells)
