"""NVIDIA's timings of TensorRT-LLM's one-sided all-to-all on a GB200 NVL72. None of them is ours.

From "Optimizing MoE Communication with One-Sided AlltoAll Over NVLink", in NVIDIA/TensorRT-LLM at commit
27285e79, docs/source/blogs/tech_blog/blog18_*.md. H is 7168, with top-8 of 256 experts, in bf16, under a
perfectly balanced router. NVIDIA counts min(R, K) copies of a token, the one that stays on its rank included,
and leaves out the ids and weights.
"""

from typing import NamedTuple

HIDDEN, TOP_K = 7168, 8
TOKENS = tuple(2**power for power in range(12))  # a rank

# For each phase and number of ranks, the microseconds at each of TOKENS.
MICROSECONDS = {
    "dispatch": {
        8: (18.9, 18.4, 18.1, 17.6, 18.5, 18.2, 22.3, 31.7, 50.8, 89.5, 166.3, 311.8),
        16: (18.8, 19.1, 18.5, 18.9, 18.4, 20.2, 24.1, 34.6, 54.8, 97.1, 181.2, 343.3),
        32: (19.8, 19.7, 19.6, 19.4, 18.9, 21.1, 26.2, 37.8, 61.5, 109.6, 197.5, 373.7),
        64: (27.8, 24.8, 29.1, 20.4, 20.6, 23.1, 28.8, 41.6, 65.3, 115.7, 209.4, 399.2),
    },
    "combine": {
        8: (31.0, 31.1, 31.4, 31.4, 32.6, 32.7, 34.1, 38.1, 53.0, 91.7, 175.6, 322.6),
        16: (30.8, 31.4, 31.6, 31.8, 33.0, 34.2, 35.6, 39.9, 57.0, 98.2, 188.2, 348.4),
        32: (31.4, 31.3, 31.4, 32.2, 33.4, 34.6, 36.4, 41.1, 59.7, 102.5, 197.5, 369.5),
        64: (32.6, 32.2, 33.0, 33.3, 35.0, 36.1, 37.7, 44.5, 62.9, 106.7, 199.2, 372.1),
    },
}
TOKEN_BYTES = {"bf16": 2 * HIDDEN, "mxfp8": 7392, "nvfp4": 4032}  # scales included


class Timing(NamedTuple):
    phase: str
    ranks: int
    tokens: int
    format: str
    microseconds: float

    @property
    def nbytes(self) -> float:
        """What leaves a rank, as `count_traffic` counts. One copy in R is taken to stay at home."""
        row = TOKEN_BYTES[self.format] + 8 * TOP_K * (self.phase == "dispatch")
        return self.tokens * min(self.ranks, TOP_K) * row * (1 - 1 / self.ranks)


TIMINGS = (
    *(
        Timing(phase, ranks, tokens, "bf16", time)
        for phase, table in MICROSECONDS.items()
        for ranks, times in table.items()
        for tokens, time in zip(TOKENS, times, strict=True)
    ),
    Timing("dispatch", 8, 2048, "mxfp8", 172.2),
    Timing("dispatch", 8, 2048, "nvfp4", 101.7),
)
