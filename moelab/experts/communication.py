"""What the scheduler asks of a way to move tokens between ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from moelab.routing import Routing


class Batch(NamedTuple):
    """One rank's rows, on their way to the experts."""

    x: Tensor
    scales: Tensor | None
    routing: Routing
    out: Tensor | None = None  # [rows,H]: a result written here is not copied on its way back


Combine = Callable[[list[Tensor]], list[Tensor]]


class Communication:
    """One rank, which has nothing to send. `moelab.parallel` has the subclasses.

    Each list has an entry for each rank that this process holds: one, or all of them in a simulation.
    """

    def chunk_tokens(self, max_rows: int | None) -> int | None:
        """The most tokens a rank in one dispatch, if the experts may be given `max_rows` rows at a time."""
        return max_rows

    def all_slots(self, own: int) -> int:
        """How many ids name an expert on some rank, if this one holds `own`."""
        return own

    def first_replicas(self) -> Sequence[int]:
        """Where each held rank starts, as its tokens rotate over an expert's replicas."""
        return [0]

    def dispatch(self, batches: list[Batch], counts: Sequence[int]) -> tuple[list[Batch], Combine]:
        """What each rank's experts must work on, with local ids, and what takes their results home.

        `counts` has every rank's number of tokens.
        """
        return batches, lambda partials: partials
