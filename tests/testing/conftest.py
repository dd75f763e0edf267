import pytest


@pytest.fixture(autouse=True)
def in_this_process(request, monkeypatch):
    """Many of these tests watch the calls that their function gets. test_crashes.py covers the children."""
    if request.path.name != "test_crashes.py":
        monkeypatch.setattr("moelab.testing.case.can_fork", lambda device, backward: False)
