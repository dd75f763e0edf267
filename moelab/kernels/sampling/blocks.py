"""What the draws do with a block of a row's logits."""

import triton
import triton.language as tl

from moelab.kernels.sampling.parameters import HUGE, INF, LOG2_E, fetch, scale_of, weigh


@triton.jit
def read_block(logits: tl.tensor, block: tl.tensor, V: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    token = block * BLOCK + tl.arange(0, BLOCK)
    return fetch(logits + token, token < V, -INF).to(tl.float32)


@triton.jit
def kept_weights(z: tl.tensor, top: tl.tensor, scale: tl.tensor, cut: tl.tensor) -> tl.tensor:
    return tl.where(z < cut, 0.0, weigh(z, top, scale))


@triton.jit
def top_and_mass(z: tl.tensor, scale: tl.tensor, cut: tl.tensor) -> tl.tuple:
    top = tl.maximum(tl.max(tl.where(z == z, z, INF)), -HUGE)  # +inf marks a block that cannot be used
    # A sum of two floats has no order. Two rounds of them leave a quarter as many to convert.
    weights = tl.sum(tl.reshape(kept_weights(z, top, scale, cut), (z.numel // 2, 2)), 1)
    weights = tl.sum(tl.reshape(weights, (z.numel // 4, 2)), 1)
    return top, tl.sum((weights * 2.0**48).to(tl.int64)).to(tl.float32) * 2.0**-48


@triton.jit
def store_sums(sums: tl.tensor, row: tl.tensor, blocks: tl.tensor, block: tl.tensor, both: tl.tuple) -> None:
    """A block's top logit and its mass. After a row's last block come the row's own."""
    for i in tl.static_range(2):
        tl.store(sums + (row * (blocks + 1) + block) * 2 + i, both[i])


@triton.jit
def to_lengths(weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Each weight's share of a line of about 2**61 points."""
    return (weights * (2.0**61 / total)).to(tl.int64)


@triton.jit
def to_point(uniform: tl.tensor, line: tl.tensor) -> tl.tensor:
    return tl.minimum((uniform * line.to(tl.float64)).to(tl.int64), line - 1)


@triton.jit
def store_token(
    ids: tl.tensor,
    logprobs: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,  # -1 for an unusable row
    logits: tl.tensor,  # the row's
    temperature: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
) -> None:
    tl.store(ids + row, token)
    if logprobs is not None:
        gap = tl.load(logits + token, token >= 0, other=float("nan")).to(tl.float32) - top
        log_total = tl.where(temperature == 0, 0.0, tl.log(total))
        tl.store(logprobs + row, gap * scale_of(temperature) / LOG2_E - log_total)
