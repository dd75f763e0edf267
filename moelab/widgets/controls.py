"""What the widgets that show a trace have in common."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets

from moelab.traces import RoutingTrace, load_trace

TraceOrPath = RoutingTrace | str | os.PathLike[str]


def open_trace(trace_or_path: TraceOrPath) -> RoutingTrace:
    if isinstance(trace_or_path, RoutingTrace):
        return trace_or_path
    if isinstance(trace_or_path, str | os.PathLike):
        return load_trace(trace_or_path)
    raise TypeError(f"trace_or_path must be a RoutingTrace or a path, got {type(trace_or_path).__name__}")


def layer_slider(trace: RoutingTrace) -> ipywidgets.SelectionSlider:
    """Over the model's own layer numbers, starting in the middle."""
    middle = len(trace.layers) // 2
    return ipywidgets.SelectionSlider(
        options=trace.layers, index=middle, description="layer", continuous_update=False
    )


def slider(description: str, low: int, high: int, value: int = 0) -> ipywidgets.IntSlider:
    return ipywidgets.IntSlider(value, low, high, description=description, continuous_update=False)


def row(children: Iterable[ipywidgets.Widget]) -> ipywidgets.Box:
    return ipywidgets.Box(list(children), layout=ipywidgets.Layout(flex_flow="row wrap"))


def connect(controls: Iterable[ipywidgets.Widget], update: Callable[[], None]) -> None:
    """Call `update` now and when a control moves, but not for the controls that it moves itself."""
    busy = False

    def on_change(_change: Any = None) -> None:
        nonlocal busy
        if not busy:
            busy = True
            try:
                update()
            finally:
                busy = False

    for control in controls:
        control.observe(on_change, "value")
    on_change()
