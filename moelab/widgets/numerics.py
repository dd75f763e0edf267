"""What each sampler's arithmetic does to the tail, with controls."""

import functools

import ipywidgets
import torch
from matplotlib.figure import Figure
from torch import Tensor

from moelab.checks import check_choice, check_number
from moelab.numerics.predict import MAX_GAP, reply_cost, tail_ratio
from moelab.numerics.tokens import token_errors
from moelab.plots.numerics import plot_reply_cost, plot_tail_ratios, scale_ratios
from moelab.plots.text import set_legend, set_title
from moelab.widgets.controls import steps
from moelab.widgets.figure import wipe
from moelab.widgets.strategies import Logits, RowExplorer, Texts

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


def explore_tail(
    logits: Logits = None,
    tokens: Texts = None,
    *,
    prompts: Texts = None,
    sampler: str = "gumbel_fp32",
    temperature: float = 1.0,
) -> ipywidgets.Widget:
    """The tokens that a sampler loses and invents in a real row, and what it does to a flat tail.

    The rows are as for `explore_sampling`. The controls are its `prompt`, `method`, `precision`,
    `temperature` and `vocabulary` (the flat tail's) attributes, and start at `sampler` and `temperature`.
    """
    return TailExplorer(logits, tokens, prompts, sampler, temperature)


@functools.cache
def _ratios(name: str, vocab: int, temperature: float) -> Tensor:
    return tail_ratio(name, (GAPS / temperature).clamp(max=MAX_GAP), vocab=vocab)


class TailExplorer(RowExplorer):
    def __init__(
        self, logits: Logits, tokens: Texts, prompts: Texts, sampler: str, temperature: float
    ) -> None:
        places = {name: (method, bits) for method, names in METHODS.items() for bits, name in names.items()}
        check_choice("sampler", sampler, places)
        check_number("temperature", temperature, 1e-3, 1e3)
        method, bits = places[sampler]
        self.method = steps("method", METHODS, method)
        self.precision = steps("precision", METHODS[method], bits)
        self.vocabulary = steps("vocabulary", [(f"{size:,}", size) for size in VOCABULARIES], 131_072)
        self.temperature = steps("temperature", sorted({*TEMPERATURES, temperature}), temperature)
        controls = [self.method, self.precision, self.temperature, self.vocabulary]
        super().__init__(logits, tokens, prompts, controls, keep_axes=True)

    def _update(self) -> None:
        super()._update()
        offered, chosen = tuple(METHODS[self.method.value]), self.precision.value
        if offered != self.precision.options:
            self.precision.options = offered
            self.precision.value = chosen if chosen in offered else offered[0]
        self.precision.disabled = len(offered) == 1

    def _draw(self, figure: Figure) -> None:
        name = METHODS[self.method.value][self.precision.value]
        row, temperature = self._logits[self.prompt.value], self.temperature.value
        place = {"left": 0.11, "right": 0.98, "bottom": 0.11, "top": 0.84, "wspace": 0.4}
        left, right = figure.axes or figure.subplots(1, 2, gridspec_kw=place)
        wipe(left, right)

        errors = token_errors(name, row, self._tokens, temperature=temperature)
        headline = (
            f"{name} on this row: mass lost {errors.lost_mass:.2g}, invented {errors.invented_mass:.2g}"
        )
        figure.suptitle(headline, size=12)
        self.key.value = f'<div class="jp-RenderedHTMLCommon">{errors._repr_html_()}</div>'
        plot_reply_cost([reply_cost(name, row[None], temperature=temperature)], ax=left)
        left.set_xlim(0, 50)
        set_title(left, "1,000 draws from this row")
        set_legend(left, loc="upper right")

        plot_tail_ratios(GAPS, {name: _ratios(name, self.vocabulary.value, temperature)}, ax=right)
        scale_ratios(right, 1e4)
        right.set(xlim=(0, 30), xlabel="gap before the temperature")
        set_title(right, f"A flat tail of {self.vocabulary.value - 1:,} tokens")
        right.legend_ = None  # the line can pass anywhere, and the other legend names it
