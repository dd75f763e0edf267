"""What needs each token's experts: which fire together, and which follow a label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moelab.host import on_host
from moelab.traces.counting import CHUNK, count_by_group, progress
from moelab.traces.fields import number_labels
from moelab.traces.integers import Integer
from moelab.traces.stats.counting import check_has_ids, check_size
from moelab.traces.stats.totals import bits
from moelab.traces.table import Table, long_form, plural
from moelab.traces.trace import RoutingTrace


@dataclass(frozen=True, eq=False, repr=False)
class Coactivation(Table):
    """`counts` [L,E,E] int64 is the tokens that visit both experts; its diagonal, those that visit one.

    `tokens` [L] is the tokens that visit any.
    """

    layers: tuple[int, ...]
    tokens: Tensor
    counts: Tensor

    @property
    def conditional(self) -> Tensor:
        """[L,E,E] float64: of the row expert's tokens, the share that also visit the column expert."""
        return self.counts.double() / self.counts.diagonal(dim1=1, dim2=2)[..., None]

    @property
    def correlation(self) -> Tensor:
        """[L,E,E] float64: Pearson's, between visits. NaN for an expert that no token, or each, visits."""
        both = self.counts.double() / self.tokens[:, None, None]
        one = both.diagonal(dim1=1, dim2=2)
        spread = (one * (1 - one)).sqrt()
        spread = spread.where(spread > 0, torch.nan)
        return (both - one[:, :, None] * one[:, None]) / spread[:, :, None] / spread[:, None]

    def to_dict(self) -> dict[str, Any]:
        experts = range(self.counts.shape[1])
        axes = {"layer": self.layers, "expert": experts, "other": experts}
        return long_form(axes, tokens=self.counts, conditional=self.conditional, correlation=self.correlation)

    def _title(self) -> str:
        return "Co-activation: each layer's most correlated pair, of those that share a token"

    def _summary(self) -> dict[str, Any]:
        experts = self.counts.shape[1]
        scores = self.correlation.where(self.counts.triu(1) > 0, torch.nan).nan_to_num(-2)
        best, pair = scores.flatten(1).max(1)
        columns = long_form(
            {"layer": self.layers},
            expert=pair // experts,
            other=pair % experts,
            tokens=self.counts.flatten(1).gather(1, pair[:, None]),
            correlation=best,
        )
        return {name: column[(best > -2).numpy()] for name, column in columns.items()}


@on_host
def coactivation(trace: RoutingTrace, layer: Integer | None = None) -> Coactivation:
    """How often two experts serve the same token, in each layer or in one. A repeated id counts once."""
    check_has_ids(trace, "co-activation")
    trace = trace if layer is None else trace.select(layers=[layer])
    assert trace.ids is not None
    (count, depth, top_k), bins = trace.ids.shape, trace.num_experts + 1  # bin 0 is "no expert"
    check_size("pass one layer", layers=depth, experts=trace.num_experts, others=trace.num_experts)
    counts, tokens = torch.zeros(depth, bins, bins, dtype=torch.int64), torch.zeros(depth, dtype=torch.int64)
    with progress(count) as bar:
        for chunk in trace.ids.split(max(1, CHUNK // 4 // top_k)):
            for index in range(depth):
                ids = (chunk[:, index].contiguous().T + 1).contiguous()  # [K,n]
                tokens[index] += ids.amax(0).count_nonzero()
                for k in range(1, top_k):
                    ids[k] *= (ids[:k] ^ ids[k]).amin(0).sign()  # 0 where an earlier id is the same
                wide = ids.long()
                for k in range(top_k):
                    cells = (wide[k] * bins + wide[k:]).view(-1)
                    counts[index].view(-1).scatter_add_(0, cells, counts.new_ones(1).expand(len(cells)))
            bar.update(len(chunk))
    counts = counts[:, 1:, 1:] + counts[:, 1:, 1:].mT
    counts.diagonal(dim1=1, dim2=2).floor_divide_(2)
    return Coactivation(trace.layers, tokens, counts)


@dataclass(frozen=True, eq=False, repr=False)
class Specialization(Table):
    """`counts` is [L,labels,E] int64."""

    layers: tuple[int, ...]
    labels: tuple[str | int, ...]
    counts: Tensor

    @property
    def lift(self) -> Tensor:
        """[L,labels,E] float64: the expert's share of the label's load, over its share of all load."""
        counts = self.counts.double()
        overall = counts.sum(1, keepdim=True) / counts.sum((1, 2), keepdim=True)
        return counts / counts.sum(2, keepdim=True) / overall

    @property
    def bits(self) -> Tensor:
        """[L] float64: the mutual information of a pair's label and its expert."""
        apart = bits(self.counts.sum(1)) + bits(self.counts.sum(2))
        return (apart - bits(self.counts.flatten(1))).clamp(min=0)

    def to_dict(self) -> dict[str, Any]:
        labels, experts = np.array(self.labels, dtype=object), range(self.counts.shape[2])
        axes = {"layer": self.layers, "label": labels, "expert": experts}
        return long_form(axes, pairs=self.counts, lift=self.lift)

    def _title(self) -> str:
        return f"Specialisation: the bits that an expert tells of {plural(len(self.labels), 'label')}"

    def _summary(self) -> dict[str, Any]:
        return long_form({"layer": self.layers}, bits=self.bits, at_most=bits(self.counts.sum(2)))


@on_host
def specialization(
    trace: RoutingTrace, labels: Any = None, *, layer: Integer | None = None
) -> Specialization:
    """How each expert's load divides among labels: the texts', or one string or integer for each token.

    With many labels, such as `trace.tokens`, all layers may be over the limit: then pass one `layer`.
    """
    check_has_ids(trace, "specialisation")
    trace = trace if layer is None else trace.select(layers=[layer])
    assert trace.text_ids is not None
    if labels is None:
        names, group = number_labels(trace.labels)
        group = group[trace.text_ids]
    else:
        names, group = number_labels(_token_labels(labels, len(trace.text_ids)))
    sizes = dict(layers=len(trace.layers), labels=len(names), experts=trace.num_experts)
    check_size("pass one layer as layer=, or merge the rare labels into one", **sizes)
    return Specialization(trace.layers, names, count_by_group(trace, group, len(names)).transpose(0, 1))


def _token_labels(labels: Any, count: int) -> Sequence[Any]:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(labels, list | tuple | range):
        raise TypeError(f"labels must be a list or array with one label a token, got {labels!r:.80}")
    if len(labels) != count:
        raise ValueError(f"labels must have one label for each of {count:,} tokens, got {len(labels):,}")
    for kind in set(map(type, labels)):
        if not issubclass(kind, str | int | np.integer | np.bool_):
            raise TypeError(f"labels must be strings or integers, got a {kind.__name__}")
    return labels
