"""Slices of the experts' width I, for the modes DTP and TTP. A quantised block is never cut."""

import math
from collections.abc import Callable

from torch import Tensor

from moelab.kernels.device import cdiv
from moelab.layout import split
from moelab.quantized import Quantized
from moelab.quantized.formats import FORMATS
from moelab.quantized.matrices import assemble, by_bytes
from moelab.weights import ExpertWeights

Move = Callable[[Tensor, int], Tensor]  # (a tensor whose axis 2 runs along I, the units of I in one entry)


def unit_of(weights: ExpertWeights) -> int:
    """The narrowest slice: whole blocks of the matrices, and of the activations between them."""
    sizes = [FORMATS[weights.gate_up.format].height] if isinstance(weights.gate_up, Quantized) else []
    if isinstance(weights.down, Quantized):
        sizes += [
            FORMATS[name].block or 1 for name in (weights.down.format, weights.down.input_format) if name
        ]
    return math.lcm(*sizes)


def check_sliceable(weights: ExpertWeights, mode: str, ranks: int) -> None:
    width, unit = weights.down.shape[2], unit_of(weights)
    if cdiv(width, unit) < ranks:
        blocks = f" in quantised blocks of {unit}," * (unit > 1)
        raise ValueError(
            f"mode {mode} shares out the layer's width, {width},{blocks} which is too few for {ranks} ranks"
        )
    height = FORMATS[weights.gate_up.format].height if isinstance(weights.gate_up, Quantized) else 1
    if weights.gated and not weights.interleaved and width % height:
        raise ValueError(
            f"mode {mode} needs a width that is a multiple of {height} in {weights.gate_up.format}, "
            f"got {width}: one block holds both gate and up rows"
        )


def slices_of(width: int, unit: int, ranks: int) -> list[range]:
    return [range(own.start * unit, min(own.stop * unit, width)) for own in split(cdiv(width, unit), ranks)]


def entries(own: range, size: int) -> range:
    """Where a slice of the width lies in a tensor with `size` of it to an entry."""
    return range(own.start // size, cdiv(own.stop, size))


def along_width(weights: ExpertWeights, move: Move) -> ExpertWeights:
    """With `move` done to every tensor that runs along the width; to the gate and the up rows alike."""
    sides = 2 if weights.gated and not weights.interleaved else 1  # runs of rows

    def rows(t: Tensor, size: int) -> Tensor:
        if not weights.interleaved:
            return move(t.unflatten(1, (sides, -1)), size).flatten(1, 2)
        # One of I is a pair of rows, so a block of `size` rows covers half as many.
        return move(t.unflatten(1, (1, -1, 1 if size > 1 else 2)), cdiv(size, 2)).flatten(1, 3)

    gate_up, down = weights.gate_up, weights.down
    if isinstance(gate_up, Quantized):
        scale = gate_up.global_scale
        # A scale for the whole gate and one for the whole up rows need no cutting. Finer ones do.
        if scale is not None and scale.shape[1] > sides:
            scale = rows(scale.repeat_interleave(gate_up.shape[1] // scale.shape[1], dim=1), 1).contiguous()
        gate_up = _repacked(gate_up, rows, 1, FORMATS[gate_up.format].height, scale)
    else:
        gate_up = rows(gate_up, 1)
    if isinstance(down, Quantized):
        form = FORMATS[down.format]
        down = _repacked(down, move, 8 // form.bits, form.block, down.global_scale)
    else:
        down = move(down, 1)
    bias = None if weights.gate_up_bias is None else rows(weights.gate_up_bias, 1)
    return weights._replace(gate_up=gate_up, down=down, gate_up_bias=bias)


def _repacked(w: Quantized, move: Move, per_value: int, per_scale: int, scale: Tensor | None) -> Quantized:
    values = by_bytes(lambda t: move(t, per_value), w.values)
    scales = None if w.scales is None else by_bytes(lambda t: move(t, per_scale), w.scales)
    return assemble(w.format, w.fp4_activations, values, scales, scale, w.input_scale)
