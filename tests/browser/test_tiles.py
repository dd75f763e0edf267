"""The tiles widget in JupyterLab."""

from nbformat.v4 import new_code_cell, new_notebook

from tests.browser.lab import move

KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
SOURCE = "import moelab.widgets\n(tiles := moelab.widgets.explore_tiles(moelab.example_trace()))"


def test_each_menu_takes_effect_and_nothing_can_be_typed(lab):
    lab.run(new_notebook(cells=[new_code_cell(SOURCE)], metadata=KERNEL))
    widget = lab.widget("explore_tiles")
    for label in ("tokens", "layer", "skew", "tile height"):
        move(widget, label)
    assert not widget.locator("input:visible, .widget-readout:visible").count()
    assert "4,096 pairs" in lab.evaluate("tiles.image.figure.axes[0].get_title()")
    assert lab.evaluate("tiles.layer.value, tiles.skew.value, tiles.tile_rows.value") == "(13, 0, 16)"
    assert not lab.errors()
    lab.stop_kernel()
