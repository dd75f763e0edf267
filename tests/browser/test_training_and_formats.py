"""What is typed into the training and format widgets takes effect."""

from nbformat.v4 import new_code_cell
from playwright.sync_api import expect

from tests.browser.lab import move, read

CELLS = [
    "import torch, moelab\nfrom moelab import widgets",
    "run = moelab.RoutingTrace.from_counts(torch.arange(1, 41).view(10, 2, 2) ** 2, layers=[4, 7])",
    "(training := widgets.explore_training({'run': run}))",
    "(formats := widgets.explore_formats(torch.ones(1, 32)))",
]


def type_number(widget, number):
    image, box = widget.locator("img"), widget.locator(".widget-readout")
    before = image.get_attribute("src")
    box.fill(str(number))
    box.press("Enter")
    expect(image).not_to_have_attribute("src", before)


def test_each_input_reaches_the_picture(lab):
    notebook = read("11_training_a_router.ipynb")  # for its kernel's name
    notebook.cells = [new_code_cell(source) for source in CELLS]
    lab.run(notebook)
    training = lab.widget("explore_training(")
    type_number(training, 3)
    move(training, "layer")
    bars = "training.image.figure.axes[0].collections[0].get_paths()"
    heights = lab.evaluate(f"[round(float(bar.vertices[:, 1].max()), 3) for bar in {bars}]")
    assert heights == str([round(2 * n**2 / (13**2 + 14**2), 3) for n in (13, 14)])

    formats = lab.widget("explore_formats(")
    expect(formats.locator(".widget-readout")).not_to_have_attribute("contenteditable", "true")
    move(formats, "format")
    move(formats, "outlier")
    type_number(formats, 5)
    assert lab.evaluate("formats.packed.format, int(formats.packed.dequantize().argmax())") == "('mxfp4', 5)"
    assert not lab.errors()
    lab.stop_kernel()
