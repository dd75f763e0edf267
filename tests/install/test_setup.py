"""The files that set a user up agree with each other, and give no advice that could fetch another package."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import yaml

from moelab.extras import EXTRAS

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_the_advice_lists_each_extra_s_packages():
    declared = {name: needs for name, needs in PROJECT["optional-dependencies"].items() if name != "dev"}
    assert {name: shlex.split(needs) for name, needs in EXTRAS.items()} == declared


def test_nothing_asks_pip_for_moelab_by_name():
    """It is not on PyPI. `moelab[extra] @ URL` is safe, since pip then looks nowhere else."""
    by_name = re.compile(r"""install[^\n`]* \\?['"]?moelab(?![\w./-])(?!(\[[\w,]+\])? @ )""")
    assert by_name.search("pip install -U 'moelab[notebooks]'") and by_name.search("pip install moelab")
    patterns = ("README.md", "docs/**/*.md", "notebooks/*.ipynb", "moelab/**/*.py")
    files = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert not [path for path in files if by_name.search(path.read_text(encoding="utf-8"))]


def test_conda_and_make_install_the_same_torch():
    pinned = re.search(r"TORCH \?= (\S+)", (ROOT / "Makefile").read_text(encoding="utf-8"))[1]
    environment = yaml.safe_load((ROOT / "environment.yml").read_text(encoding="utf-8"))
    assert pinned in environment["dependencies"][-1]["pip"]


def test_make_refuses_an_old_python_before_it_makes_anything(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    old = tmp_path / "old.py"  # it answers `-c` as Python 3.10 would, and fails on anything else
    old.write_text("import sys; sys.version_info = (3, 10); exec(sys.argv[2])")
    make = ["make", "lab", f"PYTHON={sys.executable} {old}"]
    done = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True)
    oldest = PROJECT["requires-python"].removeprefix(">=")
    assert done.returncode and f"needs Python {oldest} or later" in done.stderr
    assert not (tmp_path / ".venv").exists()
