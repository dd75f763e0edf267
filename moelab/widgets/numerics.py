"""What each sampler's arithmetic does to the tail, with controls."""

import functools
import math

import ipywidgets
import torch
from matplotlib.figure import Figure
from torch import Tensor

from moelab.numerics.example import example_logits
from moelab.numerics.predict import ReplyCost, reply_cost, tail_ratio
from moelab.plots.numerics import plot_reply_cost, plot_tail_ratios, scale_ratios
from moelab.widgets.controls import Panel, steps
from moelab.widgets.figure import wipe

# Each method's precisions, and the sampler that each one names.
METHODS = {
    "textbook Gumbel-max": {bits: f"gumbel_{bits}" for bits in ("fp32", "fp16", "bf16", "fp64")},
    "FlashInfer, before its fix": {"fp32": "flashinfer_before"},
    "FlashInfer, after its fix": {"fp32": "flashinfer_after"},
    "exponential race": {"fp32": "exponential_race"},
    "Gumbel-max with log1p": {"fp32": "gumbel_log1p"},
    "inverse CDF, running sum": {"fp32": "cdf_fp32", "fp16": "cdf_fp16"},
    "moelab.sample": {"61-bit integers": "moelab"},
}
VOCABULARIES = (16, 256, 4096, 32_000, 65_536, 131_072, 262_144)
TEMPERATURES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.2, 1.5)
# Each gap takes its own count of the words, and a control waits for them all.
GAPS = torch.arange(0.0, 31, 2, device="cpu")
COUNTED_GAP = 20  # the title gives counts there, since the ratio hides how the tail grows with the vocabulary


def explore_tail() -> ipywidgets.Widget:
    """Each sampler's predicted tail, on a row with one dominant token and on a real one.

    The controls are its `method`, `precision`, `vocabulary` and `temperature` attributes. The real row is
    the first of `moelab.numerics.example_logits()`, and keeps its own vocabulary.
    """
    return TailExplorer()


@functools.cache
def _ratios(name: str, vocab: int, temperature: float) -> Tensor:
    return tail_ratio(name, GAPS / temperature, vocab=vocab)


@functools.cache
def _cost(name: str, temperature: float) -> ReplyCost:
    return reply_cost(name, example_logits().logits[:1], temperature=temperature)


def _count(tokens: float) -> str:
    return f"{tokens:,.0f}" if tokens >= 10 else f"{tokens:.2g}"


class TailExplorer(Panel):
    def __init__(self) -> None:
        self.method = ipywidgets.Dropdown(options=list(METHODS), description="method")
        self.precision = ipywidgets.Dropdown(description="precision")  # `_update` gives its options
        self.vocabulary = steps("vocabulary", [(f"{size:,}", size) for size in VOCABULARIES], 131_072)
        self.temperature = steps("temperature", TEMPERATURES, 1.0)
        controls = (self.method, self.precision, self.vocabulary, self.temperature)
        for control in controls:
            control.style.description_width, control.layout.width = "100px", "380px"
        super().__init__([controls[:2], controls[2:]], (9.5, 3.6), keep_axes=True)

    def _update(self) -> None:
        offered, chosen = tuple(METHODS[self.method.value]), self.precision.value
        if offered != self.precision.options:
            self.precision.options = offered
            self.precision.value = chosen if chosen in offered else offered[0]
            self.precision.disabled = len(offered) == 1

    def _draw(self, figure: Figure) -> None:
        name = METHODS[self.method.value][self.precision.value]
        vocab, temperature = self.vocabulary.value, self.temperature.value
        left, right = figure.axes or figure.subplots(
            1, 2, gridspec_kw={"left": 0.1, "right": 0.98, "bottom": 0.14, "top": 0.85, "wspace": 0.24}
        )
        wipe(left, right)

        ratios = _ratios(name, vocab, temperature)
        plot_tail_ratios(GAPS, {name: ratios}, ax=left)
        scale_ratios(left, 1e4)
        left.set(xlim=(0, 30), xlabel="logit gap, before the temperature")
        due = 1e6 / (1 + math.exp(COUNTED_GAP / temperature) / (vocab - 1))
        counts = f"{_count(due * float(ratios[GAPS == COUNTED_GAP]))} in a million, {_count(due)} if exact"
        title = f"Predicted for a tail of {vocab - 1:,} tokens\nAt gap {COUNTED_GAP}: {counts}"
        left.set_title(title, loc="left", size=10.5)
        left.legend_ = None  # the line can pass anywhere, and the other legend names it

        cost = _cost(name, temperature)
        plot_reply_cost([cost], ax=right)
        right.set_xlim(0, 50)
        title = f"Predicted for 1,000 draws from a real row\n{_count(cost.lost)} go astray"
        right.set_title(title, loc="left", size=10.5)
        right.legend(loc="upper right", frameon=False)
