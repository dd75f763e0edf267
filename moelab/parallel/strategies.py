"""The four ways to bring tokens and experts together. Each plugs into the scheduler."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.experts.scheduler import Batch, Combine
from moelab.layout import ALIGNMENT, WorkspaceLayout
from moelab.parallel.all_to_all import AllToAll
from moelab.parallel.processes import Processes
from moelab.parallel.virtual import Virtual
from moelab.routing import Routing

Move = Callable[[list[Tensor]], list[Tensor]]  # rows, for each held rank


class Trip(NamedTuple):
    """A dispatch that has run. The two backward functions may be called at any later time."""

    arrived: list[Batch]
    combine: Combine
    dispatch_backward: Move  # takes rows of any width and float type
    combine_backward: Move


@dataclasses.dataclass
class Strategy:
    peers: Virtual | Processes
    experts: list[range]  # each rank's; under a placement, its slots
    max_tokens: int  # a rank, in one exchange

    def chunk_tokens(self, max_rows: int | None) -> int:
        each = max_rows and max(max_rows // self.peers.size, 1)  # every rank's tokens may arrive at one
        return min(self.max_tokens, each or self.max_tokens)

    def all_slots(self) -> int:
        return self.experts[-1].stop

    def first_replicas(self) -> Sequence[int]:
        return self.peers.held

    def dispatch(self, batches: list[Batch], counts: Sequence[int]) -> tuple[list[Batch], Combine]:
        return self.travel(batches, counts)[:2]

    def travel(self, batches: list[Batch], counts: Sequence[int]) -> Trip:
        """A backend's values and scales may have any shape after the token's axis. They travel as rows."""
        with torch.autocast(batches[0].x.device.type, enabled=False):  # whose `cat` refuses fp8
            trip = self._send([_as_rows(batch) for batch in batches], counts)
        shaped = [
            batch._replace(x=_shape_as(batch.x, own.x), scales=_shape_as(batch.scales, own.scales))
            for batch, own in zip(trip.arrived, batches, strict=True)
        ]
        return trip._replace(arrived=self._localize(shaped))

    def _send(self, batches: list[Batch], counts: Sequence[int]) -> Trip:
        raise NotImplementedError

    def _localize(self, batches: list[Batch]) -> list[Batch]:
        """Count ids from each rank's first expert. Other ranks' ids fall out of range: "no expert"."""
        return [_shift_ids(b, -self.experts[r].start) for r, b in zip(self.peers.held, batches, strict=True)]


class AllReduce(Strategy):
    """Every rank has every token already, and the partial results are added on all of them."""

    def chunk_tokens(self, max_rows: int | None) -> int:
        return min(self.max_tokens, max_rows or self.max_tokens)

    def first_replicas(self) -> Sequence[int]:
        return [0] * len(self.peers.held)  # the same on all, so that exactly one rank takes each pair

    def travel(self, batches: list[Batch], counts: Sequence[int]) -> Trip:
        # Real ranks each compute the one loss, and need the whole gradient of their copy of the tokens.
        # Virtual ranks' outputs feed one loss together.
        add = self.peers.all_reduce
        backward: tuple[Move, Move] = (add, list) if isinstance(self.peers, Processes) else (list, add)
        return Trip(self._localize(batches), add, *backward)


class AllGather(Strategy):
    """Every token goes to every rank, padded to the busiest rank's count. A reduce-scatter brings it back."""

    def _send(self, batches: list[Batch], counts: Sequence[int]) -> Trip:
        most = max(counts)

        def gather(payloads: list[Tensor]) -> list[Tensor]:
            return self.peers.all_gather([_pad(rows, most) for rows in payloads])

        def combine(partials: list[Tensor]) -> list[Tensor]:
            sums = self.peers.reduce_scatter(partials)
            return [y[: counts[rank]] for rank, y in zip(self.peers.held, sums, strict=True)]

        # Padding is zeros, which must read as "no expert": so ids travel one too high.
        arrived = _move([_shift_ids(batch, 1) for batch in batches], gather)
        return Trip([_shift_ids(batch, -1) for batch in arrived], combine, combine, gather)


class TwoSided(Strategy):
    """Ranks exchange counts, and then exactly the rows that each needs, one copy of a token a target."""

    def _send(self, batches: list[Batch], counts: Sequence[int]) -> Trip:
        device, ones = batches[0].x.device, [[1] * self.peers.size] * len(batches)
        low, high = torch.tensor([(e.start, e.stop) for e in self.experts], device=device).T[..., None, None]
        goes = [((b.routing.ids >= low) & (b.routing.ids < high)).any(dim=2) for b in batches]  # [R,T] each
        order = [mask.nonzero()[:, 1] for mask in goes]
        tallies = [mask.sum(dim=1, keepdim=True) for mask in goes]
        sent = [tally.flatten().tolist() for tally in tallies]
        received = [tally.flatten().tolist() for tally in self.peers.all_to_all(tallies, ones, ones)]

        def exchange(payloads: list[Tensor]) -> list[Tensor]:
            rows = [payload[tokens] for payload, tokens in zip(payloads, order, strict=True)]
            return self.peers.all_to_all(rows, sent, received)

        def combine(partials: list[Tensor]) -> list[Tensor]:
            results = []
            for i, rows in enumerate(self.peers.all_to_all(partials, received, sent)):
                wide = torch.promote_types(rows.dtype, torch.float32)
                y = rows.new_zeros(counts[self.peers.held[i]], rows.shape[1], dtype=wide)
                # A target at a time: no token repeats, so the order of the sum is fixed.
                for tokens, part in zip(order[i].split(sent[i]), rows.split(sent[i]), strict=True):
                    y.index_add_(0, tokens, part.to(wide))
                results.append(y.to(rows.dtype))
            return results

        return Trip(_move(batches, exchange), combine, combine, exchange)


