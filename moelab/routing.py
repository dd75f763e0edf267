"""What a router decides."""

from typing import NamedTuple

from torch import Tensor


class Routing(NamedTuple):
    """Each token's experts and how much each one counts.

    `ids` is [T,K] integer, best first. An id outside [0,E) means "no expert", whatever its weight.
    Ids may repeat in a row; their weights then add. `weights` is [T,K], fp32 (fp64 from fp64 logits).
    """

    ids: Tensor
    weights: Tensor
