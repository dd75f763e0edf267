"""Top-k, top-p and min-p as one number for each row: the lowest logit that is kept. Nothing is sorted.

One program owns a row. Most cuts lie in the row's head, and are bisected in registers; `search` finds
the rest. A short row is its own head.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.launch import await_inputs
from moelab.kernels.sampling import head as heads
from moelab.kernels.sampling.bisect import after, bisect
from moelab.kernels.sampling.head import PARTS, read_head
from moelab.kernels.sampling.lists import SLACK
from moelab.kernels.sampling.parameters import HUGE, INF, options_for, pack, read, scale_of, stride_of, weigh
from moelab.kernels.sampling.search import LIST, WARPS, WHOLE, search, sweep, whole_weights
from moelab.tiles import power_of_2


@triton.jit
def _filter(
    row: tl.tuple,
    head: tl.tuple,
    gauge: tl.tuple,
    target: tl.tensor,
    cut: tl.tensor,
    total: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Raise the cut, at or above which the weight is `total`, as far as leaves `target`."""
    z, start, top = head
    start = tl.maximum(start, cut)
    weights = whole_weights(z, start, gauge, BY_MASS)
    in_head = tl.sum(weights).to(tl.float32)
    if in_head >= target:
        cut = bisect(z, weights, tl.ceil(target).to(tl.int32), start, after(top), gauge)
    elif len(row) == 3:  # a long row, with its scratch
        cut = search(row, gauge, target, (cut, start, total, in_head), BY_MASS)
    return cut


@triton.jit(do_not_specialize=["stride", "V"], do_not_specialize_on_alignment=["logits"])
def _find_cuts(
    logits: tl.tensor,
    stride: tl.tensor,
    V: tl.tensor,
    temperature: tl.tuple,
    top_k: tl.tuple,
    top_p: tl.tuple,
    min_p: tl.tuple,
    lists: tl.tensor,  # [B, LIST + SLACK], each starting with the row's head; None for short rows
    parts: tl.tensor,
    cuts: tl.tensor,  # [B]: the head's floor comes in, and the cut goes out, or NaN for a bad parameter
    HEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    logits += number * stride
    await_inputs(CHAINED)
    t, _ = read(temperature, number, 1.0, INF)
    k, good_k = read(top_k, number, 0.0, INF)
    p, good_p = read(top_p, number, 1.0, 1.0)
    m, good_m = read(min_p, number, 0.0, 1.0)
    usable, scale, cut = good_k & good_p & (p > 0) & good_m, scale_of(t), tl.full((), -INF, tl.float32)
    row = (logits, V) if lists is None else (logits, V, lists + number * (LIST + SLACK))
    if lists is None:
        token = tl.arange(0, HEAD)
        z = tl.load(logits + token, token < V, other=-INF).to(tl.float32)
        start, top = after(cut), tl.maximum(tl.max(z), -HUGE)
        total = tl.sum(weigh(z, top, scale))
    else:
        z, start, top, total = read_head(row[-1], parts + number * 3 * PARTS, tl.load(cuts + number), scale)

    if usable & (t > 0) & (top < INF) & (total > 0):  # the draw reports a row whose logits are unusable
        if top_k is not None and (k > 0) & (k < V):
            cut = _filter(row, (z, start, top), (0.0, 0.0, 1.0), k, cut, V.to(tl.float32), False)
        if top_p is not None and p < 1:
            if cut >= start:  # top-p is a share of what top-k kept
                total = tl.sum(tl.where(z >= cut, weigh(z, top, scale), 0.0))
            elif top_k is not None and lists is not None and cut > -INF:
                total = sweep(row, (top, scale, 1.0), cut, cut, True)[0]
            gauge, whole = (top, scale, WHOLE / total), tl.full((), WHOLE, tl.float32)
            cut = _filter(row, (z, start, top), gauge, tl.maximum(p * whole, 1.0), cut, whole, True)
        if m > 0:
            exact = top.to(tl.float64) + t.to(tl.float64) * tl.log(m).to(tl.float64)
            nearest = exact.to(tl.float32)
            cut = tl.maximum(cut, tl.where(nearest < exact, after(nearest), nearest))
    tl.debug_barrier()  # every warp has read the floor
    tl.store(cuts + number, tl.where(usable, cut, float("nan")))


def find_cuts(
    logits: Tensor, temperature: Any, top_k: Any = None, top_p: Any = None, min_p: Any = None
) -> Tensor:
    """[B] fp32. A filter that is None is compiled out."""
    (B, V), options, given = logits.shape, options_for(logits.device), (temperature, top_k, top_p, min_p)
    if B > 1 and logits.stride(0) == 0 and not any(map(stride_of, given)):  # one row, expanded
        return find_cuts(logits[:1], *given).repeat(B)
    rows, filters = (logits, logits.stride(0), V), [pack(f) for f in given]
    cuts, lists, parts = logits.new_empty(B, dtype=torch.float32), None, None
    head = min(heads.HEAD.value, max(power_of_2(V), 128))
    if head < V:
        lists, parts = cuts.new_empty(B, LIST.value + SLACK.value), cuts.new_empty(B, 3, PARTS.value)
        heads.find_floors[(B,)](*rows, filters[1], cuts, num_warps=8, **options)
        heads.list_heads[(B * PARTS.value,)](
            *rows, filters[0], cuts, lists, lists.stride(0), parts, top_p is not None,
            num_warps=heads.WARPS.value, **options,
        )  # fmt: skip
    warps = max(1, WARPS.value * head // heads.HEAD.value)
    _find_cuts[(B,)](*rows, *filters, lists, parts, cuts, head, num_warps=warps, **options)
    return cuts
