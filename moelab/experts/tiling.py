"""The grouped backend's schedule, laid open."""

from typing import NamedTuple

import torch
from torch import Tensor

from moelab import checks
from moelab.experts.arguments import check_routing
from moelab.kernels.device import H100
from moelab.kernels.experts import tiles
from moelab.reference.schedule import sort_by_expert
from moelab.routing import Routing


class Schedule(NamedTuple):
    """Row tile j covers `order[start[j]:stop[j]]` for `expert[j]`, and pads them to `height[j]` rows."""

    order: Tensor  # the pairs t * K + k that have an expert, stably sorted by it
    expert: Tensor
    start: Tensor
    stop: Tensor
    height: Tensor


def tile_schedule(
    routing: Routing, *, num_experts: int, hidden: int, width: int, tile_rows: int | None = None
) -> Schedule:
    """The sort and the row tiles of the grouped up projection, for 16-bit experts of this shape on an H100.

    It needs no GPU: the tiles come from the rule that the kernels use, and the sort from the reference.
    `tile_rows` asks for another height, the same for every tile. Up to 64 tokens the kernels skip the sort;
    this still shows what it would give.
    """
    check_routing(routing)
    for name, size in (("num_experts", num_experts), ("hidden", hidden), ("width", width)):
        checks.check_int(name, size)
    if tile_rows is None:
        tokens, top_k = routing.ids.shape
        tile = tiles.sorted_tiling(tiles.Shape(tokens, top_k, num_experts, hidden, width), H100).up
        rows, low = tile.block_m, tile.block_m // 2 if tile.half else tile.block_m
    else:
        checks.check_int("tile_rows", tile_rows)
        rows = low = tile_rows
    order, table = sort_by_expert(routing.ids, num_experts, rows)
    expert, start, stop = table.unbind(dim=1)
    return Schedule(order, expert, start, stop, torch.where(stop - start <= low, low, rows))
