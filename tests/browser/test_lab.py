"""The notebooks as a reader meets them: in JupyterLab, in a browser, with a hand on a control."""

import io
import os
import shutil

import numpy as np
import pytest

REQUIRED = os.environ.get("MOELAB_TEST_BROWSER") == "1"
if not REQUIRED:
    pytest.importorskip("tests.browser.lab", reason="needs playwright and JupyterLab, from the dev extra")

from PIL import Image  # noqa: E402

from tests.browser.lab import move, open_lab, read  # noqa: E402


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if not shutil.which("chromium"):
        (pytest.fail if REQUIRED else pytest.skip)("needs `chromium` on PATH")
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(image.screenshot())).convert("L"), dtype=int)


@pytest.mark.parametrize(
    ("notebook", "call", "label"),
    [
        ("02_routing.ipynb", "moelab.explore(", "layer"),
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
