"""Where a model's tokens went: the record, its file, and a real example."""

from moelab.traces.files import example_trace, load_trace
from moelab.traces.trace import RoutingTrace

__all__ = ["RoutingTrace", "example_trace", "load_trace"]
