"""How the kernels cut up their work for quantised matrices. As in `moelab.tiles`, nothing is autotuned."""

import functools

from torch import Tensor

from moelab.quantized.matrices import Quantized
from moelab.tiles import L2_SHARE, Card, Plan, Shape, Tile, cdiv, power_of_2


def loop_of(matrices: Tensor | Quantized) -> str:
    """The inner loop that multiplies by them: "fp8", "unpack", or "" for plain ones."""
    if not isinstance(matrices, Quantized):
        return ""
    return "fp8" if matrices.format in ("fp8", "fp8_block") else "unpack"


@functools.lru_cache(maxsize=1024)
def plan_quantized(
    shape: Shape, loops: tuple[str, str], card: Card, batch_invariant: bool, dense: bool
) -> Plan:
    rows = 32
    path = "dense" if dense else "unsorted" if shape.tokens <= 32 and not batch_invariant else "sorted"
    up, down = (Tile(rows, 64, 128, 4, 3) for _ in loops)
    return Plan(path, up, down, min(2, shape.experts))
