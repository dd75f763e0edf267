"""What each expert of a layer is for: its strongest tokens, its typical ones, its labels and its partners."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moelab.explorer.packing import rounded
from moelab.traces import RoutingTrace, stats
from moelab.traces.counting import count_by_group
from moelab.traces.display import printable
from moelab.traces.fields import number_labels
from moelab.traces.stats.tokens import Specialization
from moelab.traces.trace import ids_of

_SHOWN, _CONTEXT = 5, 5  # entries in each list; tokens on each side of an example
_CELLS = 1 << 20  # kinds of token times experts. Rarer kinds are counted together.


class Cards:
    """Call it with a layer's number."""

    def __init__(self, trace: RoutingTrace) -> None:
        self._trace = trace

    def __call__(self, layer: int) -> dict[str, Any]:
        part = self._trace.select(layers=[layer])
        part = replace(part, ids=ids_of(part).contiguous())
        columns = {
            "examples": self._examples(part),
            "typical": self._typical(part),
            "labels": self._by_label(part),
            "partners": _partners(part),
        }
        return {
            "cards": [dict(zip(columns, card, strict=True)) for card in zip(*columns.values(), strict=True)]
        }

    @functools.cached_property
    def _kinds(self) -> tuple[tuple[str, ...], Tensor]:
        if self._trace.tokens is not None or self._trace.token_ids is None:
            return self._commonest(*number_labels(self._trace.tokens or ()))
        ids, places = self._trace.token_ids.unique(return_inverse=True)
        return self._commonest([f"id {number}" for number in ids.tolist()], places)

    @functools.cached_property
    def _labels(self) -> tuple[tuple[str, ...], Tensor]:
        names, places = number_labels(self._trace.labels)
        return self._commonest(names, places[self._trace.text_ids])

    def _commonest(self, names: Sequence[str], places: Tensor) -> tuple[tuple[str, ...], Tensor]:
        """The commonest names, and each token's place among them. The other tokens share one more place."""
        order = places.bincount(minlength=len(names)).argsort(descending=True, stable=True)
        most = min(len(names), _CELLS // self._trace.num_experts)
        kept = tuple(printable(names[place]) for place in order[:most].tolist())
        return kept, order.argsort().clamp(max=most)[places]

    def _examples(self, part: RoutingTrace) -> list[list[Any]]:
        """An expert's tokens of the largest weight; without weights, some from all through the trace."""
        ids, top_k = ids_of(part).numpy().ravel(), ids_of(part).shape[2]
        if part.weights is None:
            weights = np.random.default_rng(0).random(len(ids), np.float32)
        else:
            weights = part.weights.flatten().nan_to_num(-np.inf).numpy()  # NaN comes last

        def strongest(pairs: np.ndarray) -> list[np.ndarray]:
            pairs = pairs[np.lexsort((-weights[pairs], ids[pairs]))]
            starts = ids[pairs].searchsorted(np.arange(part.num_experts))
            return [own[:_SHOWN] for own in np.split(pairs, starts)[1:]]

        # Sorting every pair is slow, so a sample first gives each expert a weight to beat.
        sample = strongest(np.arange(0, len(ids), 8 * top_k + 1))
        floors = np.array(
            [*(weights[own[-1]] if len(own) == _SHOWN else -np.inf for own in sample), np.inf], np.float32
        )
        found = []
        for own in strongest(np.flatnonzero(weights >= floors.take(ids, mode="wrap"))):
            values = [None] * len(own) if part.weights is None else rounded(torch.from_numpy(weights[own]))
            tokens = (own // top_k).tolist()
            found.append([[t, value, *self._context(t)] for t, value in zip(tokens, values, strict=True)])
        return found

    def _context(self, token: int) -> list[str]:
        """The text before the token, its own, and that after it."""
        words, texts = self._trace.tokens, self._trace.text_ids
        if words is None or texts is None:
            return ["", f"token {token:,}", ""]
        start = max(0, token - _CONTEXT)
        near = texts.numpy()[start : token + _CONTEXT + 1].tolist()
        own = [
            word * (text == near[token - start])
            for word, text in zip(words[start : start + len(near)], near, strict=True)
        ]
        before, after = "".join(own[: token - start])[-40:], "".join(own[token - start + 1 :])[:40]
        return [printable(before), printable(words[token]), printable(after)]

    def _typical(self, part: RoutingTrace) -> list[list[Any]]:
        """Kinds of token, ranked by their surplus in standard deviations: lift alone favours rare ones."""
        if not (found := _specialization(part, *self._kinds)).labels:
            return [[]] * part.num_experts
        counts, lift = found.counts[0, :-1], found.lift[0, :-1]
        surplus = (counts.sqrt() * (lift - 1) / lift.sqrt()).where((counts > 1) & (lift > 1), 0)
        seen = self._kinds[1].bincount()[:, None].expand(-1, part.num_experts)
        return _best(surplus, found.labels, counts, seen, lift)

    def _by_label(self, part: RoutingTrace) -> list[list[Any]]:
        if len((found := _specialization(part, *self._labels)).labels) < 2:
            return [[]] * part.num_experts
        share = (found.counts[0] / found.counts[0].sum(0))[:-1]
        return _best(share, found.labels, share, found.lift[0, :-1])


def _specialization(part: RoutingTrace, names: tuple[str, ...], places: Tensor) -> Specialization:
    """`stats.specialization` of labels that are numbered already. Its last row is for those with no name."""
    return Specialization(part.layers, names, count_by_group(part, places, len(names) + 1).transpose(0, 1))


def _partners(part: RoutingTrace) -> list[list[Any]]:
    shares = stats.coactivation(part).conditional[0].fill_diagonal_(0).T
    return _best(shares, range(part.num_experts), shares)


def _best(scores: Tensor, names: Any, *columns: Tensor) -> list[list[Any]]:
    """Each expert's rows with the highest positive `scores` [rows,E]: their names and their `columns`."""
    best, rows = scores.nan_to_num().T.contiguous().topk(min(_SHOWN, len(scores)))
    values = rounded(torch.stack([column.T.gather(1, rows).double() for column in columns], dim=2))
    return [
        [[names[row], *value] for row, value, score in zip(*card, strict=True) if score > 0]
        for card in zip(rows.tolist(), values, best.tolist(), strict=True)
    ]
