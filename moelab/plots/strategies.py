"""Pictures of one next-token distribution: under filters, and under speculation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from torch import Tensor

from moelab.checks import INTEGERS, check_choice, check_tensor
from moelab.numerics.arguments import check_tokens
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, WIDTH, axes
from moelab.plots.text import drawable, narrow, set_legend, set_title
from moelab.sampling import sampling_probs

_BARS, _FEWEST_ROWS = 12, 6  # tokens that get a bar of their own, and rows that leave space for a legend
_LABEL_SIZE, _LABEL_WIDTH, _LONGEST = 9, 112, 32  # in points, points and characters
_RESAMPLED = "#e9a23b"


def plot_next_token(
    logits: Tensor,
    tokens: Sequence[str] | None = None,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    view: str = "tokens",
    ax: Axes | None = None,
) -> Axes:
    """The softmax of `logits` [V], and what `sample` draws from under these filters.

    The "tokens" view names the 12 likeliest, by their text in `tokens` or else by id. The "ranks" view shows
    the whole vocabulary on logarithmic axes.
    """
    check_tensor("logits", logits, ("V",))
    check_tokens(tokens, len(logits))
    check_choice("view", view, ("tokens", "ranks"))
    order, before, after = ranked(logits, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    ax = axes(ax, (WIDTH, 4.4))
    if view == "ranks":
        draw_ranks(ax, before, after)
    else:
        draw_tokens(ax, before, after, order, tokens)
    set_title(ax, summary(before, after))
    set_legend(ax, loc="beside")
    return ax


def ranked(logits: Tensor, **filters: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The ids from the likeliest down, and their probabilities before and after the filters."""
    row = logits.detach().cpu().double()
    after = sampling_probs(row[None], **filters)[0]
    order = row.argsort(descending=True, stable=True)
    return order, row.softmax(0)[order], after[order]


def summary(before: Tensor, after: Tensor) -> str:
    kept = int(after.count_nonzero())
    return f"{kept:,} of {len(before):,} tokens kept, {before[:kept].sum():.1%} of the mass"


def draw_tokens(ax: Axes, before: Tensor, after: Tensor, order: Tensor, tokens: Sequence[str] | None) -> None:
    places, own, sampled = name_tokens(ax, order, tokens), _lump(before), _lump(after)
    ax.barh(places - 0.2, own, 0.4, color=MUTED, label="the model's own")
    ax.barh(places + 0.2, sampled, 0.4, color=ACCENT, label="after the filters")
    for place, share in zip(places, sampled, strict=True):
        text = "cut" if share == 0 else "<0.1%" if share < 0.001 else f"{share:.1%}"
        color = ACCENT if share else WARNING
        ax.text(share + 0.01, place + 0.27, text, va="center", size=8, color=color, in_layout=False)
    ax.set(xlim=(0, 1.5 if narrow(ax) else 1.2), xticks=np.linspace(0, 1, 2 if narrow(ax) else 5))


def draw_ranks(ax: Axes, before: Tensor, after: Tensor) -> None:
    kept = int(after.count_nonzero())
    ranks = np.union1d(np.geomspace(1, len(before), 400).round().astype(int), [kept])
    ax.plot(ranks, before[ranks - 1], color=MUTED, linewidth=3, label="the model's own")
    ranks = ranks[ranks <= kept]
    ax.plot(ranks, after[ranks - 1], "o-", color=ACCENT, markevery=[-1], ms=4, label="after the filters")
    ax.fill_between(ranks, 1e-13, after[ranks - 1].numpy(), color=ACCENT, alpha=0.12, linewidth=0)
    ax.set(xscale="log", yscale="log", xlim=(0.8, 1.3 * len(before)), ylim=(1e-13, 3))
    ax.minorticks_off()  # these and typeset powers make a widget slow
    ax.set_xticks([rank for rank in (1, 100, 10_000, 1_000_000) if rank <= len(before)])
    ax.xaxis.set_major_formatter(lambda rank, _: f"{rank:,.0f}")
    ax.set_yticks([1, 1e-3, 1e-6, 1e-9, 1e-12], ["1", "1e-3", "1e-6", "1e-9", "1e-12"])
    ax.set(xlabel="rank of the token", ylabel="probability")


