"""The routers' widget, coloured text, and a mistyped path."""

import re

from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect

from tests.browser.lab import read

SETUP = r"""
import moelab
from moelab import widgets
words = ["👩", "\u200d💻", " ", "👩\u200d💻", "می\u200cشد", "\ud800"]
text = moelab.RoutingTrace.from_ids([[[0]], [[1]]] * 3, 2, tokens=words)
routers = widgets.explore_routers(moelab.example_trace())
"""


def test_typed_numbers_take_effect_and_text_stays_whole(lab):
    cells = [SETUP, "widgets.color_text(text, 0)", "routers  # shown"]
    lab.run(new_notebook(cells=list(map(new_code_cell, cells)), metadata=read("02_routing.ipynb").metadata))
    expect(lab.page.locator("pre:has(span[title])")).to_have_text("👩\u200d💻 👩\u200d💻می\u200cشد\\ud800")

    widget = lab.widget("# shown")
    image = widget.locator("img")
    typed = {
        "token": ("token", 77),
        "top-k": ("top_k", 3),
        "groups kept": ("top_groups", 1),
        "bias": ("bias", 0.3),
    }
    for label, (name, value) in typed.items():
        before = image.get_attribute("src")
        control = widget.locator(".widget-slider", has=lab.page.get_by_text(label, exact=True))
        control.locator(".widget-readout").fill(str(value))
        control.locator(".widget-readout").press("Enter")
        expect(image).not_to_have_attribute("src", before)
        assert lab.evaluate(f"routers.{name}.value") == str(value)
    expect(widget).to_contain_text("Token 77 is")
    assert not lab.errors()
    lab.stop_kernel()


def test_a_mistyped_path_gives_one_line(lab):
    notebook = read("08_your_own_trace.ipynb")
    notebook.cells[1].source += "\nPATH = 'no_such_dump.npy'"
    lab.run(notebook)
    ((line,),) = lab.errors()
    assert re.fullmatch(r".*No such file.*no_such_dump.npy.*", line.strip())
    lab.stop_kernel()
