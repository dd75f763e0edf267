"""`explore`: a trace's text, its load map and one token's path, under one set of controls."""

import html
from dataclasses import replace

import ipywidgets
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moelab.plots.style import INK
from moelab.plots.traces import one_token, plot_load, plot_margins, plot_path, relative_load
from moelab.traces import RoutingTrace
from moelab.widgets.controls import TraceOrPath, connect, layer_slider, open_trace, row, slider
from moelab.widgets.figure import FigureImage
from moelab.widgets.picker import text_control
from moelab.widgets.text import PAGE, printable, quote_token, text_html

_SAMPLE = 4096  # tokens searched for a choice that the logits do not explain


def explore(trace_or_path: TraceOrPath) -> ipywidgets.Widget:
    """The routing explorer, for a trace or a file that `load_trace` opens.

    It shows as much as the trace holds: only the load map for one made from counts, and margins only where
    there are logits. The controls are its `text`, `layer`, `expert` and `token` attributes.
    `text.value` takes an index or a label, as `RoutingTrace.text` does, or -1 for the whole trace.
    """
    return Explorer(open_trace(trace_or_path))


class Explorer(ipywidgets.VBox):
    def __init__(self, trace: RoutingTrace) -> None:
        self._trace = self._part = trace
        self._has_tokens = trace.ids is not None and len(trace.ids) > 0
        self._by_logits, self._margin_limits = True, (0.0, 1.0)
        if trace.ids is not None and trace.logits is not None:
            sample = replace(trace, ids=trace.ids[:_SAMPLE], logits=trace.logits[:_SAMPLE])
            margins = sample.margins().nan_to_num(0, 0, 0)
            self._by_logits = not (margins < 0).any()
            if margins.any():
                self._margin_limits = min(0, float(margins.min())), max(0.01, float(margins.quantile(0.99)))
        self._totals = {-1: _totals(trace)}  # by text; counting a long trace is the one slow step
        self._shown = -1

        self.text = text_control(trace.labels)
        self.layer = layer_slider(trace)
        experts = [("all", -1), *((str(expert), expert) for expert in range(trace.num_experts))]
        self.expert = ipywidgets.Dropdown(options=experts, description="expert")
        self.token = slider("token", 0, 0)
        self.token.layout.width = "min(100%, 900px)"
        self.words, self.caption = ipywidgets.HTML(), ipywidgets.HTML()
        self.image = FigureImage(self._draw, (10, 4.2) if self._has_tokens else (7, 4.2))

        controls = [self.layer, self.expert]
        if self._has_tokens:
            controls = [self.text, *controls, self.token]
        super().__init__([row(controls), self.words, self.image, self.caption])
        connect(controls, self._update)

    def __repr__(self) -> str:
        return "Run this cell in JupyterLab to get the routing explorer."

    def _update(self) -> None:
        if self.text.value != self._shown:
            self._shown = self.text.value
            self._part = self._trace if self._shown == -1 else self._trace.text(self._shown)
            if self._shown not in self._totals:
                self._totals[self._shown] = _totals(self._part)
            self.token.value = 0
        part, expert = self._part, None if self.expert.value < 0 else self.expert.value
        if part.ids is not None and len(part.ids):
            self.token.max = len(part.ids) - 1
            token = self.token.value
            self.words.value = text_html(part, self.layer.index, expert, token // PAGE * PAGE, token)
            self.caption.value = _lines(self._describe_layer(), *self._describe_token(token))
        else:
            self.token.max = 0
            self.words.value = "Only counts were recorded." if part.ids is None else "There are no tokens."
            self.caption.value = _lines(self._describe_layer())
        self.image.redraw()

    def _draw(self, figure: Figure) -> None:
        part, token = self._part, self.token.value
        if part.ids is None or not len(part.ids):
            self._mark(plot_load(self._totals[self._shown], ax=figure.add_subplot()))
            return
        figure.set_layout_engine("none")  # fixed places: only the data moves, and it draws twice as fast
        self._mark(plot_load(self._totals[self._shown], ax=figure.add_axes((0.06, 0.12, 0.43, 0.8))))
        if part.logits is None:
            self._mark(plot_path(part, token, ax=figure.add_axes((0.585, 0.12, 0.405, 0.8))))
            return
        path = plot_path(part, token, ax=figure.add_axes((0.585, 0.32, 0.405, 0.6)))
        path.set(xlabel="", xticks=[])
        self._mark(path)
        margins = plot_margins(part, token, ax=figure.add_axes((0.585, 0.12, 0.405, 0.17)))
        margins.set_ylim(self._margin_limits)
        self._mark(margins, experts=False)

    def _mark(self, ax: Axes, experts: bool = True) -> None:
        layer, expert = self.layer.index, self.expert.value
        ax.axvspan(layer - 0.5, layer + 0.5, fill=False, edgecolor=INK, linewidth=0.9)
        if experts and expert >= 0:
            ax.axhspan(expert - 0.5, expert + 0.5, fill=False, edgecolor=INK, linewidth=0.9)

    def _describe_layer(self) -> str:
        counts = self._totals[self._shown].counts()[self.layer.index]
        if not counts.any():
            return f"<b>Layer {self.layer.value}</b> routed no tokens."
        load, expert = relative_load(counts), self.expert.value
        line = (
            f"<b>Layer {self.layer.value}.</b> The busiest expert is {int(load.argmax())}, with "
            f"{load.max():.2f} times an even share. "
            f"{int((counts == 0).sum())} of the {len(counts)} experts got no tokens."
        )
        if expert >= 0:
            line += f" Expert {expert} has {int(counts[expert]):,} tokens ({load[expert]:.2f} times)."
        return line

    def _describe_token(self, token: int) -> list[str]:
        part, index = self._part, self.layer.index
        assert part.ids is not None and part.text_ids is not None
        ids = part.ids[token, index].tolist()
        notes = (
            [""] * len(ids) if part.weights is None else [f" ({w:.2f})" for w in part.weights[token, index]]
        )
        visits = ", ".join(f"{e}{note}" for e, note in zip(ids, notes, strict=True) if e >= 0) or "none"
        word = "" if part.tokens is None else f" {quote_token(part, token)}"
        label = html.escape(printable(part.labels[part.text_ids[token]]))
        lines = [f"<b>Token {token:,}</b>{word} ({label}). Its experts in this layer: {visits}."]
        if part.logits is None:
            return [*lines, "The trace has no logits, so there are no margins."]
        margin = float(one_token(part, token).margins()[0, index])
        meaning = (
            "Near 0, a small change would send the token elsewhere."
            if self._by_logits and not margin < 0
            else "This router does not choose by logits alone (it has a selection bias, groups or noise), so "
            "a margin does not say how close the choice was. Below 0, a higher logit was passed over."
        )
        definition = "the lowest logit chosen minus the highest not chosen"
        return [*lines, f"<b>Margin {margin:.3g}:</b> {definition}. {meaning}"]


def _totals(trace: RoutingTrace) -> RoutingTrace:
    return RoutingTrace.from_counts(trace.counts()[None], layers=trace.layers)


def _lines(*lines: str) -> str:
    return f'<div style="line-height:1.6">{"<br>".join(lines)}</div>'
