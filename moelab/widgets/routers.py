"""`explore_routers`: what other models' routers would do with a trace's logits."""

import ipywidgets
import torch
from matplotlib.figure import Figure
from torch import Tensor

from moelab.kernels.device import cdiv
from moelab.layer import Router
from moelab.plots.routers import MAX_GRID, count_tokens, plot_router_loads, plot_routing
from moelab.plots.style import WIDTH
from moelab.plots.text import set_title
from moelab.routing import Routing
from moelab.traces import RoutingTrace
from moelab.traces.display import relative_load
from moelab.traces.files import TraceOrPath, open_trace
from moelab.widgets.controls import Panel, float_slider, layer_slider, slider
from moelab.widgets.figure import wipe
from moelab.widgets.text import quote_token

ROUTERS = {
    "mixtral": "softmax, renormalised",
    "olmoe": "softmax",
    "llama4": "sigmoid",
    "minimax_m2": "sigmoid + bias, renormalised",
    "deepseek_v3": "sigmoid + bias in groups, renormalised, times 2.5",
    "deepseek_v4": "sqrt-softplus + bias, renormalised, times 1.5",
    "phimoe": "SparseMixer",
}
_TOKENS, _TOP_K = 1024, 16  # the most that is routed, which keeps a redraw quick


def explore_routers(trace_or_path: TraceOrPath) -> ipywidgets.Widget:
    """Seven routers side by side on one layer's recorded logits, of the trace's first 1024 tokens.

    The controls are its `layer`, `token`, `top_k`, `groups`, `top_groups`, `expert` and `bias` attributes.
    `bias` is a selection bias on `expert` alone. The groups start as the "deepseek_v3" preset has them.
    """
    trace = open_trace(trace_or_path)
    if trace.logits is None or not len(trace.logits):
        raise ValueError(f"trace_or_path must hold the router's logits for some tokens, got {trace!r}")
    return RouterExplorer(trace)


def run_routers(logits: Tensor, top_k: int, groups: int, top_groups: int, bias: Tensor) -> dict[str, Routing]:
    """Each preset's routing of `logits`. A preset without groups or a selection bias ignores them."""
    routings = {}
    for name in ROUTERS:
        grouping: dict = dict(groups=groups, top_groups=top_groups) if name == "deepseek_v3" else {}
        # `select` needs no weights, so the router lives on the meta device.
        router = Router(1, logits.shape[1], top_k, preset=name, device="meta", **grouping)
        if router.selection_bias is not None:
            router.selection_bias = bias
        routings[name] = router.select(logits)
    return routings


class RouterExplorer(Panel):
    def __init__(self, trace: RoutingTrace) -> None:
        assert trace.ids is not None and trace.logits is not None
        self._trace, self._ids, self._logits = trace, trace.ids[:_TOKENS], trace.logits[:_TOKENS]
        experts = trace.num_experts
        splits = [n for n in range(1, experts + 1) if n == 1 or (experts % n == 0 and experts // n >= 2)]
        top_k = min(trace.ids.shape[2], experts, _TOP_K)
        preset = Router(1, experts, top_k, preset="deepseek_v3", device="meta")

        self.layer = layer_slider(trace)
        self.token = slider("token", 0, len(self._ids) - 1, min(1, len(self._ids) - 1))
        self.top_k = slider("top-k", 1, min(experts, _TOP_K), top_k)
        self.groups = ipywidgets.Dropdown(options=splits, value=preset.groups, description="groups")
        self.top_groups = slider("groups kept", 1, preset.groups, preset.top_groups or 1)
        self.expert = ipywidgets.Dropdown(options=range(experts), description="bias on")
        self.bias = float_slider("bias", -0.5, 0.5, 0.01, 0)
        self.table = ipywidgets.HTML()
        rows = [
            [self.layer, self.token],
            [self.top_k, self.groups, self.top_groups],
            [self.expert, self.bias],
        ]
        super().__init__(rows, (WIDTH, 5.6), below=[self.table], keep_axes=True)

    def _update(self) -> None:
        experts, top_k, groups = self._trace.num_experts, self.top_k.value, self.groups.value
        # The kept groups must hold top_k experts. Widening first keeps min <= max at every step.
        self.top_groups.min = 1
        self.top_groups.max = groups
        self.top_groups.min = cdiv(top_k, experts // groups)
        bias = torch.zeros(experts)
        bias[self.expert.value] = self.bias.value
        self.routings = run_routers(
            self._logits[:, self.layer.index], top_k, groups, self.top_groups.value, bias
        )
        counts = [count_tokens(routing, experts) for routing in self.routings.values()]
        self._loads = relative_load(torch.stack(counts))
        self.table.value = self._tabulate()

    def _draw(self, figure: Figure) -> None:
        experts, token = self._trace.num_experts, self.token.value
        ids = torch.stack([routing.ids[token] for routing in self.routings.values()])
        weights = torch.stack([routing.weights[token] for routing in self.routings.values()])
        if not figure.axes:
            loads = plot_router_loads(self.routings, experts, ax=figure.add_axes((0.165, 0.08, 0.85, 0.27)))
            set_title(loads, f"Load on each expert, over {len(self._ids):,} tokens")
            place = loads.get_position()
            figure.add_axes((place.x0, 0.52, place.width, 0.43))
        loads, _, one = figure.axes
        image = loads.images[0]
        wipe(loads, one)
        loads.add_image(image).set_data(self._loads.numpy())
        plot_routing(Routing(ids, weights), experts, labels=list(self.routings), ax=one)
        aligned = experts <= MAX_GRID  # or else `plot_routing` leaves out experts, and its label says so
        set_title(one, f"Weights for token {token}")
        size = experts // self.groups.value
        for ax in (one, loads) if aligned else (loads,):
            middle = list(self.routings).index("deepseek_v3")
            edges = [edge - 0.5 for edge in range(size, experts, size)]
            ax.vlines(edges, middle - 0.5, middle + 0.5, color="black", linewidth=1.5)

    def _tabulate(self) -> str:
        recorded, token = self._ids[:, self.layer.index], self.token.value
        rows = [("router", "rule", "chosen as recorded", "peak load", "the token's weights sum to")]
        for (name, routing), peak in zip(self.routings.items(), self._loads.amax(1), strict=True):
            shared = (routing.ids[..., None] == recorded[:, None]).any(-1).float().mean()
            rows.append(
                (name, ROUTERS[name], f"{shared:.1%}", f"{peak:.2f}", f"{routing.weights[token].sum():.2f}")
            )
        lines = (
            "".join(f'<{tag} style="padding:0 12px 0 0;text-align:left">{cell}</{tag}>' for cell in cells)
            for tag, cells in zip(["th"] + ["td"] * len(self.routings), rows, strict=True)
        )
        table = f'<table style="line-height:1.4"><tr>{"</tr><tr>".join(lines)}</tr></table>'
        return f"{table}Token {token} is {quote_token(self._trace, token)}."
