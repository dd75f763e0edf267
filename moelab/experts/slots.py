"""From experts to the slots that hold them. The scheduler does this first, if the layer has a placement."""

from collections.abc import Sequence

import torch
from torch import Tensor


class SlotMap:
    """`row` has the expert in each slot, and every expert at least once."""

    def __init__(self, row: Sequence[int], num_experts: int, device: torch.device) -> None:
        self.row, self.num_experts = tuple(row), num_experts
        self._lookup = self._build(device)

    def update(self, row: Sequence[int]) -> None:
        """Take another row of the same length. In place, since a CUDA graph may have the address."""
        self.row = tuple(row)
        with torch.inference_mode():  # in which it may have been made
            self._lookup.copy_(self._build(self._lookup.device))

    def assign(self, ids: Tensor, start: int) -> Tensor:
        """[T,K] experts -> [T,K] int32 slots, with -1 for "no expert". The host reads nothing.

        The pairs that chose an expert take its replicas in turn, from number `start`. Ranks with their own
        tokens start at their own numbers, or a step of one token a rank would all go to one replica.
        """
        if self._lookup.device != ids.device:  # the layer has been moved
            self._lookup = self._build(ids.device)
        slots, first, replicas = self._lookup
        experts = ids.flatten().int().clamp(-1, self.num_experts) % (self.num_experts + 1)
        if len(self.row) == self.num_experts:
            return slots[experts].view(ids.shape)
        ordered, order = experts.sort(stable=True)
        turns = torch.arange(start, start + len(order), device=ids.device)
        turns -= torch.searchsorted(ordered, ordered)  # each expert counts from its own first pair
        turns = torch.empty_like(turns).scatter_(0, order, turns)
        return slots[first[experts] + turns % replicas[experts]].view(ids.shape)

    def _build(self, device: torch.device) -> Tensor:
        """[3,slots+1]: the slots grouped by expert, and each expert's first entry there and its replicas."""
        held: list[list[int]] = [[] for _ in range(self.num_experts)]
        for slot, expert in enumerate(self.row):
            held[expert].append(slot)
        slots: list[int] = []
        first, replicas = [0] * (len(self.row) + 1), [1] * (len(self.row) + 1)
        for expert, own in enumerate([*held, [-1]]):  # "no expert" is expert E, in slot -1
            first[expert], replicas[expert] = len(slots), len(own)
            shift = expert % len(own)  # or every expert's odd pair would go to the lowest rank
            slots += own[shift:] + own[:shift]
        return torch.tensor([slots, first, replicas], dtype=torch.int32, device=device)
