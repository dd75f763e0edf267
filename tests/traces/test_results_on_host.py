"""tests/test_default_device.py calls each public name. This reads the members of what they return."""

import inspect

import pytest
import torch

import moelab
from moelab import stats
from tests.traces.test_joining import full

MAKERS = {name: getattr(stats, name) for name in stats.__all__} | {
    "trace": lambda trace: trace,
    "diff": lambda trace: moelab.diff(trace, trace.select(layers=[7, 8])),
    "plan": lambda trace: moelab.plan_placement(trace, ranks=2, slots=6),
}


def members(result):
    """Each attribute, and the result of each method that needs no argument, as text."""
    found = {"repr": result}
    for name in (name for name in dir(result) if not name.startswith("_")):
        if not callable(value := getattr(result, name)):
            found[name] = value
        elif name != "select" and all(
            each.default is not each.empty for each in inspect.signature(value).parameters.values()
        ):
            found[name] = value()
    return {name: repr(value.tolist() if torch.is_tensor(value) else value) for name, value in found.items()}


@pytest.mark.parametrize("name", MAKERS)
def test_a_default_device_changes_no_member(name):
    trace = full()
    with torch.device("meta"):
        found = members(MAKERS[name](trace))
    assert found == members(MAKERS[name](trace))
