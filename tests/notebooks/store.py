"""Run notebooks and store their outputs: python -m tests.notebooks.store [NUMBER ...]"""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"


def store(path):
    notebook = nbformat.read(path, as_version=4)
    options = dict(record_timing=False, store_widget_state=False, coalesce_streams=True)
    NotebookClient(notebook, resources={"metadata": {"path": path.parent}}, **options).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # A widget cannot be shown before the notebook has run, so only its picture is kept.
            data = output.get("data", {})
            if data.pop(WIDGET, None) or "image/png" in data:
                data.pop("text/html", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # as `make test` runs them; another count rounds sums differently
    for pattern in [f"{int(number):02}_*" for number in sys.argv[1:]] or ["*"]:
        for path in sorted(NOTEBOOKS.glob(f"{pattern}.ipynb")):
            store(path)
            print(f"{path.name}: {path.stat().st_size:,} bytes")
