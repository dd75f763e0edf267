"""The four modes: which part of the experts a rank keeps, and which strategies can serve it."""

from collections.abc import Sequence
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
