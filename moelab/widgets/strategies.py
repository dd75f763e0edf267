"""Next-token distributions with controls: the filters, and speculative acceptance."""

import html
from collections.abc import Sequence

import ipywidgets
import torch
from matplotlib.figure import Figure
from torch import Tensor

from moelab.checks import check_choice, check_int, check_number, check_tensor
from moelab.numerics.arguments import check_tokens
from moelab.numerics.example import example_logits
from moelab.plots import strategies
from moelab.plots.style import WIDTH, axes
from moelab.plots.text import set_legend, set_title
from moelab.sampling import sample, sampling_probs, verify_draft
from moelab.traces.display import printable
from moelab.widgets.controls import Panel, float_slider, steps

MAX_ROWS = 256
_TOP_K = (0, 1, 2, 3, 5, 10, 20, 40, 50, 100, 200, 500, 1000)
_MIN_P = (0, 0.0001, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1)
_CANDIDATES, _DRAFTS = 40, 20_000  # tokens that take part in speculation, and drafts verified for a picture
Texts = Sequence[str] | None
Logits = Tensor | str | None


def explore_sampling(
    logits: Logits = None,
    tokens: Texts = None,
    *,
    prompts: Texts = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 0.9,
    min_p: float = 0.0,
) -> ipywidgets.Widget:
    """What the filters do to `logits` [V] or [R,V], or to the example's, starting at the row of that label.

    `tokens` is each id's text, and `prompts` each row's. The controls are its `prompt` (a row's index),
    `temperature`, `top_k`, `top_p` and `min_p` attributes, and start at these arguments.
    """
    return SamplingExplorer(logits, tokens, prompts, temperature, top_k, top_p, min_p)


def explore_speculation(
    logits: Logits = None, tokens: Texts = None, *, prompts: Texts = None, noise: float = 1.0
) -> ipywidgets.Widget:
    """Verify 20,000 drafts against a row's 40 likeliest tokens. The rows are as for `explore_sampling`.

    The draft model is a stand-in: the same logits plus fixed Gaussian noise. The controls are its `prompt`,
    `noise` (the standard deviation) and `temperature` (the draft's) attributes.
    """
    return SpeculationExplorer(logits, tokens, prompts, noise)


class RowExplorer(Panel):
    """A choice of row, its prompt, more controls, a figure, and the text `key` below it."""

    def __init__(
        self, logits: Logits, tokens: Texts, prompts: Texts, controls: list, *, keep_axes: bool = False
    ) -> None:
        start = 0
        if logits is None or isinstance(logits, str):
            if tokens is not None or prompts is not None:
                raise ValueError(f"tokens and prompts describe your own logits, but logits is {logits!r}")
            example, label = example_logits(), "choice" if logits is None else logits
            check_choice("the example's row", label, example.labels)
            logits, tokens, prompts = example.logits, example.tokens, example.prompts
            start = example.labels.index(label)
        self._logits, self._tokens = _rows(logits), tokens
        check_tokens(tokens, self._logits.shape[1])
        self._prompts = _prompts(prompts, len(self._logits))
        names = [f"{i}: {printable(text[:40])}".replace("\n", "↵") for i, text in enumerate(self._prompts)]
        names = [f"row {i}" for i in range(len(names))] if prompts is None else names
        self.prompt = ipywidgets.Dropdown(
            options=[(name, i) for i, name in enumerate(names)], index=start, description="prompt"
        )
        self.text, self.key = ipywidgets.HTML(), ipywidgets.HTML()
        lines = [[self.prompt, self.text], *(controls[i : i + 2] for i in range(0, len(controls), 2))]
        for control in (self.prompt, *controls):
            control.style.description_width, control.layout.width = "125px", "345px"
        super().__init__(lines, (WIDTH, 4.2), below=[self.key], keep_axes=keep_axes)

    def _update(self) -> None:
        text = self._prompts[self.prompt.value]
        shown = html.escape("…" * (len(text) > 80) + printable(text[-80:])).replace("\n", "↵")
        self.text.value = f'<code style="white-space:pre-wrap;margin-left:1em">{shown}</code>'

    def _spell_out(self, order: Tensor) -> None:
        """The browser has the space and the fonts that the figure lacks."""
        self.key.value = "".join(
            f'<span style="display:inline-block;margin-right:2em">id {token}: '
            f'<code style="white-space:pre-wrap">{html.escape(text)}</code></span>'
            for token, text in strategies.abridged(order, self._tokens).items()
        )


