"""The numbers that each block of a quantised row could hold, read from its own scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from moelab.quantized import Quantized
from moelab.quantized.formats import E2M1_GRID, E4M3, FORMATS, scale_values


class Block(NamedTuple):
    start: int
    stop: int
    scale: float | None  # None where the format has no block scales
    grid: Tensor  # ascending: every element times the block's scale and the global one


def row_blocks(packed: Quantized) -> list[Block]:
    """The blocks of a `Quantized` of shape [1,D]."""
    form, width = FORMATS[packed.format], packed.shape[1]
    sizes = torch.arange(127, dtype=torch.uint8).view(E4M3) if form.bits == 8 else torch.tensor(E2M1_GRID)
    elements = torch.cat([-sizes.float()[1:].flip(0), sizes.float()])
    whole = 1.0 if packed.global_scale is None else packed.global_scale.item()
    if packed.scales is None:
        return [Block(0, width, None, elements * whole)]
    return [
        Block(place * form.block, min((place + 1) * form.block, width), scale, elements * scale * whole)
        for place, scale in enumerate(scale_values(packed.scales)[0].tolist())
    ]
