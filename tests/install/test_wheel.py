import json
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def files_in(folder):
    names = (path.relative_to(ROOT) for path in (ROOT / folder).rglob("*") if path.is_file())
    return {
        name.as_posix() for name in names if not any(p[0] == "." or p == "__pycache__" for p in name.parts)
    }


def test_it_holds_the_package_the_notebooks_and_the_manual_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    notebooks = {name for name in files_in("notebooks") if name.endswith(".ipynb")}  # not what they save
    manual = {f"moelab/manual/{name}" for name in notebooks | files_in("docs")}
    assert names == files_in("moelab") | manual


def test_with_no_extra_the_package_works_and_the_rest_says_what_to_install(bare, tmp_path):
    assert "H100" in bare.run(Path(__file__).with_name("tour.py"), cwd=tmp_path)


def test_a_copied_notebook_runs_without_triton_and_transformers(with_notebooks, tmp_path):
    assert "pip install" not in with_notebooks.run("-m", "moelab", "notebooks", cwd=tmp_path)
    folder = tmp_path / "moelab-notebooks"
    assert (folder / "docs" / "traces.md").is_file()
    notebook = folder / "notebooks" / "01_start_here.ipynb"
    ran = with_notebooks.run(
        "-m", "nbconvert", "--execute", "--to=notebook", "--stdout", notebook, cwd=tmp_path
    )
    outputs = [output for cell in json.loads(ran)["cells"] for output in cell.get("outputs", ())]
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert {"image/png", "application/vnd.jupyter.widget-view+json"} <= shown
