"""Times the explorer in JupyterLab and Chromium, on a million tokens: python -m benchmarks.explorer"""

import statistics
import tempfile
from pathlib import Path

from nbformat.v4 import new_code_cell

from tests.browser.lab import open_lab, read

SETUP = """import moelab, moelab.widgets, torch
T, L, K, E = 1_000_000, 58, 8, 256
ids = (torch.randint(E, (T, L, 1), dtype=torch.int16) + torch.arange(K, dtype=torch.int16) * 31).remainder_(E)
words = [f" word{n}" for n in range(50_000)]
trace = moelab.RoutingTrace(
    num_experts=E, layers=tuple(range(L)), ids=ids, weights=torch.rand(T, L, K),
    tokens=tuple(words[n] for n in (50_000 ** torch.rand(T) - 1).long().tolist()),
    text_ids=torch.arange(T) // 1000, labels=("prose", "code", "maths", "chat") * 250,
)"""
# Runs `act`, waits until `done` holds, and then for the frame that shows it.
TIMER = """async () => {{
    await new Promise((wake) => setTimeout(wake, 500)); // a reader's pause
    const $ = (selector) => document.querySelector(selector), start = performance.now();
    const choose = (name, index) => {{
        Object.assign($(`.explorer [aria-label=${{name}}]`), {{ selectedIndex: index }}).onchange();
    }};
    const search = (value) => Object.assign($("[type=search][aria-label=search]"), {{ value }})
        .dispatchEvent(new KeyboardEvent("keydown", {{ key: "Enter" }}));
    const hover = (node) => node.dispatchEvent(new MouseEvent("mousemove", {{ bubbles: true }}));
    {act};
    while (!({done})) await new Promise((wake) => setTimeout(wake, 2));
    await new Promise((wake) => requestAnimationFrame(() => setTimeout(wake)));
    return performance.now() - start;
}}"""
RUN = "jupyterapp.shell.currentWidget.content.activeCellIndex = 1;"
RUN += "jupyterapp.commands.execute('notebook:run-cell')"
JOBS = {  # with n from 0 to 4
    "open": ("$('.explorer')?.remove();" + RUN, "$('.token')"),
    "card, the first of its layer": ("choose('layer', {n}); choose('expert', 1)", "$('.card mark')"),
    "highlight an expert": ("choose('expert', {n} + 2)", "$('.visits')"),
    "hover a token": ("hover($('[data-at=\"{n}\"]'))", "!$('.moelab-tip').hidden"),
    "hover the map": ("hover($('.cells canvas'))", "!$('.moelab-tip').hidden"),
    "select a token": ("$('[data-at=\"1{n}\"]').click()", "$('.path .bar').innerText.includes('1{n}')"),
    "turn a page": ("$('[title=\"Next page\"]').click()", "$('.token')"),
    "jump to a far page": ("search('#{n}99999')", "$('.token')"),
}

if __name__ == "__main__":
    notebook = read("01_start_here.ipynb")
    notebook.cells = [new_code_cell(SETUP), new_code_cell("moelab.explore(trace)")]
    screen = {"viewport": {"width": 1366, "height": 768}}
    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), **screen) as lab:
        lab.run(notebook)
        lab.widget("explore(")
        for name, (act, done) in JOBS.items():
            times = [
                lab.page.evaluate(TIMER.format(act=act.format(n=n), done=done.format(n=n))) for n in range(5)
            ]
            print(f"{name}: median {statistics.median(times):,.0f} ms, slowest {max(times):,.0f} ms")
