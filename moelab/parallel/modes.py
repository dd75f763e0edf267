"""The four modes: which part of the experts a rank keeps, and which strategies can serve it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.checks import check_choice
from moelab.layer import MoE
from moelab.layout import split
from moelab.parallel import widths
from moelab.quantized import Quantized
from moelab.weights import ExpertWeights

STRATEGIES = ("one_sided", "two_sided", "allgather", "allreduce")


class Mode(NamedTuple):
    own_tokens: bool  # or all ranks have the same ones
    own_experts: bool  # or each rank has a slice of every expert's width
    strategies: tuple[str, ...]
    situation: str


MODES = {
    "DEP": Mode(True, True, STRATEGIES[:3], "each rank has its own tokens, which must travel"),
    "TEP": Mode(False, True, ("allreduce",), "all ranks have the same tokens, so only results travel"),
    "DTP": Mode(True, False, ("allgather",), "every rank has a slice of every expert, so needs every token"),
    "TTP": Mode(False, False, ("allreduce",), "all ranks have the same tokens, so only results travel"),
}


def check_mode(mode: str, comm: str) -> None:
    check_choice("mode", mode, MODES)
    check_choice("comm", comm, ("auto", *STRATEGIES))
    if comm not in ("auto", *MODES[mode].strategies):
        allowed = " or ".join(map(repr, MODES[mode].strategies))
        raise ValueError(
            f"comm {comm!r} cannot serve mode {mode}, where {MODES[mode].situation}: use {allowed}"
        )


def check_divisible(layer: MoE, mode: str, ranks: int) -> None:
    if not MODES[mode].own_experts:
        widths.check_sliceable(layer.expert_weights, mode, ranks)
    elif (size := layer.num_experts) < ranks:
        raise ValueError(
            f"mode {mode} shares out the layer's num_experts, {size}, which is too few for {ranks} ranks"
        )


def slots_of(slots: int, mode: str, ranks: int) -> list[range]:
    return split(slots, ranks) if MODES[mode].own_experts else [range(slots)] * ranks


def cut(weights: ExpertWeights, mode: str, rank: int, ranks: int, row: Sequence[int] = ()) -> ExpertWeights:
    """One rank's part of a layer's experts. A placement's `row` has the expert in each slot."""
    experts, _, width = weights.down.shape
    if MODES[mode].own_experts:
        own = split(len(row) or experts, ranks)[rank]
        held = list(row[own.start : own.stop]) if row else slice(own.start, own.stop)
        return along_experts(weights, lambda t: t[held])
    own = widths.slices_of(width, widths.unit_of(weights), ranks)[rank]

    def narrow(t: Tensor, size: int) -> Tensor:
        kept = widths.entries(own, size)
        return t.narrow(2, kept.start, len(kept))

    bias = weights.down_bias if rank == 0 else None  # it must be added once
    return widths.along_width(weights, narrow)._replace(down_bias=bias)


def along_experts(weights: ExpertWeights, move: Callable[[Tensor], Tensor]) -> ExpertWeights:
    """With `move` done to every tensor that has an entry for each expert."""
    moved: Any = (
        t.map_experts(move) if isinstance(t, Quantized) else move(t) if isinstance(t, Tensor) else t
        for t in weights
    )
    return ExpertWeights(*moved)


def join(
    part: ExpertWeights, layer: MoE, mode: str, ranks: int, row: Sequence[int], all_gather: Callable
) -> ExpertWeights:
    """The whole of `layer`'s experts, from each rank's `part`: the inverse of `cut`."""

    def gather(t: Tensor, axis: int, sizes: list[int]) -> Tensor:
        t = t.movedim(axis, 0)
        padded = torch.cat([t, t.new_zeros(max(sizes) - len(t), *t.shape[1:])])
        parts = all_gather([padded.flatten(1)])[0].view(ranks, *padded.shape)
        return torch.cat([own[:size] for own, size in zip(parts, sizes, strict=True)]).movedim(0, axis)

    if MODES[mode].own_experts:
        sizes = [len(own) for own in split(len(row) or layer.num_experts, ranks)]
        first = [row.index(expert) for expert in range(layer.num_experts)] if row else slice(None)
        return along_experts(part, lambda t: gather(t, 0, sizes)[first])
    slices = widths.slices_of(layer.width, widths.unit_of(part), ranks)
    part = widths.along_width(
        part, lambda t, size: gather(t, 2, [len(widths.entries(own, size)) for own in slices])
    )
    if part.gate_up_bias is None:
        return part
    bias = part.gate_up_bias.new_empty(0, layer.hidden) if part.down_bias is None else part.down_bias
    return part._replace(down_bias=gather(bias, 0, [layer.num_experts] + [0] * (ranks - 1)))
