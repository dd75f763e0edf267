"""`diff`: where two runs over the same tokens chose different experts."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moelab.host import on_host
from moelab.traces import sets
from moelab.traces.display import printable
from moelab.traces.fields import chunks
from moelab.traces.table import Columns, Table, plural
from moelab.traces.trace import RoutingTrace, ids_of


@dataclass(frozen=True, eq=False, repr=False)
class Flips(Table):
    """One row for each token and layer at which the sets differ, token after token. All are [N].

    Attributes:
        token: its place in the traces.
        layer: the model's own number.
        first: bool, whether this is the token's first flip.
        margin_a, margin_b: `trace.margins()` there, or None for a trace without margins.
    """

    token: Tensor
    layer: Tensor
    first: Tensor
    margin_a: Tensor | None
    margin_b: Tensor | None

    def to_dict(self) -> dict[str, Any]:
        return {name: value.numpy().copy() for name, value in vars(self).items() if value is not None}

    def _title(self) -> str:
        return f"Flips: {len(self.token):,}"


@on_host
@dataclass(frozen=True, eq=False, repr=False)
class RoutingDiff(Table):
    """What `diff` returns. As a table it has a row for each layer.

    Attributes:
        layers: the model's numbers of the L layers that both traces have, ascending.
        differs: [T,L] bool, True at a flip: the token's set of experts differs in that layer.
        share: [L] float64, the share of tokens that flip.
        overlap: [L] float64, the mean share of a token's experts that both traces chose. Of two sets of
            unequal size the larger counts, and a token with no expert in either is left out.
        first_layer: [T] int64, the number of the layer of each token's first flip, or -1 if it has none.
        margins_a, margins_b: [N] fp32, that trace's `margins()` at each of the N flips, in the order of
            `differs.nonzero()`. None for a trace without margins.
        traces: the two that were compared.
    """

    layers: tuple[int, ...]
    differs: Tensor
    share: Tensor
    overlap: Tensor
    first_layer: Tensor
    margins_a: Tensor | None
    margins_b: Tensor | None
    traces: tuple[RoutingTrace, RoutingTrace]

    def first_flips(self) -> Columns:
        """Each token's first flip, earliest layer first, with the experts that only one trace chose."""
        token = (self.first_layer >= 0).nonzero()[:, 0]
        token = token[self.first_layer[token].argsort(stable=True)]
        layer = self.first_layer[token]
        columns: dict[str, Any] = {"layer": layer.tolist(), "token": token.tolist()}
        if texts := self.traces[0].tokens or self.traces[1].tokens:
            columns["text"] = [f"'{printable(texts[at])}'".replace("\n", "↵") for at in columns["token"]]
        a, b = (
            ids_of(trace)[token, (layer[:, None] == torch.tensor(trace.layers)).nonzero()[:, 1]].tolist()
            for trace in self.traces
        )
        for name, ours, theirs in (("only_a", a, b), ("only_b", b, a)):
            columns[name] = [sorted(set(x) - {-1, *y}) for x, y in zip(ours, theirs, strict=True)]
        total = plural(len(self.differs), "token")
        if not len(token):
            return Columns(f"No layer differs: both traces choose the same experts for {total}", columns)
        return Columns(
            f"The first layer that differs is {int(layer[0])}, in {int((layer == layer[0]).sum()):,} of "
            f"{total}. Over all layers: {plural(len(token), 'token')}, each at its first flip",
            columns,
        )

    def flips(self) -> Flips:
        """A table of the flips themselves. It takes about 25 bytes for each."""
        token, column = self.differs.nonzero().unbind(1)
        layer = torch.tensor(self.layers)[column]
        return Flips(token, layer, layer == self.first_layer[token], self.margins_a, self.margins_b)

    def to_dict(self) -> dict[str, Any]:
        import pandas

        diverged = torch.searchsorted(torch.tensor(self.layers), self.first_layer[self.first_layer >= 0])
        columns = {
            "layer": list(self.layers),
            "share": self.share.tolist(),
            "overlap": self.overlap.tolist(),
            "first_flips": diverged.bincount(minlength=len(self.layers)).tolist(),
        }
        for name, margins in (("a", self.margins_a), ("b", self.margins_b)):
            if margins is not None:
                layer = np.array(self.layers)[self.differs.numpy().nonzero()[1]]
                medians = pandas.Series(margins.numpy()).groupby(layer).median()
                columns[f"median_margin_{name}"] = medians.reindex(self.layers).tolist()
        return columns

    def _title(self) -> str:
        biased = any(m is not None and (m < 0).any() for m in (self.margins_a, self.margins_b))
        note = ". Some margins are negative: experts were not chosen by logits alone" if biased else ""
        share = float(self.share.mean())
        percent = "under 0.01%" if 0 < share < 1e-4 else f"{share:.2%}"
        return (
            f"Routing diff: {int((self.first_layer >= 0).sum()):,} of {len(self.differs):,} tokens flip in "
            f"some layer, and {percent} of all expert sets differ{note}"
        )


