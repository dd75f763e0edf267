"""Top-k, top-p and min-p as one number for each row: the lowest logit that is kept. Nothing is sorted.

One program owns a row. Most cuts lie in the row's head, and are bisected in registers; `search` finds
the rest. A short row is its own head.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.device import next_power_of_2
from moelab.kernels.launch import Launcher, cached, pdl_wait
from moelab.kernels.sampling import head as heads
from moelab.kernels.sampling.bisect import after, bisect
from moelab.kernels.sampling.blocks import kept_weights
from moelab.kernels.sampling.head import (
    FINISHED_AT,
    KEPT_AT,
    LIST_AT,
    PARTS,
    SPANS_AT,
    TOP_AT,
    loads_of,
    read_head,
    span_of,
)
from moelab.kernels.sampling.head_draw import add_up_spans
from moelab.kernels.sampling.parameters import HUGE, INF, bind_unfused, read, scale_of, weigh
from moelab.kernels.sampling.search import WARPS, WHOLE, search, sweep, whole_weights


@triton.jit
def _filter(
    row: tl.tuple,
    head: tl.tuple,
    weighting: tl.tuple,
    target: tl.tensor,
    cut: tl.tensor,
    total: tl.tensor,
    pole: tl.tensor,  # as in `bisect`
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Find the highest cut that keeps at least `target` weight. The current one keeps `total`."""
    z, start, top = head
    start = tl.maximum(start, cut)
    weights = whole_weights(z, start, weighting, BY_MASS)
    in_head = tl.sum(weights)
    if in_head.to(tl.float32) >= target:
        wanted = tl.ceil(target).to(tl.int32)
        cut = bisect(z, weights, wanted, start, after(top), in_head, weighting, pole)
    elif len(row) == 3:  # a long row, with its scratch
        cut = search(row, weighting, target, (cut, start, total, in_head.to(tl.float32)), pole, BY_MASS)
    return cut


@triton.jit(do_not_specialize=["stride", "V"], do_not_specialize_on_alignment=["logits"])
def _find_cuts(
    logits: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tuple,
    top_k: tl.tuple,
    top_p: tl.tuple,
    min_p: tl.tuple,
    scratch: tl.tensor,  # [B,SCRATCH], as in head.py. The cut goes first, or NaN for a bad parameter.
    V: tl.tensor,
    SCRATCH: tl.constexpr,  # 1 for short rows
    HEAD: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    logits, scratch = logits + number * stride, scratch + number * SCRATCH
    pdl_wait(PDL)
    t, _ = read(temperature, number, 1.0, INF)
    k, good_k = read(top_k, number, 0.0, INF)
    p, good_p = read(top_p, number, 1.0, 1.0)
    m, good_m = read(min_p, number, 0.0, 1.0)
    usable, scale, cut = good_k & good_p & (p > 0) & good_m, scale_of(t), tl.full((), -INF, tl.float32)
    row = (logits, V) if SCRATCH == 1 else (logits, V, scratch + LIST_AT)
    if SCRATCH == 1:
        token = tl.arange(0, HEAD)
        z = tl.load(logits + token, token < V, other=-INF).to(tl.float32)
        start, top = after(cut), tl.maximum(tl.max(z), -HUGE)
        total = tl.sum(weigh(z, top, scale))
    else:
        z, ids, start, top, total = read_head(scratch, scale)

    if usable & (t > 0) & (top < INF) & (total > 0):  # the draw reports a row whose logits are unusable
        if top_k is not None and (k > 0) & (k < V):
            cut = _filter(row, (z, start, top), (0.0, 0.0, 1.0), k, cut, V.to(tl.float32), -1.0, False)
        if top_p is not None and p < 1:
            left = total  # top-p is a share of what top-k left
            if cut >= start:
                left = tl.sum(kept_weights(z, top, scale, cut))
            elif top_k is not None and SCRATCH > 1 and cut > -INF:
                left = sweep(row, (top, scale, 1.0), cut, cut, True)[0]
            weighting, whole = (top, scale, WHOLE / left), tl.full((), WHOLE, tl.float32)
            pole = tl.minimum(total * weighting[2], 8 * whole) + 0.01 * whole
            cut = _filter(row, (z, start, top), weighting, tl.maximum(p * whole, 1.0), cut, whole, pole, True)
        if m > 0:
            exact = top.to(tl.float64) + t.to(tl.float64) * tl.log(m).to(tl.float64)
            nearest = exact.to(tl.float32)
            cut = tl.maximum(cut, tl.where(nearest < exact, after(nearest), nearest))
    if SCRATCH > 1:
        kept = 0.0
        if usable & (cut >= start):
            kept = add_up_spans(scratch, kept_weights(z, top, scale, cut), ids, SPAN)
        tl.store(scratch + TOP_AT, top)
        tl.store(scratch + KEPT_AT, kept)
        tl.store(scratch + FINISHED_AT, 0.0)
    tl.debug_barrier()  # every warp has read the floor
    tl.store(scratch, tl.where(usable, cut, float("nan")))


def find_cuts(logits: Tensor, temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> tuple[Tensor, int]:
    """Each row's cut, and their stride. The filters are packed, and one that is None is compiled out."""
    (B, V), stride, filters = logits.shape, logits.stride(0), (temperature, top_k, top_p, min_p)
    if B > 1 and stride == 0 and not any(f and len(f) == 2 and f[1] for f in filters):  # one row, expanded
        return find_cuts(logits[:1], *filters)[0], 0
    find_floors, list_heads, cut, width, parts = _bind(logits.device, V, top_p is not None)
    scratch = logits.new_empty(B * width, dtype=torch.float32)
    if width > 1:
        find_floors(B, logits, stride, top_k, scratch)
        list_heads(B * parts, logits, stride, temperature, scratch)
    cut(B, logits, stride, *filters, scratch)
    return scratch, width


@cached
def _bind(device: torch.device, V: int, by_mass: bool) -> tuple[Launcher, Launcher, Launcher, int, int]:
    """The three kernels, the floats of scratch for a row, and the second kernel's programs for a row."""
    head = min(heads.HEAD.value, max(next_power_of_2(V), 128))
    sizes = {"V": V, "SCRATCH": SPANS_AT.value + 2 * span_of(V) if head < V else 1}
    warps = max(1, WARPS.value * head // heads.HEAD.value)
    return (
        bind_unfused(heads.find_floors, device, **sizes, num_warps=8),
        bind_unfused(
            heads.list_heads, device, **sizes, LOADS=loads_of(V), BY_MASS=by_mass, num_warps=heads.WARPS.value
        ),
        bind_unfused(_find_cuts, device, **sizes, HEAD=head, SPAN=span_of(V), num_warps=warps),
        sizes["SCRATCH"],
        PARTS.value,
    )
