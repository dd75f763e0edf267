"""Where everything lies in one rank's all-to-all workspace. Arithmetic only: nothing is allocated."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moelab.checks import check_dtype, check_int

ALIGNMENT = 128
MAX_RANKS = 64
MAX_TOP_K = 22  # the two top-k tables reserve this many entries a token, whatever K is

Row = tuple[int, torch.dtype]  # a payload's elements for one token, and their type

ROLES = {  # what a region holds, and who writes it in which phase. A rank is one of its own peers.
    "epoch": ("The number of barriers passed", "this rank (phase meet)"),
    "local_token_counter": ("The number of this rank's tokens", "this rank (phase take_slots)"),
    "send_counters": ("The rows sent to each rank", "this rank (phase take_slots)"),
    "recv_counters": ("The rows received from each rank", "peers, each its own entry (phase take_slots)"),
    "dispatch_flags": ("Each rank's epoch, once it has sent", "peers, each its own entry (phase meet)"),
    "combine_flags": ("Each rank's epoch, once it has its results", "peers, each its own entry (phase meet)"),
    "topk_target_ranks": ("The rank that each choice went to, or -1", "this rank (phase take_slots)"),
    "topk_send_indices": ("The slot that each choice took there, or -1", "this rank (phase take_slots)"),
    "eplb_stats": ("TensorRT-LLM's load statistics", "peers in TensorRT-LLM; moelab leaves it zero"),
    "activations": ("A token at [source, slot]", "peers, each its own slots (phase send)"),
    "scales": ("A quantised token's block scales", "peers, each its own slots (phase send)"),
    "expert_ids": ("All K of a token's experts", "peers (phase send); this rank puts -1 in unused slots"),
    "weights": ("All K of a token's routing weights", "peers, each its own slots (phase send)"),
    "combine": ("The local experts' weighted sum for a token", "this rank; the token's source pulls it"),
}


class Region(NamedTuple):
    """A named array in the workspace. `writer` is "self" or "peers"."""

    name: str
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    writer: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, workspace: Tensor) -> Tensor:
        """This region of one rank's bytes, with its type and shape. It shares their memory."""
        return workspace[self.offset : self.offset + self.nbytes].view(self.dtype).view(self.shape)