@on_host
def diff(trace_a: RoutingTrace, trace_b: RoutingTrace) -> RoutingDiff:
    """Compare two traces of the same tokens, in the layers that both have.

    A token's experts count as a set: their order, repeats and -1 make no difference. Traces that seem to
    number their layers differently are refused. There is a warning if flips are only gaps in one trace.
    """
    a, b = ids_of(trace_a, "trace_a").numpy(), ids_of(trace_b, "trace_b").numpy()
    _check_comparable(trace_a, trace_b)
    layers = tuple(sorted(set(trace_a.layers) & set(trace_b.layers)))
    in_a, in_b = ([trace.layers.index(layer) for layer in layers] for trace in (trace_a, trace_b))
    from_zero = any(trace.layers == tuple(range(len(trace.layers))) for trace in (trace_a, trace_b))
    if from_zero and len(layers) < min(len(trace_a.layers), len(trace_b.layers)):
        only_a, only_b = (sorted(set(trace.layers) - set(layers)) for trace in (trace_a, trace_b))
        raise ValueError(
            f"only trace_a has layers {only_a}, and only trace_b has {only_b}. The one numbered from 0 may "
            "not count dense layers: give it the model's numbers, or only the common ones, with layers="
        )
    differs, gaps = np.empty((len(a), len(layers)), dtype=bool), 0
    overlap, routed = np.zeros((2, len(layers)))
    for rows in chunks((*differs.shape, a.shape[2]), sets.CHUNK):
        left, right = a[rows, in_a], b[rows, in_b]
        ours, theirs = sets.as_sets(left), sets.as_sets(right)
        both, most = sets.shared(ours, theirs), np.maximum(sets.size(ours), sets.size(theirs))
        differs[rows] = flips = both < most
        overlap += (both / most.clip(min=1)).sum(0)
        routed += (most > 0).sum(0)
        gaps += int((_is_gap(left[flips]) != _is_gap(right[flips])).sum())
    if gaps:
        warnings.warn(
            f"at {gaps:,} of the {int(differs.sum()):,} flips, one trace has only -1 or only zeros. Engines "
            "leave these for padding and for tokens that they dropped or did not capture.",
            stacklevel=3,
        )
    first_layer = np.where(differs.any(1), np.array(layers)[differs.argmax(1)], -1)
    flipped = torch.from_numpy(differs)
    return RoutingDiff(
        layers=layers,
        differs=flipped,
        share=torch.from_numpy(differs.mean(0)),
        overlap=torch.from_numpy(overlap) / torch.from_numpy(routed),
        first_layer=torch.from_numpy(first_layer),
        margins_a=trace_a.margins()[:, in_a][flipped] if trace_a.has_margins else None,
        margins_b=trace_b.margins()[:, in_b][flipped] if trace_b.has_margins else None,
        traces=(trace_a, trace_b),
    )


def _is_gap(ids: np.ndarray) -> np.ndarray:
    """Where [N,K] ids hold no choice. At top-1, a zero is one."""
    return np.asarray((ids < 0).all(1) | (~ids.any(1) & (ids.shape[1] > 1)))


def _check_comparable(a: RoutingTrace, b: RoutingTrace) -> None:
    assert a.ids is not None and b.ids is not None and a.text_ids is not None and b.text_ids is not None
    for what, ours, theirs in (
        ("number of experts", a.num_experts, b.num_experts),
        ("top-k", a.ids.shape[2], b.ids.shape[2]),
    ):
        if ours != theirs:
            raise ValueError(f"trace_a and trace_b must have the same {what}, got {ours:,} and {theirs:,}")
    if len(a.ids) != len(b.ids):
        hint = ". A generation's trace has no row for each text's last token: leave it out of the other run."
        raise ValueError(
            f"trace_a and trace_b must have the same number of tokens, got {len(a.ids):,} and {len(b.ids):,}"
            + (hint if abs(len(a.ids) - len(b.ids)) == max(len(a.labels), len(b.labels)) else "")
        )
    if not set(a.layers) & set(b.layers):
        raise ValueError(f"trace_a and trace_b must have a layer in common, got {a.layers} and {b.layers}")

    problem = "trace_a and trace_b must be of the same tokens, but"
    if a.token_ids is not None and b.token_ids is not None:
        known = (a.token_ids >= 0) & (b.token_ids >= 0)
        if len(other := (known & (a.token_ids != b.token_ids)).nonzero()):
            at = int(other[0])
            raise ValueError(
                f"{problem} token {at} has id {int(a.token_ids[at])} in one and {int(b.token_ids[at])} in "
                "the other. If two generations went apart, record one forward pass of each model on one text."
            )
    elif a.tokens is not None and b.tokens is not None:
        for at, (left, right) in enumerate(zip(a.tokens, b.tokens, strict=True)):
            if left != right:
                raise ValueError(
                    f"{problem} token {at} is {left!r:.40} in one and {right!r:.40} in the other"
                )
    elif len(a.labels) > 1 and len(b.labels) > 1:  # a dump may hold all its texts as one
        other = ((a.text_ids.diff() != 0) != (b.text_ids.diff() != 0)).nonzero()
        if len(other):
            raise ValueError(f"{problem} only one of them starts a text at token {int(other[0]) + 1}")
