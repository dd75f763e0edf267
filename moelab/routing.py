"""What a router decides."""

from typing import Any, NamedTuple

from torch import Tensor


class Routing(NamedTuple):
    """Each token's experts and how much each one counts.

    `ids` is [T,K] integer, best first. An id outside [0,E) means "no expert", whatever its weight.
    Ids may repeat in a row; their weights then add. `weights` is [T,K], fp32 (fp64 from fp64 logits).
    """

    ids: Tensor
    weights: Tensor


def expert_capacity(pairs: Tensor, num_experts: int, factor: float) -> Tensor:
    """ceil(factor * pairs / E), and at most `pairs`. In integers, because in floats ceil(1.1 * 50) is 56."""
    millionths = int(min(float(factor), num_experts) * 1e6 + 1e-3)
    # Whole millions of pairs are scaled apart from the rest, so that no product overflows.
    scaled = pairs // 10**6 * millionths + (pairs % 10**6 * millionths + 10**6 - 1) // 10**6
    return (scaled + num_experts - 1) // num_experts


def chunks(cap: int | None, *tensors: Any, most: int | None = None) -> list[tuple[Any, ...]]:
    """Each tensor's part of the fewest near-equal chunks of at most `cap` tokens, the larger ones first.

    With `most`, the number of chunks is the one that so many tokens need.
    """
    most = tensors[0].shape[0] if most is None else most
    if cap is None or most <= cap:
        return [tensors]
    number = -(-most // cap)
    return list(
        zip(*([None] * number if t is None else t.tensor_split(number) for t in tensors), strict=True)
    )
