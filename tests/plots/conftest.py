import io

import pytest


@pytest.fixture
def ax():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    yield figure.add_subplot()
    figure.savefig(io.BytesIO())  # some faults show only when a figure is drawn
