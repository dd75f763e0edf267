"""The traffic, placement and exchange widgets in JupyterLab, under a keyboard."""

from nbformat.v4 import new_code_cell, new_notebook

from tests.browser.lab import expect

KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
CELLS = [
    "import torch, moelab\nfrom moelab import parallel, widgets\ntrace = moelab.example_trace()",
    "traffic = widgets.explore_traffic(trace, hidden=7168)\ntraffic",
    "plan = widgets.explore_placement(trace)\nplan",
    "layer, x = moelab.MoE(8, 8, 4, 2), torch.randn(4, 8)\n"
    "widgets.explore_exchange(parallel.record_exchange(layer, x.split(2)))",
]


def type_into(widget, *numbers):
    for box, number in zip(widget.locator(".widget-readout:visible").all(), numbers, strict=True):
        box.fill(str(number))
        box.press("Enter")


def test_typed_numbers_take_effect(lab):
    lab.page.set_viewport_size({"width": 720, "height": 900})
    lab.run(new_notebook(cells=[*map(new_code_cell, CELLS)], metadata=KERNEL))

    traffic = lab.widget("explore_traffic(")
    traffic.get_by_label("tokens a rank").select_option(label="1")
    expect(traffic).to_contain_text("A tie, within 5% of 50 µs")
    type_into(traffic, 32)
    traffic.get_by_label("tokens a rank").select_option(label="512")
    expect(traffic).to_contain_text("DEP one_sided, DEP two_sided. Next is TEP allreduce")
    assert lab.evaluate("traffic.compared.traffics[0].tokens_per_rank == (512,) * 32") == "True"

    plan = lab.widget("explore_placement(")
    type_into(plan, 4, 2)
    expect(plan).to_contain_text("32 experts in 40 slots, 10 a rank")

    exchange = lab.widget("explore_exchange(")
    exchange.get_by_label("follow").select_option(index=3)
    exchange.get_by_role("button", name="Next").click()
    expect(exchange).to_contain_text("Token 3 takes slot")
    assert not lab.errors()
    lab.stop_kernel()
