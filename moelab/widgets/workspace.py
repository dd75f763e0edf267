"""The map of a workspace, with controls for its sizes."""

import io
import math
from dataclasses import replace
from typing import Any

import anywidget
import ipywidgets
import torch
import traitlets
from matplotlib.figure import Figure

from moelab.checks import FLOATS, check_int
from moelab.explorer.assets import script, style
from moelab.host import on_host
from moelab.layout import MAX_RANKS, MAX_TOP_K, ROLES, Region, WorkspaceLayout
from moelab.parallel.traffic import format_bytes
from moelab.plots.workspace import COLORS, SIZE, plot_workspace, strips
from moelab.quantized.formats import FORMATS
from moelab.widgets.controls import slider, steps

MODELS = {  # H, K, E
    "DeepSeek-V3": (7168, 8, 256),
    "gpt-oss-120b": (2880, 4, 128),
    "Granite 3.1 1B-A400M": (1024, 8, 32),
    "Llama 4 Scout": (5120, 1, 16),
    "Mixtral 8x7B": (4096, 2, 8),
    "Qwen3-30B-A3B": (2048, 8, 128),
    "Qwen3-Next-80B-A3B": (2048, 10, 512),
}
CUSTOM = "custom"
PAYLOADS = {"unquantised": "plain", "FP8, blocks of 128": "fp8_block", "MXFP8": "mxfp8", "NVFP4": "nvfp4"}


def explore_workspace(
    layout: WorkspaceLayout | None = None, *, tokens: int | None = None
) -> ipywidgets.Widget:
    """A map of a workspace to point at, with controls and presets for real models. It allocates no workspace.

    It starts at the sizes of `layout`, by default DeepSeek-V3's on 8 ranks, in a step of `tokens` a rank.
    The controls are its `model`, `dtype`, `payload`, `ranks`, `hidden`, `top_k`, `max_tokens` and `tokens`
    attributes. `workspace` is the `WorkspaceLayout` shown, and `regions` are the step's regions.
    """
    if layout is None:
        layout = WorkspaceLayout(ranks=8, max_tokens=2048, hidden=7168, top_k=8, dtype=torch.bfloat16)
    if not isinstance(layout, WorkspaceLayout):
        raise TypeError(f"layout must be a WorkspaceLayout, got {type(layout).__name__}")
    tokens = min(512, layout.max_tokens) if tokens is None else tokens
    check_int("tokens", tokens, 0, layout.max_tokens)
    return WorkspaceExplorer(layout, tokens)


class WorkspaceMap(anywidget.AnyWidget):
    _esm, _css = script("workspace.js"), style("workspace.css")
    data = traitlets.Dict().tag(sync=True)


@on_host
class WorkspaceExplorer(ipywidgets.VBox):
    def __init__(self, layout: WorkspaceLayout, tokens: int) -> None:
        widths = {*range(512, 16385, 512), layout.hidden, *(hidden for hidden, _, _ in MODELS.values())}
        counts = sorted({*(2**power for power in range(17)), layout.max_tokens, tokens})
        types = [(str(dtype).removeprefix("torch."), dtype) for dtype in FLOATS]
        sizes = (layout.hidden, layout.top_k)
        presets = (
            name for name, preset in MODELS.items() if preset[:2] == sizes and layout.ranks <= preset[2]
        )
        self._start, self._model = layout, next(presets, CUSTOM)
        self.model = steps("model", [*MODELS, CUSTOM], self._model)
        self.dtype = steps("dtype", types, layout.dtype)
        self.payload = steps("payload", list(PAYLOADS.items()), "plain")
        self.ranks = slider("ranks", 1, MAX_RANKS, layout.ranks)
        self.hidden = steps("hidden", sorted(widths), layout.hidden)
        self.top_k = slider("top-k", 1, MAX_TOP_K, layout.top_k)
        self.max_tokens = steps("M, at most", counts, layout.max_tokens)
        self.tokens = steps("T, this step", counts, tokens)
        self._tokens, self._busy, self.map = self.tokens.value, False, WorkspaceMap()
        controls = [self.model, self.hidden, self.top_k, self.ranks, self.max_tokens, self.tokens]
        controls += [self.dtype, self.payload]
        for control in controls:
            control.layout.width = "250px"  # two abreast in a 720 px window
            control.observe(self._refresh, "value")
        super().__init__([ipywidgets.Box(controls, layout={"flex_flow": "row wrap"}), self.map])
        self._refresh()

    def _refresh(self, _change: Any = None) -> None:
        if not self._busy:  # `_update` moves controls too
            self._busy = True
            try:
                self._update()
            finally:
                self._busy = False

    def _update(self) -> None:
        preset = MODELS.get(self.model.value)
        if preset and self.model.value != self._model:
            self.hidden.value, self.top_k.value = preset[:2]
        elif preset and preset[:2] != (self.hidden.value, self.top_k.value):
            self.model.value, preset = CUSTOM, None
        self._model = self.model.value
        self.ranks.max = min(MAX_RANKS, preset[2]) if preset else MAX_RANKS  # each rank holds an expert
        if self.tokens.value != self._tokens:  # T was moved, and pushes M up; otherwise M pushes T down
            self.max_tokens.value = max(self.tokens.value, self.max_tokens.value)
        self._tokens = self.tokens.value = min(self.tokens.value, self.max_tokens.value)
        names = ("ranks", "max_tokens", "hidden", "top_k", "dtype")
        layout = self.workspace = replace(self._start, **{name: getattr(self, name).value for name in names})
        activations = scales = None
        if form := FORMATS.get(self.payload.value):
            assert form.scale_dtype is not None
            activations = (layout.hidden * form.bits // 8, form.dtype)
            scales = (math.ceil(layout.hidden / form.block), form.scale_dtype)
        self.regions = layout.regions(self._tokens, activations=activations, scales=scales)
        self.map.data = {
            "title": f"{layout.nbytes:,} bytes a rank; "
            f"tokens a rank: T = {self._tokens:,} of M = {layout.max_tokens:,}",
            "note": f"All ranks together: {format_bytes(layout.ranks * layout.nbytes)}."
            + (
                f" {self._model} has {preset[2]} experts; their number does not change the map."
                if preset
                else ""
            ),
            "regions": {name: _describe(region) for name, region in self.regions.items()},
            "strips": [
                {
                    "title": title,
                    "span": span,
                    "size": format_bytes(span[1] - span[0]),
                    "parts": [part.name for part in parts],
                    "named": [part.name for part in named],
                }
                for title, span, parts, named in strips(list(self.regions.values()), layout.nbytes)
            ],
        }

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        """The widget, and a picture for readers with no kernel."""
        figure, png = Figure(figsize=SIZE), io.BytesIO()
        figure.set_layout_engine("none")
        plot_workspace(self.workspace, self.regions, ax=figure.add_axes((0.13, 0.01, 0.86, 0.91)))
        figure.savefig(png, format="png", dpi=100)
        return super()._repr_mimebundle_(**kwargs) | {"image/png": png.getvalue()}

    def __repr__(self) -> str:
        return "Run the notebook in JupyterLab to get the controls here."


def _describe(region: Region) -> dict[str, Any]:
    holds, writer = ROLES[region.name]
    return {
        "offset": region.offset,
        "nbytes": region.nbytes,
        "size": format_bytes(region.nbytes),
        "type": f"{str(region.dtype).removeprefix('torch.')} {list(region.shape) or ''}".strip(),
        "holds": holds,
        "writer": writer,
        "remote": region.writer == "peers",
        "color": COLORS[region.name],
    }
