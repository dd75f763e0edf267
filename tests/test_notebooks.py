"""The notebooks as they are stored: one numbered course, which can be read without a kernel."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1].resolve()
COURSE = sorted(ROOT.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", COURSE, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == kind]


def prose(path):
    return ["".join(cell["source"]) for cell in cells(path, "markdown")]


def title(path):
    return prose(path)[0].splitlines()[0].removeprefix("# ")


def anchors(path):
    """As JupyterLab makes them for a notebook, and GitHub for a page."""
    text = path.read_text("utf-8") if path.suffix == ".md" else "\n".join(prose(path))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    if path.suffix == ".md":
        headings = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
    return [heading.replace(" ", "-") for heading in headings]


def test_the_course_is_numbered_from_one_and_the_first_notebook_maps_it():
    assert COURSE and [title(path).split(". ")[0] for path in COURSE] == [
        str(int(p.name[:2])) for p in COURSE
    ]
    assert [int(path.name[:2]) for path in COURSE] == list(range(1, len(COURSE) + 1))
    (table,) = (text for text in prose(COURSE[0]) if text.startswith("## The course"))
    assert re.findall(r"\[(.*?)\]\((.*?)\)", table) == [(title(path), path.name) for path in COURSE[1:]]


@each_notebook
def test_it_has_a_stored_figure_and_no_stored_error(path):
    outputs = [output for cell in cells(path, "code") for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if "ename" in output or output.get("name") == "stderr"]


@each_notebook
def test_no_reader_sees_an_assert_a_raw_tensor_or_a_dead_widget(path):
    for cell in cells(path, "code"):
        assert not re.search(r"\bassert", "".join(cell["source"]))
        for output in cell["outputs"]:
            data = output.get("data", {})
            assert not any("widget" in kind for kind in data)
            assert "tensor(" not in "".join(output.get("text", data.get("text/plain", "")))


@each_notebook
def test_it_opens_and_ends_with_links_to_its_neighbours(path):
    place = COURSE.index(path)
    links = [f"[← {title(before)}]({before.name})" for before in COURSE[:place][-1:]]
    links += [f"[Course map]({COURSE[0].name}#The-course)"]
    links += [f"[{title(after)} →]({after.name})" for after in COURSE[place + 1 :][:1]]
    first, *_, last = (text.splitlines() for text in prose(path))
    assert first[2] == last[-1] == " · ".join(links)
    assert last[0] == "## In short"


@each_notebook
def test_its_links_lead_to_what_a_wheel_has_too(path):
    for link in re.findall(r"\]\((?!https:)(.*?)\)", "\n".join(prose(path))):
        name, _, anchor = link.partition("#")
        target = (path.parent / name).resolve() if name else path
        assert target.is_file() and target.parent in (ROOT / "notebooks", ROOT / "docs"), link
        assert not anchor or anchor in anchors(target), link
