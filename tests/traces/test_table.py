from moelab.traces.table import Columns


def test_a_long_table_loses_its_middle_only_in_print():
    table = Columns("Halves", {"n": list(range(100)), "half": [n / 2 for n in range(100)]})
    lines = repr(table).splitlines()
    cells = [line.split() for line in lines]
    assert cells[:3] == [["Halves"], ["n", "half"], ["0", "0.000"]] and cells[-1] == ["99", "49.500"]
    assert len(lines) < 30 and ["..", "..."] in cells and len(table.to_dict()["n"]) == 100


def test_text_stays_text():
    page = Columns("<i>", {"<u>": ["<b>"]})._repr_html_()
    assert all(text in page for text in ("&lt;i&gt;", "&lt;u&gt;", "&lt;b&gt;"))


def test_an_empty_table_prints_only_its_title():
    assert repr(Columns("Flips: 0", {"token": []})) == "Flips: 0"
