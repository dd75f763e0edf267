"""The notebooks as a reader meets them: in JupyterLab, in a browser, with a hand on a control."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.browser.lab import move, read


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(image.screenshot())).convert("L"), dtype=int)


@pytest.mark.parametrize(
    ("notebook", "call", "label"),
    [
        ("02_routing.ipynb", "explore_routers(", "layer"),
        ("04_gumbel_max.ipynb", "explore_tail(", "method"),
    ],
    ids=["routing", "gumbel"],
)
def test_a_control_changes_the_picture(lab, notebook, call, label):
    lab.run(read(notebook))
    assert not lab.errors()
    widget = lab.widget(call)
    image = widget.locator("img")
    before = pixels(image)
    image.evaluate("i => { i.seen = 0; new ResizeObserver(() => i.seen++).observe(i) }")

    move(widget, label)

    after = pixels(image)
    assert image.evaluate("i => i.seen") == 1  # it never collapsed or jumped while the new one loaded
    changed = (abs(after - before) > 32).mean()
    assert 0.001 < changed < 0.5 and after.std() > 10  # the data moved, in a picture that is still there
    assert not lab.errors()
    lab.stop_kernel()
