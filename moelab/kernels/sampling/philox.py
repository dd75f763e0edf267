"""Random bits as a pure function of a seed and a position, from Triton's Philox."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.device import cdiv
from moelab.kernels.launch import bind
from moelab.kernels.sampling.parameters import fetch, stride_of

BLOCK = 256


def seed_arguments(seed: int | Tensor, offset: int | Tensor) -> tuple[object, ...]:
    if type(seed) is type(offset) is int:
        return seed, offset, (0, 0, 0)
    own_seeds = isinstance(seed, Tensor) and seed.ndim == 1
    return seed, offset, (stride_of(seed), stride_of(offset), int(own_seeds))


@triton.jit
def bits_at(
    seed: tl.tensor, offset: tl.tensor, layout: tl.tuple, row: tl.tensor, stream: tl.tensor
) -> tl.tensor:
    """53 random bits, or -1 for a negative offset. Only rows that share a seed count their own number."""
    if seed.dtype.is_ptr():
        seed = fetch(seed + row * layout[0])
    if offset.dtype.is_ptr():
        offset = fetch(offset + row * layout[1])
    offset, number = offset.to(tl.int64) + row * 0, row * (1 - layout[2])
    low, high = offset.to(tl.uint32), (offset >> 32).to(tl.uint32)
    upper, lower, _, _ = tl.philox(seed.to(tl.int64), low, high, number.to(tl.uint32), stream.to(tl.uint32))
    return tl.where(offset >= 0, (upper.to(tl.int64) << 21) | (lower.to(tl.int64) >> 11), -1)


@triton.jit(do_not_specialize=["seed", "offset", "count", "first", "streams"])
def _random_bits(
    out: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    layout: tl.tuple,
    count: tl.tensor,
    first: tl.tensor,
    streams: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), count - 1)
    tl.store(out + at, bits_at(seed, offset, layout, at // streams, first + at % streams))


def random_bits(
    rows: int, seed: int | Tensor, offset: int | Tensor, device: torch.device, streams: range = range(1)
) -> Tensor:
    out = torch.empty(rows, len(streams), dtype=torch.int64, device=device)
    launch = bind(_random_bits, out.device, BLOCK=BLOCK, enable_fp_fusion=False)
    launch(
        cdiv(out.numel(), BLOCK), out, *seed_arguments(seed, offset), out.numel(), streams.start, len(streams)
    )
    return out