@dataclass(frozen=True, kw_only=True)
class WorkspaceLayout:
    """One rank's workspace for the one-sided all-to-all, with TensorRT-LLM's offsets.

    Args:
        ranks: R, up to 64.
        max_tokens: M, the most tokens that one rank sends in a step.
        hidden: H.
        top_k: K, up to 22.
        dtype: of the unquantised activations, and of the experts' outputs.
        extra_bytes: more bytes for each token, for payloads that outgrow the activations.
        eplb_experts: reserve TensorRT-LLM's load statistics for this many experts. moelab leaves them zero.
    """

    ranks: int
    max_tokens: int
    hidden: int
    top_k: int
    dtype: torch.dtype
    extra_bytes: int = 0
    eplb_experts: int = 0

    def __post_init__(self) -> None:
        check_int("ranks", self.ranks, 1, MAX_RANKS)
        check_int("max_tokens", self.max_tokens, 1, 2**24)
        check_int("hidden", self.hidden)
        check_int("top_k", self.top_k, 1, MAX_TOP_K)
        check_int("extra_bytes", self.extra_bytes, 0)
        check_int("eplb_experts", self.eplb_experts, 0)
        check_dtype(self.dtype)
        for name in ("ranks", "max_tokens", "hidden", "top_k", "extra_bytes", "eplb_experts"):
            object.__setattr__(self, name, int(getattr(self, name)))  # NumPy's integers would overflow

    @property
    def nbytes(self) -> int:
        """What each rank allocates."""
        return _end(self._place(self.max_tokens)) + _align(self.ranks * self.max_tokens * self.extra_bytes)

    def regions(
        self, tokens: int | None = None, *, activations: Row | None = None, scales: Row | None = None
    ) -> dict[str, Region]:
        """The regions by name, in order, in a step whose busiest rank has `tokens` tokens (by default M).

        `activations` and `scales` describe quantised payloads, each as (elements a token, dtype).
        """
        tokens = self.max_tokens if tokens is None else tokens
        check_int("tokens", tokens, 0, self.max_tokens)
        for name, row in (("activations", activations), ("scales", scales)):
            if row is not None:
                if not (isinstance(row, tuple) and len(row) == 2 and isinstance(row[1], torch.dtype)):
                    raise TypeError(f"{name} must be (elements a token, dtype), got {row!r}")
                check_int(f"the width of {name}", row[0])
        if (short := _end(self._place(self.max_tokens, activations, scales)) - self.nbytes) > 0:
            more = math.ceil(short / (self.ranks * self.max_tokens))
            raise ValueError(
                f"activations {activations} and scales {scales} do not fit a layout for {self.hidden} "
                f"elements of {self.dtype}: it needs extra_bytes={self.extra_bytes + more + ALIGNMENT}"
            )
        return self._place(int(tokens), activations, scales)

    def _place(
        self, tokens: int, activations: Row | None = None, scales: Row | None = None
    ) -> dict[str, Region]:
        ranks, table, offset = self.ranks, (self.max_tokens, self.top_k), 0
        regions = {}

        def add(name: str, shape: tuple[int, ...], writer: str, dtype: torch.dtype = torch.int32) -> None:
            nonlocal offset
            if not name.endswith(("counter", "counters")):  # these are packed behind the epoch
                offset = _align(offset)
            regions[name] = Region(name, offset, shape, dtype, writer)
            offset += 4 * self.max_tokens * MAX_TOP_K if name.startswith("topk") else regions[name].nbytes

        add("epoch", (), "self")
        add("local_token_counter", (), "self")
        add("send_counters", (ranks,), "self")
        add("recv_counters", (ranks,), "peers")
        add("dispatch_flags", (ranks,), "peers")
        add("combine_flags", (ranks,), "peers")
        add("topk_target_ranks", table, "self")
        add("topk_send_indices", table, "self")
        if self.eplb_experts:
            add("eplb_stats", (ranks, self.eplb_experts), "peers")
        for name, row in (
            ("activations", activations or (self.hidden, self.dtype)),
            ("scales", scales),
            ("expert_ids", (self.top_k, torch.int32)),
            ("weights", (self.top_k, torch.promote_types(self.dtype, torch.float32))),
        ):
            if row is not None:
                add(name, (ranks, tokens, int(row[0])), "peers", row[1])
        add("combine", (ranks, tokens, self.hidden), "self", self.dtype)
        return regions

    def _repr_html_(self) -> str:
        def line(tag: str, *cells: object) -> str:
            return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

        lines = [line("th", "region", "offset", "bytes", "type", "shape", "written by")]
        for r in self.regions().values():
            kind = str(r.dtype).removeprefix("torch.")
            lines.append(line("td", r.name, f"{r.offset:,}", f"{r.nbytes:,}", kind, list(r.shape), r.writer))
        caption = f"{self.nbytes:,} bytes on each of {self.ranks} ranks, at {self.max_tokens:,} tokens a rank"
        return f"<table><caption>{caption}</caption>{''.join(lines)}</table>"


def split(total: int, parts: int) -> list[range]:
    """Consecutive near-equal runs, the longer ones first: each rank's experts, or its slice of a width."""
    size, longer = divmod(total, parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return [range(edges[part], edges[part + 1]) for part in range(parts)]


def _align(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT


def _end(regions: dict[str, Region]) -> int:
    return _align(regions["combine"].offset + regions["combine"].nbytes)


class Step(NamedTuple):
    """One dispatch and its combine. A process holds one real rank, or all the virtual ones.

    Its ranks' tokens lie one rank after another in each tensor that a phase takes or returns.
    """

    workspaces: list[Tensor]  # every rank's bytes: the layout's, and then `stamps`
    stamps: Region  # int32 [R]: each peer's `stamp`, or 0 before its first
    stamp: int | None  # real ranks' checksum of the step's sizes, on which all must agree
    addresses: Tensor  # [R] int64: where those start
    missing: Tensor  # int64: bit r is set, for good, once rank r has been too late or has disagreed
    last_combine: Tensor  # int64: the combine region's offset in the step before
    held: range  # this process's ranks
    counts: tuple[int, ...]  # their tokens
    starts: Tensor | None  # [held + 1] int64: the running sum of `counts`, or None where they are all equal
    regions: dict[str, Region]
    num_experts: int
    timeout: float

    def view(self, rank: int, name: str) -> Tensor:
        return self.regions[name].view(self.workspaces[rank])
