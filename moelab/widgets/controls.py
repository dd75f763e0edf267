"""What the widgets have in common. A slider reports only when it is let go."""

import gc
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import ipywidgets
from matplotlib.figure import Figure

from moelab.host import on_host
from moelab.plots.style import DARK_STYLE
from moelab.traces import RoutingTrace
from moelab.widgets.figure import FigureImage


@on_host
class Panel(ipywidgets.VBox):
    """Rows of controls, then the picture `image`, with other widgets `above` and `below` it.

    A subclass gives `_draw`, and `_update` if more than the picture changes. Both run now and when a control
    moves, but not for the controls that they move themselves. For `keep_axes`, see `FigureImage`.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        on_host(cls)

    def __init__(
        self,
        rows: Sequence[Sequence[ipywidgets.Widget]],
        figsize: tuple[float, float],
        *,
        above: Sequence[ipywidgets.Widget] = (),
        below: Sequence[ipywidgets.Widget] = (),
        keep_axes: bool = False,
    ) -> None:
        self.image, self._busy = FigureImage(self._draw, figsize, keep_axes=keep_axes), False
        boxes = [ipywidgets.Box(row, layout={"flex_flow": "row wrap"}) for row in rows]
        style = ipywidgets.HTML(DARK_STYLE, layout={"display": "none"})
        super().__init__([*boxes, *above, self.image, *below, style])
        for control in itertools.chain(*rows):
            control.observe(self._refresh, "value")
        self._refresh()

    def _update(self) -> None:
        pass

    def _draw(self, figure: Figure) -> None:
        raise NotImplementedError

    def _refresh(self, _change: Any = None) -> None:
        if self._busy:
            return
        self._busy, collecting = True, gc.isenabled()
        gc.disable()  # a figure's many objects would set off a full pass, which doubles the wait
        try:
            self._update()
            self.image.redraw()
        finally:
            self._busy = False
            if collecting:
                gc.enable()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With the picture, for a reader who has no kernel."""
        return super()._repr_mimebundle_(**options) | {"image/png": bytes(self.image.value)}

    def __repr__(self) -> str:
        """What a reader with no kernel sees in the widget's place."""
        return "Run the notebook in JupyterLab to get the controls here."


def layer_slider(trace: RoutingTrace) -> ipywidgets.Dropdown:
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


def steps(description: str, options: Iterable[Any], value: Any) -> ipywidgets.Dropdown:
    """A menu of values, or of (label, value) pairs. A `SelectionSlider` ignores what is typed beside it."""
    return ipywidgets.Dropdown(options=list(options), value=value, description=description)
