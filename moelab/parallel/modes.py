"""The four modes: which part of the experts a rank keeps, and which strategies can serve it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moelab.checks import check_choice
from moelab.layer import MoE
from moelab.layout import split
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
    what, size = ("num_experts", layer.num_experts) if MODES[mode].own_experts else ("width", layer.width)
    if size < ranks:
        raise ValueError(
            f"mode {mode} shares out the layer's {what}, {size}, which is too few for {ranks} ranks"
        )


def slots_of(slots: int, mode: str, ranks: int) -> list[range]:
    return split(slots, ranks) if MODES[mode].own_experts else [range(slots)] * ranks


def weights_of(layer: MoE) -> ExpertWeights:
    return ExpertWeights(layer.gate_up, layer.down, layer.activation, layer.gate_up_bias, layer.down_bias)


def cut(weights: ExpertWeights, mode: str, rank: int, ranks: int, row: Sequence[int] = ()) -> ExpertWeights:
    """One rank's part of a layer's experts. A placement's `row` has the expert in each slot."""
    experts, _, width = weights.down.shape
    if MODES[mode].own_experts:
        own = split(len(row) or experts, ranks)[rank]
        held = list(row[own.start : own.stop]) if row else slice(own.start, own.stop)
        return ExpertWeights(*(t[held] if isinstance(t, Tensor) else t for t in weights))  # type: ignore[arg-type]
    own = split(width, ranks)[rank]

    def rows(t: Tensor) -> Tensor:
        return torch.cat([half[:, own.start : own.stop] for half in t.split(width, dim=1)], dim=1)

    return weights._replace(
        gate_up=rows(weights.gate_up),
        down=weights.down[..., own.start : own.stop],
        gate_up_bias=None if weights.gate_up_bias is None else rows(weights.gate_up_bias),
        down_bias=weights.down_bias if rank == 0 else None,  # it must be added once
    )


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
        whole = (gather(t, 0, sizes)[first] if isinstance(t, Tensor) else t for t in part)
        return ExpertWeights(*whole)  # type: ignore[arg-type]
    widths = [len(own) for own in split(layer.width, ranks)]

    def rows(t: Tensor) -> Tensor:
        return gather(t.unflatten(1, (1 + part.gated, -1)), 2, widths).flatten(1, 2)

    part = part._replace(gate_up=rows(part.gate_up), down=gather(part.down, 2, widths))
    if part.gate_up_bias is None:
        return part
    bias = part.down.new_empty(0, layer.hidden) if part.down_bias is None else part.down_bias
    on_rank_0 = [layer.num_experts] + [0] * (ranks - 1)
    return part._replace(gate_up_bias=rows(part.gate_up_bias), down_bias=gather(bias, 0, on_rank_0))
