import importlib.util
import os
import shutil

import pytest

REQUIRED = os.environ.get("MOELAB_TEST_BROWSER") == "1"
if not REQUIRED and not all(map(importlib.util.find_spec, ("playwright", "jupyterlab", "anywidget"))):
    collect_ignore_glob = ["test_*.py"]  # the dev extra has them


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    from tests.browser.lab import open_lab

    if not shutil.which("chromium"):
        (pytest.fail if REQUIRED else pytest.skip)("needs `chromium` on PATH")
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab
