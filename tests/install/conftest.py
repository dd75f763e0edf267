"""New virtual environments that hold the built wheel, the packages that it declares, and nothing else."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the sdist, so that a file which either leaves out is missed."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "-d", folder, "-t"]
    subprocess.run([*build, "sdist"], cwd=ROOT, check=True)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
    subprocess.run([*build, "wheel"], cwd=next(folder.glob("moelab-*/")), check=True)
    return next(folder.glob("*.whl"))


class Install:
    """As on macOS, it has no Triton. The other packages are links to this environment's."""

    def __init__(self, folder, wheel, extra=""):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        shutil.unpack_archive(wheel, self.site, "zip")
        self._seen = {("triton", "")}
        self._link_needs(metadata.Distribution.at(next(self.site.glob("*.dist-info"))), extra)

    def _link_needs(self, package, extra):
        for need in map(Requirement, package.requires or ()):
            if need.marker and not need.marker.evaluate({"extra": extra}):
                continue
            for key in {(need.name, extra) for extra in ("", *need.extras)} - self._seen:
                self._seen.add(key)
                found = metadata.distribution(need.name)
                for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                    if not (self.site / name).is_symlink():
                        (self.site / name).symlink_to(found.locate_file(name))
                self._link_needs(found, key[1])

    def run(self, *arguments, cwd):
        """What Python printed. It must succeed."""
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        env |= {"OMP_NUM_THREADS": "1", "JUPYTER_DATA_DIR": str(self.site / "jupyter-data")}
        done = subprocess.run([self.python, *arguments], cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture
def bare(wheel, tmp_path_factory):
    return Install(tmp_path_factory.mktemp("bare"), wheel)


@pytest.fixture
def with_notebooks(wheel, tmp_path_factory):
    return Install(tmp_path_factory.mktemp("notebooks"), wheel, "notebooks")
