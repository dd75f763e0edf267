"""Where a model's tokens went: the record, its file, and a real example."""

from moelab.traces.diff import diff
from moelab.traces.examples import example_drift, example_trace
from moelab.traces.files import load_trace
from moelab.traces.trace import RoutingTrace

__all__ = ["RoutingTrace", "diff", "example_drift", "example_trace", "load_trace"]