class SamplingExplorer(RowExplorer):
    def __init__(
        self,
        logits: Logits,
        tokens: Texts,
        prompts: Texts,
        heat: float,
        top_k: int,
        top_p: float,
        min_p: float,
    ) -> None:
        sampling_probs(
            torch.zeros(1, 1), temperature=heat, top_k=top_k, top_p=top_p, min_p=min_p
        )  # checks them
        self.temperature = float_slider("temperature", 0, max(2, heat), 0.05, heat)
        self.top_k, self.min_p = _filter("top-k", _TOP_K, top_k), _filter("min-p", _MIN_P, min_p)
        self.top_p = float_slider("top-p", min(0.01, top_p), 1, 0.01, top_p)
        super().__init__(logits, tokens, prompts, [self.temperature, self.top_k, self.top_p, self.min_p])

    def _draw(self, figure: Figure) -> None:
        filters = {name: getattr(self, name).value for name in ("temperature", "top_k", "top_p", "min_p")}
        order, before, after = strategies.ranked(self._logits[self.prompt.value], **filters)
        bars = axes(figure.add_axes((0.245, 0.11, 0.37, 0.78)))
        strategies.draw_tokens(bars, before, after, order, self._tokens)
        set_title(bars, strategies.summary(before, after))
        set_legend(bars, loc="center right")
        ranks = axes(figure.add_axes((0.75, 0.11, 0.23, 0.78)))
        strategies.draw_ranks(ranks, before, after)
        set_title(ranks, "The whole vocabulary")
        self._spell_out(order)


class SpeculationExplorer(RowExplorer):
    def __init__(self, logits: Logits, tokens: Texts, prompts: Texts, noise: float) -> None:
        check_number("noise", noise, 0, 100)
        self.noise = float_slider("draft's noise", 0, max(3, noise), 0.1, noise)
        self.temperature = float_slider("draft's temperature", 0, 3, 0.1, 1)
        super().__init__(logits, tokens, prompts, [self.noise, self.temperature])

    def _draw(self, figure: Figure) -> None:
        logits = self._logits[self.prompt.value].double()
        logits, ids = logits.topk(min(_CANDIDATES, len(logits)))
        noise = torch.randn(len(ids), generator=torch.Generator().manual_seed(0)) * self.noise.value
        guess, heat = (logits + noise)[None], self.temperature.value
        draft, target = sampling_probs(guess, temperature=heat)[0], logits.softmax(0)
        drafted = sample(guess.expand(_DRAFTS, -1), temperature=heat, seed=0)[:, None]
        result = verify_draft(drafted, draft.expand(_DRAFTS, 1, -1), target.expand(_DRAFTS, 2, -1), seed=0)

        ax = figure.add_axes((0.245, 0.11, 0.72, 0.78))
        strategies.plot_speculation(draft, target, drawn=result.ids[:, 0], ax=ax)
        strategies.name_tokens(ax, ids, self._tokens)  # by their ids in the whole vocabulary
        set_title(ax, f"{ax.get_title()} (measured: {result.accepted.double().mean():.1%})")
        set_legend(ax, loc="center right")
        ax.set(xlim=(0, 1.02), xlabel=f"probability among the {len(ids)} likeliest tokens")
        self._spell_out(ids)


def _filter(description: str, values: Sequence[float], start: float) -> ipywidgets.Dropdown:
    options = [(f"{value:g}" if value > 0 else "off", value) for value in sorted({*values, start})]
    return steps(description, options, start)


def _rows(logits: Tensor) -> Tensor:
    """A copy [R,V] on the CPU, checked now because an error in a callback would not be seen."""
    logits = logits[None] if isinstance(logits, Tensor) and logits.ndim == 1 else logits
    check_tensor("logits", logits, ("R", "V"))
    check_int("the number of rows in logits", len(logits), 1, MAX_ROWS)
    sample(logits, temperature=0, seed=0, backend="reference")
    return logits.detach().to("cpu", copy=True)


def _prompts(prompts: Texts, rows: int) -> list[str]:
    if prompts is None:
        return [""] * rows
    if isinstance(prompts, str) or not isinstance(prompts, Sequence):
        raise TypeError(f"prompts must be a list of texts, got {type(prompts).__name__}")
    if len(prompts) != rows:
        raise ValueError(f"prompts must have a text for each of the {rows} rows, got {len(prompts)}")
    return [str(text) for text in prompts]
