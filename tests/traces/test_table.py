import sys

import pytest

from moelab.traces.table import Columns


def test_a_long_table_loses_its_middle_only_in_print():
    table = Columns("Halves", {"n": list(range(100)), "half": [n / 2 for n in range(100)]})
    lines = repr(table).splitlines()
    assert lines[:3] == ["Halves", "  n    half", "  0   0.000"] and lines[-1] == " 99  49.500"
    assert len(lines) < 25 and "...     ..." in lines and len(table.to_dict()["n"]) == 100


def test_text_stays_text():
    page = Columns("<i>", {"<u>": ["<b>\u202e"]})._repr_html_()
    assert all(text in page for text in ("&lt;i&gt;", "&lt;u&gt;", r"&lt;b&gt;\u202e"))


def test_a_missing_pandas_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ModuleNotFoundError, match="'notebooks' extra"):
        Columns("", {"n": [1]}).to_pandas()
