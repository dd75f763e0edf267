"""The workspace map in JupyterLab, under a pointer and a keyboard."""

import torch
from nbformat.v4 import new_code_cell, new_notebook

from moelab.layout import ROLES, WorkspaceLayout
from tests.browser.lab import expect

KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}


def test_controls_move_the_map_and_every_region_answers_with_no_kernel(lab):
    layout = WorkspaceLayout(ranks=16, max_tokens=8192, hidden=7168, top_k=8, dtype=torch.bfloat16)
    regions = layout.regions(512, activations=(3584, torch.uint8), scales=(448, torch.float8_e4m3fn))
    cell = new_code_cell("from moelab import widgets\nwidgets.explore_workspace()")
    lab.page.set_viewport_size({"width": 720, "height": 900})
    lab.run(new_notebook(cells=[cell], metadata=KERNEL))
    page = lab.page
    shown, tip = page.locator(".moelab-workspace"), page.locator(".moelab-tip")

    def expect_tip(name):
        region = regions[name]
        facts = [f"Offset {region.offset:,}", f"Size {region.nbytes:,} bytes", ROLES[name][1]]
        expect(tip).to_be_visible()
        expect(tip.locator("b")).to_contain_text(f"{name}: ")
        expect(tip.locator("div")).to_contain_text(facts)

    page.get_by_label("M, at most").select_option(label="8192")
    page.get_by_label("payload", exact=True).select_option(label="NVFP4")
    expect(shown.locator(".labels [data-region=scales]")).to_be_visible()
    for box, typed in zip(page.locator(".widget-readout:visible").all(), ["8", "16"], strict=True):
        box.fill(typed)  # top-k and ranks: no other number can be typed
        box.press("Enter")
    expect(shown.locator(".title")).to_contain_text(f"{layout.nbytes:,} bytes a rank")
    assert not lab.errors()
    lab.stop_kernel()

    labels = shown.locator(".labels > div")
    names = labels.evaluate_all("all => all.map(label => label.dataset.region)")
    assert sorted(names) == sorted(regions)
    labels.first.focus()
    for name in names:
        expect_tip(name)
        page.keyboard.press("Tab")
    for name in ("scales", "topk_send_indices", "epoch"):
        strip = shown.locator(".row", has=page.locator(f".labels [data-region={name}]"))
        strip.locator(f".bar [data-region={name}]").hover()
        expect_tip(name)
    shown.locator(".title").hover()
    expect(tip).to_be_hidden()

    assert shown.evaluate("map => map.scrollWidth <= map.clientWidth")
    assert labels.evaluate_all("all => all.every(label => label.scrollWidth <= label.clientWidth)")
    expect(shown).to_have_css("background-color", "rgb(255, 255, 255)")
    page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
    expect(shown).to_have_css("background-color", "rgb(17, 17, 17)")
