"""The all-to-all's baseline: the same exchange in vectorised torch indexing, for all ranks at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.experts.scheduler import Batch
from moelab.layout import split
from moelab.routing import Routing


class Indexing:
    """R ranks of T tokens each, with `AllToAll`'s slots. No shape depends on the data, so nothing waits.

    A buffer's row is (target * R + source) * T + slot. One spare row follows: pairs of a token and a rank
    that it does not visit write there, and read zeros from there.

    Each direction has two forms, since which is faster depends on the sizes.
    """

    def __init__(self, x: Tensor, routing: Routing, ranks: int, num_experts: int) -> None:
        (count, hidden), top_k, device = x.shape, routing.ids.shape[1], x.device
        self.x, self.routing, self.top_k = x, routing, top_k
        edges = torch.tensor([(own.start, own.stop) for own in split(num_experts, ranks)], device=device)
        every_expert = torch.arange(num_experts, device=device)
        self.holds = (every_expert >= edges[:, :1]) & (every_expert < edges[:, 1:])  # [R,E]
        self.before_first = torch.arange(-1, ranks * count - 1, count // ranks, device=device)[:, None]
        self.spare = torch.tensor(ranks * count, device=device)
        self.token = torch.arange(count, device=device)[:, None]
        self.bags = torch.arange(count, device=device) * min(ranks, top_k)
        self.every_row = self.rows = self.token.new_zeros(count, ranks)
        self.sources = self.token.new_zeros(ranks * count + 1)
        self.inbox, self.ids, self.weights = (
            t.new_zeros(len(self.sources), t.shape[1]) for t in (x, *routing)
        )
        self.outbox, self.y = torch.zeros_like(self.inbox), x.new_empty(count, hidden)
        parts = (t[:-1].chunk(ranks) for t in (self.inbox, self.ids, self.weights, self.outbox))
        self.batches = [Batch(rows, None, Routing(i, w), out) for rows, i, w, out in zip(*parts, strict=True)]

    def dispatch_by_scatter(self) -> list[Batch]:
        """Reads each token once, and writes the taken slots only."""
        self._send_routing()
        self._scatter(self.x, self.inbox)
        return self.batches

    def dispatch_by_gather(self) -> list[Batch]:
        """Writes every slot, but with torch's fastest kernel for rows. Unused slots copy a cached row."""
        self._send_routing()
        self.sources[self.rows] = self.token
        torch.index_select(self.x, 0, self.sources, out=self.inbox)
        return self.batches

    def combine_by_bag(self) -> Tensor:
        """One kernel gathers and adds. It adds 16-bit floats in fp32 on a GPU, but not on every CPU."""
        return F.embedding_bag(self.rows.view(-1), self.outbox, self.bags, mode="sum")

    def combine_by_gather(self) -> Tensor:
        """Two kernels with wider loads. torch adds 16-bit floats in fp32."""
        terms = self.outbox.index_select(0, self.rows.view(-1))
        return torch.sum(terms.view(*self.rows.shape, -1), dim=1, out=self.y)

    def _send_routing(self) -> None:
        goes = self.holds[:, self.routing.ids].any(dim=2)  # [R,tokens]
        rows = goes.view(len(self.before_first), -1).cumsum(dim=1).add_(self.before_first)
        torch.where(goes, rows.view_as(goes), self.spare, out=self.every_row.T)
        if len(goes) > self.top_k:  # a token visits K ranks at most
            self.rows = self.every_row.topk(self.top_k, largest=False, sorted=False).values
        self._scatter(self.routing.ids, self.ids.fill_(-1))
        self._scatter(self.routing.weights, self.weights)

    def _scatter(self, payload: Tensor, buffer: Tensor) -> None:
        """A thread of torch's kernel moves one element, so the rows go as the widest type that fits them."""
        words = (torch.complex128, torch.int64, torch.int32, torch.int16)
        word = next(word for word in words if payload[0].nbytes % word.itemsize == 0)
        buffer.view(word)[self.rows] = payload.view(word)[:, None]
