"""The explorer in Chromium: in JupyterLab, in an exported notebook, and from a file with no network."""

import base64
import subprocess
import sys

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell

import moelab
from moelab import RoutingTrace
from tests.browser.lab import expect, read

TRACE = moelab.example_trace()
NASTY = ["</script>", '<img src=x onerror="window.hacked=1">', "\"'&amp;", "\u202e\0\ud800", "می\u200cروم"]
SHOWN = [*NASTY[:3], r"\u202e\x00\ud800", NASTY[4]]
NASTY_TRACE = f"""moelab.RoutingTrace.from_ids(
    [[[0]]] * 10 + [[[1]]] * 5, 2, tokens={NASTY!a} * 2 + ["a"] * 5,
    text_ids=[0] * 10 + [1] * 5, labels={NASTY[:2]!a}
)"""


@pytest.fixture
def report(lab, tmp_path):
    """Opens a trace's report, and fails on any request or error."""
    context, trouble = lab.page.context.browser.new_context(offline=True), []
    page = context.new_page()
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request))

    def open_report(trace, **options):
        moelab.save_report(trace, tmp_path / "report.html", **options)
        page.goto((tmp_path / "report.html").as_uri())
        return page.locator(".explorer")

    yield open_report
    context.close()
    assert not trouble


def in_lab(lab, *cells):
    notebook = read("01_start_here.ipynb")
    notebook.cells = [new_code_cell(cell) for cell in cells]
    lab.run(notebook)
    return lab.widget("explore(").locator(".explorer")


def cell(explorer, row, column, rows=24, columns=32):
    canvas = explorer.locator(".map .cells canvas")
    expect(explorer.locator(".marks .row")).to_be_attached()
    box = canvas.bounding_box()
    return canvas, {"x": (column + 0.5) / columns * box["width"], "y": (row + 0.5) / rows * box["height"]}


def use(explorer):
    """Ends with token 201, layer 6 and expert 8 selected."""
    tip, counts = explorer.get_by_role("tooltip"), TRACE.counts()
    canvas, position = cell(explorer, 5, 8)
    canvas.hover(position=position)
    share = f"{100 * counts[5, 8] / (672 * 8):.3g}%"
    expect(tip).to_contain_text(f"Layer 5, expert 8{counts[5, 8]} tokens: {share}")
    canvas.click(position=position)
    expect(explorer.locator(".card")).to_contain_text(f"rank {1 + (counts[5] > counts[5, 8]).sum()} of 32")
    expect(explorer.locator(".card mark")).to_have_count(5)
    visits = int((TRACE.ids[:200, 5] == 8).sum())
    expect(explorer.locator(".visits")).to_have_count(visits)
    expect(explorer.locator(".recedes")).to_have_count(200 - visits)

    explorer.locator(".token").nth(20).hover()
    expect(tip.locator(".chip")).to_have_text([str(e) for e in TRACE.ids[20, 5].tolist()])
    explorer.locator(".token").nth(20).click()
    expect(explorer.locator(".path .chip")).to_have_text([str(e) for e in TRACE.ids[20].flatten().tolist()])
    expect(explorer.locator("tr.picked td").last).to_have_text(f"{TRACE.margins()[20, 5]:.4g}")

    search = explorer.get_by_label("search")
    search.fill("".join(TRACE.tokens[470:478]).upper().replace("\n", ""))
    search.press("Enter")
    expect(explorer.locator(".path .bar")).to_contain_text("Token 470")
    explorer.get_by_label("Previous page").click()
    expect(explorer.locator(".path .bar")).to_contain_text("Token 200")
    explorer.locator(".token").first.click()
    for key in ("d", "d", "ArrowRight", "ArrowDown"):  # JupyterLab's "d d" would delete the cell
        explorer.page.keyboard.press(key)
    expect(explorer.locator(".path .bar")).to_contain_text("Token 201")
    expect(explorer.locator("tr.picked th")).to_have_text("6")
    for view, says in (("balance", "imbalance ratio"), ("specialisation", "bits about"), ("tokens", "Token")):
        explorer.get_by_label("view").select_option(view)
        expect(explorer).to_contain_text(says, use_inner_text=True)


def assert_text_stays_text(explorer):
    expect(explorer.locator(".token")).to_have_count(15)
    assert explorer.locator(".token").all_text_contents()[:5] == SHOWN
    explorer.get_by_label("expert", exact=True).select_option("0")
    expect(explorer.locator(".card bdi.word")).to_have_count(5)
    explorer.locator(".token").nth(1).hover()
    expect(explorer.get_by_role("tooltip")).to_contain_text(NASTY[1])
    explorer.locator(".token").nth(1).click()
    explorer.get_by_label("view").select_option("specialisation")
    expect(explorer.locator(".statistics .left bdi")).to_have_text(NASTY[:2])
    assert not explorer.locator("img, script").count() and explorer.page.evaluate("window.hacked") is None


def test_a_report(report):
    use(report(TRACE))
    assert_text_stays_text(report(eval(NASTY_TRACE)))


