"""What is typed or chosen in the sampling widgets takes effect."""

from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect

from tests.browser.lab import move

CELLS = [
    "import torch\nfrom moelab import widgets\nrow, texts = torch.tensor([0, -1, -2, -12.0]), list('abcd')",
    "(filters := widgets.explore_sampling(row, texts))",
    "(draft := widgets.explore_speculation(row, texts))",
    "(tail := widgets.explore_tail(row, texts))",
]


def control(widget, label):
    return widget.locator(".widget-inline-hbox", has=widget.page.get_by_text(label, exact=True))


def test_each_typed_number_and_each_menu_takes_effect(lab):
    notebook = new_notebook(cells=[new_code_cell(source) for source in CELLS])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    lab.run(notebook)
    for call, label, text, attribute in [
        ("explore_sampling", "temperature", "1.5", "filters.temperature"),
        ("explore_sampling", "top-p", "0.7", "filters.top_p"),
        ("explore_speculation", "draft's noise", "2.5", "draft.noise"),
        ("explore_speculation", "draft's temperature", "0.5", "draft.temperature"),
    ]:
        widget = lab.widget(call)
        before, box = (
            widget.locator("img").get_attribute("src"),
            control(widget, label).locator(".widget-readout"),
        )
        box.fill(text)
        box.press("Enter")
        expect(widget.locator("img")).not_to_have_attribute("src", before)
        assert lab.evaluate(f"round({attribute}.value, 6)") == text
    move(lab.widget("explore_sampling"), "top-k")

    tail = lab.widget("explore_tail")
    expect(tail).to_contain_text("gumbel_fp32 loses nothing")
    control(tail, "precision").locator("select").select_option("bf16")
    expect(tail.locator("table")).to_contain_text("'d'")
    assert not lab.errors()
    lab.stop_kernel()