@dataclasses.dataclass
class OneSided(Strategy):
    """Ranks write into each other's workspaces. Layers that need the same workspace share it."""

    hidden: int
    dtype: torch.dtype
    fp8: bool
    options: dict[str, Any]  # of `AllToAll`
    latest: AllToAll | None = None

    def _send(self, batches: list[Batch], counts: Sequence[int]) -> Trip:
        exchange = self.latest = self._exchange_for(batches[0], self.hidden, self.dtype)
        joined = batches[0] if len(batches) == 1 else _move(batches, lambda rows: [torch.cat(rows)])[0]
        arrived = exchange.dispatch(joined.x, joined.routing, counts, scales=joined.scales)
        routing, own = joined.routing, [len(batch.x) for batch in batches]

        def combine(partials: list[Tensor]) -> list[Tensor]:
            return list(exchange.combine(partials, fp8=self.fp8).split(own))

        # The workspace will have served other steps by then, but the same routing takes the same slots.
        def send_out(grads: list[Tensor]) -> list[Tensor]:
            there = exchange.dispatch(grads[0] if len(grads) == 1 else torch.cat(grads), routing, counts)
            grads = [copy_taken(batch.x, (batch.routing.ids >= 0).any(dim=1)) for batch in there]
            exchange.skip_combine()
            return grads

        def bring_home(grads: list[Tensor]) -> list[Tensor]:
            empty = Batch(routing.ids.new_zeros(sum(own), 1, dtype=torch.uint8), None, routing)
            way = self._exchange_for(empty, grads[0].shape[1], grads[0].dtype)
            way.dispatch(empty.x, routing, counts)
            return list(way.combine(grads).split(own))

        return Trip(arrived, combine, bring_home, send_out)

    def _exchange_for(self, batch: Batch, hidden: int, dtype: torch.dtype) -> AllToAll:
        """A workspace that takes `batch` out, and brings rows of `hidden` and `dtype` back."""
        size = sum(p.shape[1] * p.itemsize for p in (batch.x, batch.scales) if p is not None)
        extra = max(size + ALIGNMENT * (batch.scales is not None) - hidden * dtype.itemsize, 0)
        layout = WorkspaceLayout(
            ranks=self.peers.size,
            max_tokens=self.max_tokens,
            hidden=hidden,
            top_k=batch.routing.ids.shape[1],
            dtype=dtype,
            extra_bytes=extra,
        )
        experts, device = self.experts[-1].stop, batch.x.device
        key = (layout, experts, device, *self.options.values())
        exchanges, group = self.peers.exchanges, self.peers.group
        if key not in exchanges:
            exchanges[key] = AllToAll(layout, experts, group=group, device=device, **self.options)
        return exchanges[key]


def copy_taken(rows: Tensor, taken: Tensor) -> Tensor:
    """A workspace's rows, with zeros for the stale ones, whose NaNs would survive a product with zero."""
    return torch.where(taken[:, None], rows, 0)


def _move(batches: list[Batch], move: Move) -> list[Batch]:
    """Apply `move` to each kind of payload, across the held ranks."""
    x = move([batch.x for batch in batches])
    scales: Any = [batch.scales for batch in batches]
    scales = [None] * len(x) if scales[0] is None else move(scales)
    ids, weights = (move([batch.routing[part] for batch in batches]) for part in range(2))
    return [Batch(x[i], scales[i], Routing(ids[i], weights[i])) for i in range(len(x))]


def _as_rows(batch: Batch) -> Batch:
    def rows(name: str, payload: Any) -> Tensor:
        if payload.shape[:1] != batch.routing.ids.shape[:1]:
            raise ValueError(
                f"the {name} from the backend's quantize_input travel with their tokens, so must have shape "
                f"[{len(batch.routing.ids)}, ...], got {list(payload.shape)}"
            )
        return payload[..., None].flatten(1)

    scales = None if batch.scales is None else rows("scales", batch.scales)
    return batch._replace(x=rows("values", batch.x), scales=scales)


def _shape_as(rows: Any, sent: Tensor | None) -> Any:
    return None if sent is None else rows.view(len(rows), *sent.shape[1:])


def _shift_ids(batch: Batch, by: int) -> Batch:
    return batch._replace(routing=Routing(batch.routing.ids + by, batch.routing.weights))


def _pad(rows: Tensor, count: int) -> Tensor:
    if len(rows) == count:
        return rows
    padded = rows.new_zeros(count, rows.shape[1])
    padded[: len(rows)] = rows
    return padded