def test_in_jupyterlab(lab):
    lab.page.set_viewport_size({"width": 1366, "height": 768})
    explorer = in_lab(lab, "import moelab\ntrace = moelab.example_trace()", "e = moelab.explore(trace); e")
    for panel in explorer.locator("section").all():
        expect(panel).to_be_in_viewport(ratio=0.99)  # scrolling is rounded to whole pixels
    use(explorer)
    assert lab.evaluate("e.token.value, e.layer.value, e.expert.value") == "(201, 6, 8)"
    lab.evaluate("e.layer.value, e.text.value = 3, 'code'")
    expect(explorer.locator(".card .bar")).to_contain_text("Layer 3, expert 8")
    expect(explorer.locator(".label")).to_have_text("code")

    lab.page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
    expect(explorer).to_have_css("background-color", "rgb(17, 17, 17)")
    lab.page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Light'})")
    expect(explorer).to_have_css("background-color", "rgb(255, 255, 255)")
    lab.page.set_viewport_size({"width": 720, "height": 768})
    assert explorer.evaluate("root => root.scrollWidth <= root.clientWidth")
    lab.page.set_viewport_size({"width": 1280, "height": 1100})
    lab.stop_kernel()

    assert_text_stays_text(in_lab(lab, f"import moelab\nmoelab.explore({NASTY_TRACE})"))
    assert not lab.errors()
    lab.stop_kernel()


def test_an_exported_notebook_has_an_explorer(report, tmp_path):
    page, notebook = report(RoutingTrace.from_ids([[[0]]], 1)).page, read("01_start_here.ipynb")
    bundle, _ = moelab.explore(TRACE)._repr_mimebundle_()
    bundle["image/png"] = base64.b64encode(bundle["image/png"]).decode()  # as a kernel sends it
    notebook.cells = [new_code_cell("", outputs=[nbformat.v4.new_output("display_data", bundle)])]
    nbformat.write(notebook, tmp_path / "a.ipynb")
    subprocess.run(
        [sys.executable, "-m", "nbconvert", "--to=html", "--template=basic", tmp_path / "a.ipynb"], check=True
    )
    page.goto((tmp_path / "a.html").as_uri())
    frame = page.frame_locator("iframe")
    frame.get_by_label("expert", exact=True).select_option("13")
    expect(frame.locator(".card mark")).to_have_count(5)


def test_two_traces(report):
    first = TRACE.select(layers=[2, 3, 4])
    ids, gone = first.ids.clone(), int(first.ids[450, 1, 0])
    ids[450, 1, 0] = came = next(e for e in range(32) if e not in ids[450, 1])
    ids[30, 2] = (ids[30, 2] + 1) % 32
    explorer = report(first, other=RoutingTrace.from_ids(ids, 32, layers=[2, 3, 4]))
    expect(explorer.locator(".flips")).to_have_text(TRACE.tokens[450])
    expect(explorer.locator(".path .swapped .chip")).to_have_text([str(gone), str(came)])
    expect(explorer.locator(".path")).to_contain_text("first flips in layer 3")
    explorer.get_by_label("Previous flip").click()
    expect(explorer.locator(".path")).to_contain_text("first flips in layer 4")
    expect(explorer.locator("tr.picked th")).to_have_text("4")


def test_a_large_map_of_counts_scrolls_and_sorts(report):
    counts = torch.full((1, 94, 512), 10)
    counts[0, 90, 500] = 99
    explorer = report(RoutingTrace.from_counts(counts))
    expect(explorer).to_contain_text("Only counts were recorded")
    explorer.locator(".card .link").first.click()
    expect(explorer.locator(".marks .picked")).to_be_in_viewport()
    assert explorer.locator(".marks .picked").bounding_box()["width"] >= 5.9
    explorer.get_by_label("sort").check()
    canvas, position = cell(explorer, 90, 1, 94, 512)
    explorer.locator(".heat").evaluate("heat => heat.scrollLeft = 0")
    canvas.click(position=position)
    expect(explorer.locator(".card")).to_contain_text("Layer 90, expert 0")
    expect(explorer.locator(".card")).to_contain_text("rank 2 of 512, tied with 510 others")


@pytest.mark.parametrize(
    ("trace", "says"),
    [
        (RoutingTrace.from_ids(torch.zeros(0, 2, 1).long(), 2), "There are no tokens"),
        (RoutingTrace.from_ids([[[0]]], 1), "no logits"),
        (
            RoutingTrace.from_ids([[[-1]]], 2, logits=[[[torch.nan, 0.0]]], weights=[[[torch.nan]]]),
            "no expert",
        ),
        (RoutingTrace.from_ids([[[1]]], 2, logits=[[[1.0, 0.0]]]), "does not choose by logits alone"),
    ],
)
def test_sparse_traces_show_what_they_have(report, trace, says):
    explorer = report(trace)
    explorer.get_by_label("expert", exact=True).select_option("0")
    expect(explorer.locator(".card")).to_contain_text("rank")
    expect(explorer).to_contain_text(says)
