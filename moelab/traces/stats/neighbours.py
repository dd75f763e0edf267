"""How often a token keeps the experts of the one before it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moelab.host import on_host
from moelab.traces import sets
from moelab.traces.counting import progress
from moelab.traces.fields import chunks
from moelab.traces.stats.counting import check_has_ids
from moelab.traces.table import Table, long_form
from moelab.traces.trace import RoutingTrace


@dataclass(frozen=True, eq=False, repr=False)
class Repetition(Table):
    """All are [L]. The shares are float64, and NaN in a layer with no `tokens`.

    Attributes:
        tokens: int64, the tokens that have experts, and follow one of their text that has too.
        share: of those tokens' experts, the share that the token before also had.
        chance: what `share` would be if they followed one another at random, with the same loads.
        same: the share of those tokens whose whole set of experts is that of the token before.
    """

    layers: tuple[int, ...]
    tokens: Tensor
    share: Tensor
    chance: Tensor
    same: Tensor

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("tokens", "share", "chance", "same")}
        return long_form({"layer": self.layers}, **values)

    def _title(self) -> str:
        share, chance = self.share.nanmean(), self.chance.nanmean()
        return f"Repetition: a token keeps {share:.1%} of the last one's experts; chance gives {chance:.1%}"


@on_host
def repetition(trace: RoutingTrace) -> Repetition:
    """How often a token keeps the experts of the one before it in its text, and what chance would give."""
    check_has_ids(trace, "repetition")
    assert trace.ids is not None and trace.text_ids is not None
    ids, (text, order) = trace.ids.numpy(), trace.text_ids.sort(stable=True)  # texts may be interleaved
    follows, depth, bins = (text.diff() == 0).numpy(), len(trace.layers), trace.num_experts + 1
    tokens, kept, same = np.zeros((3, depth), np.int64)
    loads = np.zeros((2, depth * bins), np.int64)  # of the earlier and the later tokens; bin 0 is "no expert"
    with progress(len(follows)) as bar:
        for rows in chunks((len(follows), *ids.shape[1:]), sets.CHUNK):
            run = sets.as_sets(ids[order[rows.start : rows.stop + 1].numpy()])
            before, after, sizes = run[:, :-1], run[:, 1:], sets.size(run)
            counted = follows[rows, None] & (sizes[:-1] > 0) & (sizes[1:] > 0)
            both = sets.shared(before, after)
            tokens += counted.sum(0)
            kept += (both * counted).sum(0)
            same += (counted & (both == np.maximum(sizes[:-1], sizes[1:]))).sum(0)
            for load, experts in zip(loads, (before, after), strict=True):
                cells = (experts + 1) * counted + np.arange(depth) * bins
                load += np.bincount(cells.ravel(), minlength=len(load))
            bar.update(len(both))
    earlier, later = torch.from_numpy(loads).view(2, depth, bins)[..., 1:].double()
    number, pairs = torch.from_numpy(tokens), later.sum(1)
    chance = (earlier * later).sum(1) / number / pairs
    return Repetition(
        trace.layers, number, torch.from_numpy(kept) / pairs, chance, torch.from_numpy(same).double() / number
    )