def plot_speculation(
    draft_probs: Tensor,
    target_probs: Tensor,
    tokens: Sequence[str] | None = None,
    *,
    drawn: Tensor | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Where each token's probability comes from when a draft [V] is verified against a target [V].

    `drawn` [N] is the first token of N results of `verify_draft`, whose shares are drawn as dots.
    """
    check_tensor("draft_probs", draft_probs, ("V",))
    check_tensor("target_probs", target_probs, (len(draft_probs),))
    draft, target = draft_probs.detach().cpu().double(), target_probs.detach().cpu().double()
    for name, probs in (("draft_probs", draft), ("target_probs", target)):
        if not ((probs >= 0).all() and abs(probs.sum() - 1) <= 0.02):
            raise ValueError(f"{name} must be at least 0 and sum to 1, got a sum of {probs.sum():.4g}")
    check_tokens(tokens, len(target))
    if drawn is not None:
        check_tensor("drawn", drawn, ("N",), INTEGERS)
        drawn = drawn.cpu().long()
        if not len(drawn) or drawn.min() < 0 or drawn.max() >= len(target):
            raise ValueError(f"drawn must hold some ids, all between 0 and {len(target) - 1}")

    order, both = target.argsort(descending=True, stable=True), draft.minimum(target)
    accepted, resampled, rejected = (_lump(part[order]) for part in (both, target - both, draft - both))
    ax = axes(ax, (WIDTH, 4))
    places = name_tokens(ax, order, tokens)
    parts: list[Any] = [
        ax.barh(places, accepted, color=ACCENT, label="drafted and accepted"),
        ax.barh(places, resampled, left=accepted, color=_RESAMPLED, label="drawn after a rejection"),
    ]
    hollow: dict[str, Any] = dict(fill=False, hatch="////", edgecolor=MUTED, linewidth=0)
    parts.append(ax.barh(places, rejected, left=accepted + resampled, label="drafted and rejected", **hollow))
    if drawn is not None:
        shares = _lump(drawn.bincount(minlength=len(target))[order] / len(drawn))
        label = f"share of {len(drawn):,} draws"
        parts += ax.plot(shares, places, "o", color=INK, markeredgecolor="white", label=label, clip_on=False)
    ax.set_xlim(0, 1.1 * (accepted + resampled + rejected).max())
    ax.locator_params(axis="x", nbins=1 if narrow(ax) else 5)
    set_title(ax, f"A drafted token is accepted with probability {both.sum():.1%}")
    set_legend(ax, parts, "beside")
    return ax


def _lump(values: Tensor) -> np.ndarray:
    """The first few, then the sum of the rest."""
    return torch.cat([values[:_BARS], values[_BARS:].sum()[None]])[: len(values)].numpy()


def name_tokens(ax: Axes, order: Tensor, tokens: Sequence[str] | None) -> np.ndarray:
    names = [_label(token, text) for token, text in _named(order, tokens).items()]
    if len(order) > len(names):
        names.append(f"{len(order) - len(names):,} others")
    ax.set_yticks(range(len(names)), names, parse_math=False, size=_LABEL_SIZE)
    ax.set(ylim=(max(len(names), _FEWEST_ROWS) - 0.4, -0.6), xlabel="probability")
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    return np.arange(len(names))


def abridged(order: Tensor, tokens: Sequence[str] | None) -> dict[int, str]:
    """By id, the quoted texts that `name_tokens` cannot show as they are."""
    return {i: text for i, text in _named(order, tokens).items() if text and _label(i, text) != text}


def _named(order: Tensor, tokens: Sequence[str] | None) -> dict[int, str]:
    """The ids that get a bar, and their texts as Python would write them, or "" if there is none."""
    ids = (order if len(order) == _BARS + 1 else order[:_BARS]).tolist()
    texts = () if tokens is None else tokens
    return {i: repr(str(texts[i])[:100]) if i < len(texts) and texts[i] is not None else "" for i in ids}


def _label(token: int, text: str) -> str:
    """A text that is too wide, or has characters that no font has, is cut or escaped and gets its id."""
    style, parts = FontProperties(size=_LABEL_SIZE), drawable(text)

    def fits(label: str) -> bool:
        measure = text_to_path.get_text_width_height_descent
        return len(label) <= _LONGEST and measure(label, style, ismath=False)[0] <= _LABEL_WIDTH

    if text and "".join(parts) == text and fits(text):
        return text
    ends = range(len(parts), 0, -1)
    labels = (f"{''.join(parts[:end])}{'…' * (end < len(parts))} id {token}" for end in ends)
    return next(filter(fits, labels), f"id {token}")
