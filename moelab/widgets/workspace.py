"""The map of a workspace, with controls for its sizes."""

import ipywidgets
import torch
from matplotlib.figure import Figure

from moelab.checks import FLOATS
from moelab.layout import MAX_RANKS, MAX_TOP_K, WorkspaceLayout
from moelab.parallel.traffic import format_bytes
from moelab.plots.workspace import SIZE, plot_workspace
from moelab.widgets.controls import Panel, slider, steps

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


def explore_workspace() -> ipywidgets.Widget:
    """`plot_workspace` with controls, and presets for real models. It allocates no workspace.

    The controls are its `model`, `dtype`, `ranks`, `hidden`, `top_k`, `max_tokens` and `tokens` attributes,
    and `workspace` is the `WorkspaceLayout` shown.
    """
    return WorkspaceExplorer()


class WorkspaceExplorer(Panel):
    def __init__(self) -> None:
        widths = {*range(512, 16385, 512), *(hidden for hidden, _, _ in MODELS.values())}
        counts = [2**power for power in range(17)]
        self._model = next(iter(MODELS))
        self.model = ipywidgets.Dropdown(options=[*MODELS, CUSTOM], description="model")
        types = [(str(dtype).removeprefix("torch."), dtype) for dtype in FLOATS]
        self.dtype = ipywidgets.Dropdown(options=types, value=torch.bfloat16, description="dtype")
        self.ranks = slider("ranks", 1, MAX_RANKS, 8)
        self.hidden = steps("hidden", sorted(widths), MODELS[self._model][0])
        self.top_k = slider("top-k", 1, MAX_TOP_K, MODELS[self._model][1])
        self.max_tokens = steps("M, at most", counts, 2048)
        self.tokens = steps("T, this step", counts, 512)
        self._tokens = self.tokens.value
        self.note = ipywidgets.HTML()
        controls = (self.model, self.hidden, self.top_k, self.ranks, self.max_tokens, self.tokens, self.dtype)
        super().__init__([controls], SIZE, below=[self.note])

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
        self.workspace = WorkspaceLayout(**{name: getattr(self, name).value for name in names})
        self.note.value = f"All ranks together: {format_bytes(self.ranks.value * self.workspace.nbytes)}." + (
            f" {self._model} has {preset[2]} experts; their number does not change the map." if preset else ""
        )

    def _draw(self, figure: Figure) -> None:
        ax = figure.add_axes((0.145, 0.01, 0.845, 0.91))
        plot_workspace(self.workspace, self.workspace.regions(self.tokens.value), ax=ax)
