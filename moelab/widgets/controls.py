"""What the widgets have in common. A slider reports only when it is let go."""

import gc
import os
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets

from moelab.traces import RoutingTrace, load_trace

TraceOrPath = RoutingTrace | str | os.PathLike[str]


class Panel(ipywidgets.VBox):
    def __repr__(self) -> str:
        """What a reader with no kernel sees in the widget's place."""
        return "Run the notebook in JupyterLab to get the controls here."


def open_trace(trace_or_path: TraceOrPath) -> RoutingTrace:
    if isinstance(trace_or_path, RoutingTrace):
        return trace_or_path
    if isinstance(trace_or_path, str | os.PathLike):
        return load_trace(trace_or_path)
    raise TypeError(f"trace_or_path must be a RoutingTrace or a path, got {type(trace_or_path).__name__}")


def layer_slider(trace: RoutingTrace) -> ipywidgets.SelectionSlider:
    """Over the model's own layer numbers, starting in the middle."""
    return steps("layer", trace.layers, trace.layers[len(trace.layers) // 2])


def slider(description: str, low: int, high: int, value: int = 0) -> ipywidgets.IntSlider:
    return ipywidgets.IntSlider(value, low, high, description=description, continuous_update=False)


def float_slider(
    description: str, low: float, high: float, step: float, value: float
) -> ipywidgets.FloatSlider:
    return ipywidgets.FloatSlider(
        value, min=low, max=high, step=step, description=description, continuous_update=False
    )


def steps(description: str, options: Iterable[Any], value: Any) -> ipywidgets.SelectionSlider:
    """A slider over values, or over (label, value) pairs."""
    return ipywidgets.SelectionSlider(
        options=list(options), value=value, description=description, continuous_update=False
    )


def row(children: Iterable[ipywidgets.Widget]) -> ipywidgets.Box:
    return ipywidgets.Box(list(children), layout=ipywidgets.Layout(flex_flow="row wrap"))


def connect(controls: Iterable[ipywidgets.Widget], update: Callable[[], None]) -> None:
    """Call `update` now and when a control moves, but not for the controls that it moves itself."""
    busy = False

    def on_change(_change: Any = None) -> None:
        nonlocal busy
        if not busy:
            busy, collecting = True, gc.isenabled()
            gc.disable()  # a figure's many objects would set off a full pass, which doubles the wait
            try:
                update()
            finally:
                busy = False
                if collecting:
                    gc.enable()

    for control in controls:
        control.observe(on_change, "value")
    on_change()
