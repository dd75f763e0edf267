"""`explore`: a trace's text, its load map, one token's path, and its statistics."""

import functools
import html
from dataclasses import replace

import ipywidgets
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moelab.plots.stats import plot_stats
from moelab.plots.style import INK
from moelab.plots.traces import map_height, one_token, plot_load, plot_margins, plot_path, relative_load
from moelab.traces import RoutingTrace
from moelab.traces.counting import count_by_group
from moelab.traces.stats.counting import MAX_RESULT
from moelab.traces.stats.tokens import number_labels
from moelab.widgets.controls import Panel, TraceOrPath, float_slider, layer_slider, open_trace, slider
from moelab.widgets.picker import text_control
from moelab.widgets.stats import VIEWS, Statistics, View
from moelab.widgets.text import PAGE, printable, quote_token, text_html

_GROUPS = 200  # the most texts, or labels, that are counted apart on opening
_SAMPLE = 4096  # tokens searched for a choice that the logits do not explain


def explore(trace_or_path: TraceOrPath) -> ipywidgets.Widget:
    """The routing explorer, for a trace or a file that `load_trace` opens.

    It shows as much as the trace holds, and says what is missing. The controls are its `view`, `text`,
    `layer`, `expert`, `token`, `ranks` and `capacity` attributes.
    `text.value` takes an index or a label, as `RoutingTrace.text` does, or -1 for the whole trace.
    """
    return Explorer(open_trace(trace_or_path))


