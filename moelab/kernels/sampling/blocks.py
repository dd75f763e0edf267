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


@triton.jit
def lay_out(z: tl.tensor, peak: tl.tensor, mass: tl.tensor, scale: tl.tensor, cut: tl.tensor) -> tl.tuple:
    """Where each of a block's tokens ends on the block's line, and the line's length."""
    lengths = to_lengths(kept_weights(z, peak, scale, cut), mass)
    return tl.cumsum(lengths), tl.sum(lengths)


@triton.jit
def draw_from_sums(
    ids: tl.tensor,
    logprobs: tl.tensor,
    row: tl.tensor,
    logits: tl.tensor,  # the row's
    sums: tl.tensor,
    bits: tl.tensor,
    t: tl.tensor,
    cut: tl.tensor,
    usable: tl.tensor,
    V: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    LOWEST: tl.constexpr,  # of the logits' dtype: a mask, as -inf is
    guess: tl.tuple = None,  # a block, its sums and its `lay_out`: nothing is stored if another is chosen
) -> None:
    """Choose a block, and then a token in it. Store the token, and the row's own top logit and mass."""
    sums += row * (blocks + 1) * 2
    scale, each = scale_of(t), tl.arange(0, BLOCKS)
    uniform = tl.where(t == 0, 0, bits).to(tl.float64) * 2.0**-53  # greedy is the first token at the top
    tops, masses = fetch(sums + each * 2, each < blocks, -INF), fetch(sums + each * 2 + 1, each < blocks, 0.0)
    top = tl.max(tops)
    usable = usable & (cut == cut) & (top > LOWEST) & (top < INF)
    cut = tl.where(t == 0, top, cut)
    masses *= kept_weights(tops, top, scale, cut)
    total = tl.sum(masses)
    usable = usable & (total > 0)
    lengths = to_lengths(masses, total)
    point = to_point(uniform, tl.sum(lengths))
    if guess is None:
        block = tl.where(usable, tl.sum((tl.cumsum(lengths) <= point).to(tl.int32)), 0)
        z = read_block(logits, block, V, BLOCK)
        peak, mass = fetch(sums + block * 2), fetch(sums + block * 2 + 1)
    else:
        block, peak, mass, ends, block_line = guess
    point -= tl.sum(tl.where(each < block, lengths, 0))
    length = to_lengths(mass * kept_weights(peak, top, scale, cut), total)

    if tl.where(usable, (point >= 0) & (point < length), block == 0):
        if guess is None:
            ends, block_line = lay_out(z, peak, mass, scale, cut)
        # How far the point lies into the block's share is the uniform for the second level.
        point = to_point(point.to(tl.float64) / length.to(tl.float64), block_line)
        token = block * BLOCK + tl.sum((ends <= point).to(tl.int32))
        store_token(ids, logprobs, row, tl.where(usable, token, -1), logits, t, top, total)
        store_sums(sums, 0, blocks, blocks, (top, total))
