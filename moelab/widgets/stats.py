"""The explorer's views of `moelab.stats`. Each counts one layer, when first shown, and keeps the answer."""

import functools
import html
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from moelab.traces import RoutingTrace, stats
from moelab.traces.stats.counting import Steps
from moelab.traces.stats.steps import ENGINES
from moelab.widgets.text import printable

VIEWS = {  # and the controls that each uses
    "tokens": ("text", "layer", "expert", "token"),
    "balance": ("text", "layer", "ranks"),
    "entropy": ("text", "layer"),
    "co-activation": ("text", "layer"),
    "specialisation": ("layer",),
    "drops": ("text", "layer", "capacity"),
}
_MOST_STEPS = 1024
_MEASURES = (
    "vLLM's balancedness",
    "SGLang's balancedness",
    "TensorRT-LLM's imbalance ratio",
    "Megatron's imbalance factor",
)


@dataclass(frozen=True)
class View:
    """Results to draw side by side, lines of HTML, and where the y axis ends if that is fixed."""

    results: list[Any]
    lines: list[str]
    top: float | None = None


class Statistics:
    def __init__(self, trace: RoutingTrace, totals: Callable[[Any], RoutingTrace]) -> None:
        self._trace, self._totals = trace, totals
        self._steps = functools.lru_cache(32)(self._count_steps)
        self.view = functools.lru_cache(32)(self._view)

    def _view(self, name: str, text: int | str, layer: int, ranks: int, capacity: float) -> View:
        try:
            if name == "entropy":
                return self._entropy(text, layer)
            if name == "co-activation":
                return self._coactivation(text, layer)
            if name == "specialisation":
                return self._specialization(layer)
            if name == "balance":
                return self._balance(text, layer, ranks or None)
            return self._drops(text, layer, capacity)
        except ValueError as error:  # the trace holds too little for this view, or too much
            return View([], [f"Nothing to show: {html.escape(str(error))}"])

    def _part(self, text: int | str, layer: int) -> RoutingTrace:
        part = self._trace.select(layers=[layer])
        part = replace(part, weights=None, logits=None, tokens=None, token_ids=None)
        return part if text == -1 else part.text(text)

    def _count_steps(self, text: int | str, layer: int) -> tuple[RoutingTrace, torch.Tensor, str]:
        """A trace of counts, its steps' numbers, and what they are."""
        part = self._part(text, layer)
        numbers = Steps(part, None).numbers
        note = f"Steps: the trace's own {len(numbers):,}."
        if part.ids is not None and part.step_ids is None and len(numbers):
            size = len(part.ids) // len(numbers)
            note = f"The trace has no steps, so it is cut into {len(numbers):,} of about {size:,} tokens."
        if (every := -(-len(numbers) // _MOST_STEPS)) > 1:
            part, numbers = part.steps(slice(None, None, every)), numbers[::every]
            note += f" <b>This is a sample:</b> one step in {every}. <code>moelab.stats</code> counts all."
        return RoutingTrace.from_counts(stats.load(part).counts, layers=part.layers), numbers, note

    def _balance(self, text: int | str, layer: int, ranks: int | None) -> View:
        counts, numbers, note = self._steps(text, layer)
        load = replace(stats.load(counts, ranks=ranks), steps=numbers)
        balance = replace(stats.balance(counts, ranks=ranks), steps=numbers)
        if not load.counts.any():
            return _idle(layer)
        values = [f"{who} {getattr(balance, name):.3f}" for who, name in zip(_MEASURES, ENGINES, strict=True)]
        over = "experts" if ranks is None else f"{ranks} ranks of consecutive experts"
        lines = [
            f"<b>Layer {layer}, over {over}.</b> {note}",
            f"{values[0]} and {values[1]} (mean / max; they differ only in how they join layers).",
            f"{values[2]} ((max - mean) / mean). {values[3]} (max / mean).",
        ]
        return View([load, balance], lines)

    def _drops(self, text: int | str, layer: int, capacity: float) -> View:
        counts, numbers, note = self._steps(text, layer)
        drops = replace(stats.drops(counts, capacity), steps=numbers)
        if not drops.pairs.any():
            return _idle(layer)
        line = (
            f"<b>Layer {layer}.</b> If an expert took at most {capacity:g} times an even share of each step, "
            f"{int(drops.dropped.sum()):,} of {int(drops.pairs.sum()):,} (token, expert) pairs would be "
            f"dropped: {drops.share:.1%}."
        )
        most = stats.drops(counts, 1)
        return View([drops], [line, note], 0.01 + float((most.dropped / most.pairs).nan_to_num().max()))

    def _entropy(self, text: int | str, layer: int) -> View:
        totals = self._totals(text)
        entropy, dead, index = stats.entropy(totals), stats.dead_experts(totals), totals.layers.index(layer)
        if entropy.bits[index].isnan():
            return View([entropy, dead], _idle(layer).lines)
        names = dead.dead[index].nonzero()[:, 0].tolist()
        listed = ", ".join(map(str, names[:20])) + (f" and {len(names) - 20} more" if names[20:] else "")
        line = (
            f"<b>Layer {layer}</b> (red) has {entropy.bits[index]:.2f} bits, as if "
            f"{entropy.effective_experts[index]:.1f} of its {totals.num_experts} experts shared the load "
            f"evenly. Experts with no tokens: {listed or 'none'}."
        )
        return View([entropy, dead], [line])

    def _coactivation(self, text: int | str, layer: int) -> View:
        result = stats.coactivation(self._part(text, layer))
        best = result._summary()
        if not len(best["layer"]):
            return View([result], [f"<b>Layer {layer}</b> has no pair of experts to compare."])
        line = (
            f"<b>Layer {layer}.</b> The closest pair is experts {best['expert'][0]} and {best['other'][0]}: "
            f"they share {best['tokens'][0]:,} tokens, a correlation of {best['correlation'][0]:.2f}."
        )
        return View([result], [line, "Red pairs serve the same tokens, and blue pairs different ones."])

    def _specialization(self, layer: int) -> View:
        result = stats.specialization(self._part(-1, layer))
        if len(result.labels) < 2:
            advice = "Pass one label for each token to <code>moelab.stats.specialization</code>."
            return View([], [f"Nothing to compare: the trace's texts do not have two labels. {advice}"])
        if not result.counts.any():
            return _idle(layer)
        counts = result.counts[0]
        excess = counts - counts.sum(1, keepdim=True).double() * counts.sum(0) / counts.sum()
        label, expert = divmod(int(excess.where(counts > 0, -1).argmax()), counts.shape[1])
        name = html.escape(printable(str(result.labels[label])))
        line = (
            f"<b>Layer {layer}.</b> An expert tells {result.bits[0]:.3f} bits about the label. The largest "
            f"surplus is expert {expert} on “<code>{name}</code>”, with a lift of "
            f"{result.lift[0, label, expert]:.2f}."
        )
        meaning = "Lift is an expert's share of a label's load, over its share of all load."
        return View([result], [line, meaning])


def _idle(layer: int) -> View:
    return View([], [f"<b>Layer {layer}</b> routed no tokens."])