class Explorer(Panel):
    def __init__(self, trace: RoutingTrace) -> None:
        self._trace = self._part = trace
        self._has_tokens = trace.ids is not None and len(trace.ids) > 0
        self._by_logits, self._margin_limits = True, (0.0, 1.0)
        if trace.ids is not None and trace.has_margins:
            sample = trace.select(tokens=slice(_SAMPLE))
            margins = sample.margins().nan_to_num(0, 0, 0)
            self._by_logits = not (margins < 0).any()
            if margins.any():
                self._margin_limits = min(0, float(margins.min())), max(0.01, float(margins.quantile(0.99)))
        self._counts = _count_texts(trace)  # counting a long trace is the one slow step
        self._statistics, self._view = Statistics(trace, self._totals), View([], [])
        self._shown, self._parts = -1, functools.lru_cache(2)(self._cut)

        self.view = ipywidgets.Dropdown(options=list(VIEWS), description="view")
        self.text = text_control(trace.labels)
        self.layer = layer_slider(trace)
        experts = [("all", -1), *((str(expert), expert) for expert in range(trace.num_experts))]
        self.expert = ipywidgets.Dropdown(options=experts, description="expert")
        self.token = slider("token", 0, 0)
        self.token.layout.width = "min(100%, 600px)"
        divisors = [(str(n), n) for n in range(2, trace.num_experts) if trace.num_experts % n == 0]
        self.ranks = ipywidgets.Dropdown(options=[("one per expert", 0), *divisors], description="ranks")
        self.capacity = float_slider("capacity", 1, 4, 0.05, 1.25)
        self.words, self.caption = ipywidgets.HTML(), ipywidgets.HTML()

        names = ["text", "layer", "expert", "token"] if self._has_tokens else ["layer", "expert"]
        self._controls = {name: getattr(self, name) for name in [*names, "ranks", "capacity"]}
        first = [self.view, *(self._controls[name] for name in ("layer", "text") if name in self._controls)]
        second = [control for control in self._controls.values() if control not in first]
        figsize = (10, map_height(trace.num_experts, 4.2))
        # The picture stays still: a row keeps its height when empty, and the text, which varies, comes after.
        super().__init__([first, second], figsize, below=[self.words, self.caption])
        self.children[1].layout.min_height = "32px"

    def _totals(self, text: int | str) -> RoutingTrace:
        if text not in self._counts:
            self._counts[text] = self._trace.text(text).counts()
        return RoutingTrace.from_counts(self._counts[text][None], layers=self._trace.layers)

    def _cut(self, text: int | str, layer: int) -> RoutingTrace:
        """One layer of one text, which is quick to copy. `token_ids` are places in the whole trace."""
        places = None if self._trace.ids is None else torch.arange(len(self._trace.ids))
        part = replace(self._trace.select(layers=[layer]), logits=None, token_ids=places)
        return part if text == -1 else part.text(text)

    def _place(self) -> int:
        assert self._part.token_ids is not None
        return int(self._part.token_ids[self.token.value])

    def _update(self) -> None:
        view = self.view.value
        for name, control in self._controls.items():
            control.layout.display = None if name in VIEWS[view] else "none"
        if view == "tokens":
            self._update_tokens()
        else:
            settings = self.text.value, self.layer.value, self.ranks.value, round(self.capacity.value, 6)
            self._view = self._statistics.view(view, *settings)
            self.words.value, self.caption.value = "", _lines(*self._view.lines)
        self.image.layout.display = None if view == "tokens" or self._view.results else "none"

    def _update_tokens(self) -> None:
        if self.text.value != self._shown:
            self._shown = self.text.value
            self.token.value = 0
        self._part = self._parts(self._shown, self.layer.value)
        part, expert = self._part, None if self.expert.value < 0 else self.expert.value
        if part.ids is not None and len(part.ids):
            self.token.max = len(part.ids) - 1
            token = self.token.value
            self.words.value = text_html(part, 0, expert, token // PAGE * PAGE, token)
            self.caption.value = _lines(self._describe_layer(), *self._describe_token(token))
        else:
            self.token.max = 0
            self.words.value = "Only counts were recorded." if part.ids is None else "There are no tokens."
            self.caption.value = _lines(self._describe_layer())

    def _draw(self, figure: Figure) -> None:
        if self.view.value == "tokens":
            self._draw_tokens(figure)
            return
        places = [(0.07, 0.12, 0.43, 0.8), (0.6, 0.12, 0.39, 0.8)]
        if len(self._view.results) == 1:
            alone = {"co-activation": (0.07, 0.12, 0.44, 0.8), "specialisation": (0.19, 0.12, 0.81, 0.8)}
            places = [alone.get(self.view.value, (0.08, 0.12, 0.9, 0.8))]
        for result, place in zip(self._view.results, places, strict=False):
            ax = plot_stats(result, self.layer.value, ax=figure.add_axes(place))
            ax.set_ylim(top=self._view.top)

    def _draw_tokens(self, figure: Figure) -> None:
        part, token = self._part, self.token.value
        if part.ids is None or not len(part.ids):
            self._mark(plot_load(self._totals(self._shown), ax=figure.add_axes((0.06, 0.12, 0.97, 0.8))))
            return
        self._mark(plot_load(self._totals(self._shown), ax=figure.add_axes((0.06, 0.12, 0.43, 0.8))))
        one = one_token(self._trace, self._place())
        place = (0.585, 0.32, 0.405, 0.6) if one.has_margins else (0.585, 0.12, 0.405, 0.8)
        path = plot_path(one, 0, ax=figure.add_axes(place))
        path.set_title(path.get_title().replace("token 0", f"token {token}"))
        self._mark(path)
        if not one.has_margins:
            return
        path.set(xlabel="", xticks=[])
        margins = plot_margins(one, 0, ax=figure.add_axes((0.585, 0.12, 0.405, 0.17)))
        margins.set_ylim(self._margin_limits)
        self._mark(margins, experts=False)

    def _mark(self, ax: Axes, experts: bool = True) -> None:
        layer, expert = self.layer.index, self.expert.value
        ax.axvspan(layer - 0.5, layer + 0.5, fill=False, edgecolor=INK, linewidth=0.9)
        if experts and expert >= 0:
            ax.axhspan(expert - 0.5, expert + 0.5, fill=False, edgecolor=INK, linewidth=0.9)

    def _describe_layer(self) -> str:
        counts = self._totals(self._shown).counts()[self.layer.index]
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
        part = self._part
        assert part.ids is not None and part.text_ids is not None
        ids = part.ids[token, 0].tolist()
        notes = [""] * len(ids) if part.weights is None else [f" ({w:.2f})" for w in part.weights[token, 0]]
        visits = ", ".join(f"{e}{note}" for e, note in zip(ids, notes, strict=True) if e >= 0) or "none"
        word = "" if part.tokens is None else f" {quote_token(part, token)}"
        label = html.escape(printable(part.labels[part.text_ids[token]]))
        lines = [f"<b>Token {token:,}</b>{word} ({label}). Its experts in this layer: {visits}."]
        if not self._trace.has_margins:
            return [*lines, "The trace has no logits, so there are no margins."]
        margin = float(one_token(self._trace, self._place()).margins()[0, self.layer.index])
        meaning = (
            "Near 0, a small change would send the token elsewhere."
            if self._by_logits and not margin < 0
            else "This router does not choose by logits alone (it has a selection bias, groups or noise), so "
            "a margin does not say how close the choice was. Below 0, a higher logit was passed over."
        )
        unit = "logit" if self._trace.score_margins is None else "score"
        definition = f"the lowest {unit} chosen minus the highest not chosen"
        return [*lines, f"<b>Margin {margin:.3g}:</b> {definition}. {meaning}"]


def _count_texts(trace: RoutingTrace) -> dict[int | str, torch.Tensor]:
    """[L,E] counts of the whole trace (-1) and, from the same pass, of what the text control lists."""
    names, label = number_labels(trace.labels)
    cells = min(len(label), _GROUPS) * len(trace.layers) * trace.num_experts
    if trace.text_ids is None or not 0 < len(names) <= _GROUPS or cells > MAX_RESULT:
        return {-1: trace.counts()}
    if len(label) > _GROUPS:
        counts = count_by_group(trace, label[trace.text_ids], len(names))
        return {-1: counts.sum(0), **dict(zip(names, counts, strict=True))}
    counts = count_by_group(trace, trace.text_ids, len(label))
    by_label = {name: counts[label == place].sum(0) for place, name in enumerate(names)}
    return {-1: counts.sum(0), **dict(enumerate(counts)), **by_label}


def _lines(*lines: str) -> str:
    return f'<div style="line-height:1.6">{"<br>".join(lines)}</div>'
