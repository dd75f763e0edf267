"""Remake the README's screenshot of the routing explorer: python -m tests.browser.readme_picture"""

import io
import tempfile
from pathlib import Path

from nbformat.v4 import new_code_cell
from PIL import Image, ImageOps

from tests.browser.lab import NOTEBOOKS, open_lab, read

PICTURE = NOTEBOOKS.parent / "docs/images/explorer.png"
CELL = """import moelab
explorer = moelab.explore(moelab.example_trace())
explorer.layer.value, explorer.expert.value, explorer.token.value = 12, 10, 470
explorer"""

if __name__ == "__main__":
    notebook = read("01_start_here.ipynb")
    notebook.cells = [new_code_cell(CELL)]
    screen = {"viewport": {"width": 1230, "height": 1100}, "device_scale_factor": 1.2}
    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), **screen) as lab:
        lab.run(notebook)
        widget = lab.widget("explore(")
        widget.locator(".card mark").first.wait_for()
        shot = Image.open(io.BytesIO(widget.screenshot()))
    shot = ImageOps.expand(shot.convert("RGB"), 16, "white")
    shot.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(PICTURE, optimize=True)  # to stay small
    print(f"{PICTURE}: {PICTURE.stat().st_size:,} bytes")
