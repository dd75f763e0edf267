"""The kernels' tiles on a trace's routing, with controls."""

import ipywidgets
import torch
from matplotlib.figure import Figure

from moelab.experts import tile_schedule
from moelab.kernels.device import H100, cdiv
from moelab.kernels.experts.tiles import Shape, inference_tiling
from moelab.plots.schedule import plot_schedule
from moelab.routing import Routing
from moelab.traces import RoutingTrace
from moelab.traces.files import TraceOrPath, open_trace
from moelab.traces.integers import as_int
from moelab.traces.trace import ids_of
from moelab.widgets.controls import Panel, layer_slider, steps

MAX_PAIRS = 65_536
TILE_ROWS = (16, 32, 64, 128)


def explore_tiles(trace_or_path: TraceOrPath, *, hidden: int = 1024, width: int = 512) -> ipywidgets.Widget:
    """The tile schedule of a trace's first tokens, with controls for their number, the layer and the tile.

    `hidden` and `width` are the model's H and I, from which the kernels choose their tile. The defaults are
    those of `example_trace()`. The slider stops at 65,536 (token, expert) pairs. The controls are its
    `tokens`, `layer` and `tile_rows` attributes.
    """
    trace = open_trace(trace_or_path)
    ids = ids_of(trace)
    ids = ids[: MAX_PAIRS // ids.shape[2]]
    return TileExplorer(trace, ids, as_int("hidden", hidden), as_int("width", width))


class TileExplorer(Panel):
    def __init__(self, trace: RoutingTrace, ids: torch.Tensor, hidden: int, width: int) -> None:
        self._ids, self._experts, self._hidden, self._width = ids, trace.num_experts, hidden, width
        counts = sorted({len(ids), *(2**power for power in range(len(ids).bit_length()))})
        self.tokens, self.layer = steps("tokens", counts, min(256, len(ids))), layer_slider(trace)
        heights = [("the H100's choice", 0), *((f"{rows} rows", rows) for rows in TILE_ROWS)]
        self.tile_rows = ipywidgets.Dropdown(options=heights, description="tile height")
        super().__init__([[self.tokens, self.layer, self.tile_rows]], (9, 3.5))

    def _draw(self, figure: Figure) -> None:
        batch = self._ids[: self.tokens.value]
        experts, hidden, width = self._experts, self._hidden, self._width
        chosen = batch[:, self.layer.index]
        routing = Routing(chosen, torch.ones(chosen.shape))
        schedule = tile_schedule(
            routing, num_experts=experts, hidden=hidden, width=width, tile_rows=self.tile_rows.value or None
        )
        ax = plot_schedule(schedule, num_experts=experts, ax=figure.add_axes((0.08, 0.14, 0.91, 0.77)))
        if (
            inference_tiling(Shape(len(chosen), chosen.shape[1], experts, hidden, width), H100).path
            != "sorted"
        ):
            ax.set_xlabel("expert (the kernels skip the sort for so few tokens; this is what it would give)")
        # The scale fits the busiest expert of any layer in the tallest tiles, so only `tokens` changes it.
        busiest = int(RoutingTrace.from_ids(batch, experts, layers=range(batch.shape[1])).counts().max())
        tallest = max(TILE_ROWS)
        ax.set_ylim(0, max(1.15 * tallest * cdiv(busiest, tallest), ax.get_ylim()[1]))
