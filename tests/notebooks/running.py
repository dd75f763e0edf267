"""Running a notebook in this process, as a reader would who has edited its settings."""

import ast
import contextlib
import io
import json
import linecache
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("moelab.widgets")
pyplot = pytest.importorskip("matplotlib.pyplot")

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@dataclass
class Run:
    """`run["name"]` is a variable of the notebook, and `outputs` has each code cell's text."""

    cells: list[str]
    scope: dict = field(default_factory=lambda: {"__name__": "__main__"})
    outputs: list[str] = field(default_factory=list)

    def __getitem__(self, name):
        return self.scope[name]

    @property
    def text(self):
        return "".join(self.outputs)

    @property
    def answer(self):
        return self.outputs[-1]

    def execute(self, source):
        """A cell's text. Figures and widgets are made but not painted, and a warning is an error."""
        name = f"<cell {hash(source)}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # for Triton
        body = ast.parse(source).body
        last = body.pop() if body and isinstance(body[-1], ast.Expr) else None
        with (
            contextlib.redirect_stdout(io.StringIO()) as text,
            warnings.catch_warnings(action="error", category=UserWarning),
            mock.patch("matplotlib.figure.Figure.savefig"),
        ):
            try:
                exec(compile(ast.Module(body, []), name, "exec"), self.scope)
                value = last and eval(compile(ast.Expression(last.value), name, "eval"), self.scope)
            finally:
                pyplot.close("all")
            if value is not None:
                print(getattr(value, "data", None) if hasattr(value, "_repr_markdown_") else repr(value))
        return text.getvalue()

    def assert_cells_can_be_run_again(self, noisy=()):
        """After Run All, from the last cell back to the second. Cells with a text in `noisy` may vary."""
        for source, before in reversed(list(zip(self.cells, self.outputs, strict=True))[1:]):
            assert self.execute(source) == before or any(text in source for text in noisy), source


def run(number, edit="", **settings):
    """Run notebook `number`. Its first code cell is followed by `settings`, and by the source `edit`."""
    (path,) = NOTEBOOKS.glob(f"{number:02}_*.ipynb")
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    done = Run(["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"])
    done.outputs.append(done.execute(done.cells[0]))
    assert settings.keys() <= done.scope.keys(), "not a setting of this notebook"
    done.scope.update(settings)
    done.execute(edit)
    done.outputs += map(done.execute, done.cells[1:])
    return done
