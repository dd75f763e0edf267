"""The kernels' tiles on a trace's routing, with controls."""

import ipywidgets
import torch
from matplotlib.figure import Figure

from moelab.bench import load_results, skewed_ids, tile_cost
from moelab.bench.tables import Results
from moelab.experts import tile_schedule
from moelab.kernels.device import H100, cdiv
from moelab.kernels.experts.tiles import Shape, inference_tiling
from moelab.plots.schedule import draw_cost, plot_schedule
from moelab.plots.style import WIDTH, axes
from moelab.routing import Routing
from moelab.traces import RoutingTrace
from moelab.traces.files import TraceOrPath, open_trace
from moelab.traces.integers import as_int
from moelab.traces.trace import ids_of, layer_index
from moelab.widgets.controls import Panel, layer_slider, steps

MAX_PAIRS = 65_536
TILE_ROWS, SKEWS = (16, 32, 64, 128), (0, 0.5, 1, 2, 4)


def explore_tiles(
    trace_or_path: TraceOrPath,
    *,
    hidden: int = 1024,
    width: int = 512,
    tokens: int = 256,
    layer: int | None = None,
    skew: float | None = None,
    tile_rows: int | None = None,
    results: Results | None = None,
) -> ipywidgets.Widget:
    """The tile schedule of a trace's first tokens, and its modelled cost at the rates of `results`.

    `hidden` and `width` are the model's H and I. The defaults are those of `example_trace()`.
    `tokens`, `layer`, `skew` and `tile_rows` are where its controls start, and their attributes' names.
    A `skew` replaces the trace's ids by `bench.skewed_ids`. The tokens stop at 65,536 (token, expert) pairs.
    """
    trace = open_trace(trace_or_path)
    ids = ids_of(trace)
    ids = ids[: MAX_PAIRS // ids.shape[2]]
    sizes = {"hidden": as_int("hidden", hidden), "width": as_int("width", width)}
    tokens = min(as_int("tokens", tokens), len(ids))
    place = len(trace.layers) // 2 if layer is None else layer_index(trace.layers, layer)
    rows = 0 if tile_rows is None else as_int("tile_rows", tile_rows)
    return TileExplorer(trace, ids, sizes, results or load_results(), tokens, place, skew, rows)


class TileExplorer(Panel):
    def __init__(
        self,
        trace: RoutingTrace,
        ids: torch.Tensor,
        sizes: dict[str, int],
        results: Results,
        tokens: int,
        place: int,
        skew: float | None,
        rows: int,
    ) -> None:
        self._ids, self._experts, self._sizes, self._results = ids, trace.num_experts, sizes, results
        counts = sorted({tokens, len(ids), *(2**power for power in range(len(ids).bit_length()))})
        self.tokens, self.layer = steps("tokens", counts, tokens), layer_slider(trace)
        self.layer.index = place
        skews = [(f"Zipf {s}" if s else "0: even", s) for s in sorted({*SKEWS, skew or 0})]
        self.skew = steps("skew", [("the trace's", "trace"), *skews], "trace" if skew is None else skew)
        heights = [(f"{n} rows" if n else "the H100's choice", n) for n in sorted({0, rows, *TILE_ROWS})]
        self.tile_rows = steps("tile height", heights, rows)
        super().__init__([[self.tokens, self.layer, self.skew, self.tile_rows]], (WIDTH, 4.6))

    def _update(self) -> None:
        self.layer.disabled = self.skew.value != "trace"

    def _draw(self, figure: Figure) -> None:
        batch, experts, sizes = self._ids[: self.tokens.value], self._experts, self._sizes
        tokens, _, top_k = batch.shape
        if self.layer.disabled:
            batch = skewed_ids(tokens, num_experts=experts, top_k=top_k, skew=self.skew.value)[:, None]
        chosen = batch[:, 0 if self.layer.disabled else self.layer.index]
        routing = Routing(chosen, torch.ones(chosen.shape))
        schedule = tile_schedule(
            routing, num_experts=experts, tile_rows=self.tile_rows.value or None, **sizes
        )
        ax = plot_schedule(schedule, num_experts=experts, ax=figure.add_axes((0.13, 0.45, 0.85, 0.48)))
        if inference_tiling(Shape(tokens, top_k, experts, *sizes.values()), H100).path != "sorted":
            ax.set_xlabel("expert (the kernels skip the sort for so few tokens; this is what it would give)")
        # The scale fits the busiest expert of any layer in the tallest tiles, so layers can be compared.
        busiest = int(RoutingTrace.from_ids(batch, experts, layers=range(batch.shape[1])).counts().max())
        tallest = max(TILE_ROWS)
        ax.set_ylim(0, max(1.15 * tallest * cdiv(busiest, tallest), ax.get_ylim()[1]))

        below = figure.add_axes((0.13, 0.1, 0.63, 0.16))
        cost = tile_cost(schedule, results=self._results, **sizes)
        draw_cost(axes(below), cost)
        # Room for the most tiles that any routing of this batch could need, at the lowest height on offer.
        most = min(tokens * top_k, tokens * top_k // min(TILE_ROWS) + experts)
        below.set_xlim(0, max(cost.worst_us, most * (cost.read_us + cost.reread_us) / max(cost.tiles, 1), 1))
