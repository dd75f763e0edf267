"""The arguments that the audit, the predictions and their plots share."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from moelab.checks import check_number

Gaps: TypeAlias = Sequence[float] | np.ndarray | Tensor


def as_gaps(gaps: Gaps, most: int, low: float, high: float) -> list[float]:
    """At most `most` numbers from `low` to `high`, out of a sequence, an array or a tensor."""
    if isinstance(gaps, str | bytes) or not isinstance(gaps, Sequence | np.ndarray | Tensor):
        raise TypeError(f"gaps must be a sequence, array or tensor of numbers, got {type(gaps).__name__}")
    if isinstance(gaps, np.ndarray | Tensor) and gaps.ndim != 1:
        raise ValueError(f"gaps must have shape [G], got {list(gaps.shape)}")
    if len(gaps) > most:
        raise ValueError(f"gaps must have at most {most:,} entries, got {len(gaps):,}")
    values: list[Any] = [gap.tolist() if isinstance(gap, np.ndarray | Tensor) else gap for gap in gaps]
    for value in values:
        check_number("each of gaps", value, low, high)
    return [float(value) for value in values]


def check_tokens(tokens: Any, width: int) -> None:
    """There may be fewer texts than logits, since models pad their vocabulary."""
    if tokens is None:
        return
    if isinstance(tokens, str) or not isinstance(tokens, Sequence | np.ndarray):
        raise TypeError(f"tokens must be a list of each token's text, got {type(tokens).__name__}")
    if len(tokens) > width:
        raise ValueError(f"tokens must have at most {width:,} texts, one for each id, got {len(tokens):,}")
