"""Pictures of one next-token distribution: under filters, and under speculation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import font_manager
from matplotlib.axes import Axes
from torch import Tensor

from moelab.checks import INTEGERS, check_choice, check_tensor
from moelab.ops.sample import sampling_probs
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, axes

_BARS, _LONGEST = 12, 18  # tokens that get a bar of their own, and characters shown of each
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
    row = logits.detach().cpu().double()[None]
    after = sampling_probs(row, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)[0]
    order = row[0].argsort(descending=True, stable=True)
    before, after = row[0].softmax(0)[order], after[order]
    kept = int(after.count_nonzero())
    ax = axes(ax, (6, 4))
    if view == "ranks":
        _draw_ranks(ax, before, after, kept)
    else:
        places, sampled = _name_rows(ax, order, tokens), _lump(after)
        ax.barh(places - 0.2, _lump(before), 0.4, color=MUTED, label="the model's own")
        ax.barh(places + 0.2, sampled, 0.4, color=ACCENT, label="after the filters")
        for place, share in zip(places, sampled, strict=True):
            text = "cut" if share == 0 else "<0.1%" if share < 0.001 else f"{share:.1%}"
            x = max(share, _lump(before)[place]) + 0.01
            ax.text(x, place, text, va="center", size=8, color=ACCENT if share else WARNING).set_in_layout(
                False
            )
        ax.set(xlim=(0, 1.13), xticks=np.linspace(0, 1, 5))
        ax.legend(loc="center right", frameon=False, fontsize=9)
    ax.set_title(f"{kept:,} of {len(before):,} tokens kept, {before[:kept].sum():.1%} of the mass", size=11)
    return ax


def _draw_ranks(ax: Axes, before: Tensor, after: Tensor, kept: int) -> None:
    ranks = np.union1d(np.geomspace(1, len(before), 400).round().astype(int), [kept])
    ax.plot(ranks, before[ranks - 1], color=MUTED, linewidth=3, label="the model's own")
    ranks = ranks[ranks <= kept]
    ax.plot(ranks, after[ranks - 1], "o-", color=ACCENT, markevery=[-1], ms=4, label="after the filters")
    ax.fill_between(ranks, 1e-13, after[ranks - 1].numpy(), color=ACCENT, alpha=0.12, linewidth=0)
    ax.set(xscale="log", yscale="log", xlim=(0.8, 1.3 * len(before)), ylim=(1e-13, 3))
    ax.minorticks_off()  # these and typeset powers make a widget slow
    ax.xaxis.set_major_formatter(lambda rank, _: f"{rank:,.0f}")
    ax.set_yticks([1, 1e-3, 1e-6, 1e-9, 1e-12], ["1", "1e-3", "1e-6", "1e-9", "1e-12"])
    ax.set(xlabel="rank of the token", ylabel="probability")
    ax.legend(loc="upper right", frameon=False, fontsize=9)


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
    ax = axes(ax, (8, 4))
    places = _name_rows(ax, order, tokens)
    parts: list[Any] = [
        ax.barh(places, accepted, color=ACCENT, label="drafted and accepted"),
        ax.barh(places, resampled, left=accepted, color=_RESAMPLED, label="drawn after a rejection"),
    ]
    hollow: dict[str, Any] = dict(fill=False, hatch="////", edgecolor=MUTED, linewidth=0)
    parts.append(ax.barh(places, rejected, left=accepted + resampled, label="drafted and rejected", **hollow))
    if drawn is not None:
        shares = _lump(drawn.bincount(minlength=len(target))[order] / len(drawn))
        label = f"share of {len(drawn):,} verified tokens"
        parts += ax.plot(shares, places, "o", color=INK, markeredgecolor="white", label=label, clip_on=False)
    ax.set_xlim(0, 1.1 * (accepted + resampled + rejected).max())
    ax.set_title(f"A drafted token is accepted with probability {both.sum():.1%}", size=11)
    ax.legend(handles=parts, loc="center right", frameon=False, fontsize=9)
    return ax


def check_tokens(tokens: Any, width: int) -> None:
    """There may be fewer texts than logits, since models pad their vocabulary."""
    if tokens is None:
        return
    if isinstance(tokens, str) or not isinstance(tokens, Sequence | np.ndarray):
        raise TypeError(f"tokens must be a list of each token's text, got {type(tokens).__name__}")
    if len(tokens) > width:
        raise ValueError(f"tokens must have at most {width:,} texts, one for each id, got {len(tokens):,}")


def _lump(values: Tensor) -> np.ndarray:
    """The first few, then the sum of the rest."""
    return torch.cat([values[:_BARS], values[_BARS:].sum()[None]])[: len(values)].numpy()


def _name_rows(ax: Axes, order: Tensor, tokens: Sequence[str] | None) -> np.ndarray:
    names = [_quote(tokens, token) for token in order[: _BARS + 1].tolist()]
    if len(order) > len(names):
        names[-1] = f"{len(order) - _BARS:,} others"
    ax.set_yticks(range(len(names)), names, parse_math=False, size=9)
    ax.set(ylim=(len(names) - 0.4, -0.6), xlabel="probability")
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    return np.arange(len(names))


def _quote(tokens: Sequence[str] | None, token: int) -> str:
    """As Python would write it, with an escape for each character that the font lacks."""
    if tokens is None or token >= len(tokens) or tokens[token] is None:
        return f"id {token}"
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    text = "".join(
        c if font.get_char_index(ord(c)) else ascii(c)[1:-1] for c in repr(str(tokens[token])[:50])
    )
    return text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"
