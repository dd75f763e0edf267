"""Random bits as a pure function of a seed and a position: Philox 4x32-10 (Salmon et al., 2011)."""

import torch
from torch import Tensor

WORD = 2**32 - 1


def philox(key: tuple[Tensor, Tensor], counter: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Four random 32-bit words from a key of two and a counter of four, each held in an int64."""
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        left, right = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # these wrap, which leaves their 64 bits right
        c0, c1, c2, c3 = (w & WORD for w in ((right >> 32) ^ c1 ^ k0, right, (left >> 32) ^ c3 ^ k1, left))
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def random_bits(
    rows: int, seed: int | Tensor, offset: int | Tensor, device: torch.device, streams: range = range(1)
) -> Tensor:
    """[B, streams] integers in [0, 2**53), or -1 where the offset is negative.

    Rows that share one seed are told apart by their number. Rows with a seed each are not.
    """
    own_seeds = isinstance(seed, Tensor) and seed.ndim == 1
    row = torch.arange(rows, device=device)[:, None] * (not own_seeds)
    stream = torch.arange(streams.start, streams.stop, device=device)
    seed, offset = (v.long().reshape(-1, 1) if isinstance(v, Tensor) else row * 0 + v for v in (seed, offset))
    high, low, _, _ = philox((seed, seed >> 32), (offset & WORD, (offset >> 32) & WORD, row, stream))
    return torch.where(offset >= 0, (high << 21) | (low >> 11), -1)
