"""What one step of one layer moves between ranks, counted from a trace. Nothing is sent."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from moelab.checks import check_dtype, check_flags
from moelab.experts.slots import SlotMap
from moelab.host import on_host
from moelab.layout import MAX_RANKS, MAX_TOP_K, WorkspaceLayout, split
from moelab.parallel.all_to_all import check_counts
from moelab.parallel.modes import MODES, check_mode
from moelab.parallel.placing import Row, check_row
from moelab.traces import RoutingTrace
from moelab.traces.integers import Integer, as_int
from moelab.traces.trace import ids_of, layer_index

COUNT_BYTES = 8  # two_sided first tells each peer how many rows will come, as an int64


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Traffic:
    """Each tensor is int64 [R,R], as [from, to]. Its diagonal never leaves the rank.

    Attributes:
        tokens_per_rank: the tokens that each rank starts with.
        dispatch: bytes on the way to the experts: activations, ids and weights.
        combine: bytes of results on the way back.
        rows: the token rows in `dispatch`, padding included.
        pairs: the rows if a token went once for each of its experts. None outside mode DEP.
        buffer_bytes: on the rank that needs most: the one-sided workspace, or else the tensors that go into
            the collectives and come out of them.
    """

    mode: str
    comm: str
    tokens_per_rank: tuple[int, ...]
    dispatch: Tensor
    combine: Tensor
    rows: Tensor
    pairs: Tensor | None
    buffer_bytes: int

    @property
    def name(self) -> str:
        return f"{self.mode} {self.comm}"

    @property
    def ranks(self) -> int:
        return len(self.tokens_per_rank)

    @property
    def nbytes(self) -> int:
        """The bytes that pass between different ranks, there and back."""
        return int(crossing(self.dispatch + self.combine).sum())

    def __repr__(self) -> str:
        return (
            f"Traffic({self.name}, R={self.ranks}: {format_bytes(self.nbytes)} between ranks, "
            f"{format_bytes(self.buffer_bytes)} of buffers a rank)"
        )


@on_host
def count_traffic(
    trace: RoutingTrace,
    *,
    ranks: Integer,
    hidden: Integer,
    layer: Integer | None = None,
    mode: str = "DEP",
    comm: str = "auto",
    placement: Row | None = None,
    dtype: torch.dtype = torch.bfloat16,
    tokens_per_rank: Sequence[int] | None = None,
    token_bytes: Integer | None = None,
    fp8_combine: bool = False,
) -> Traffic:
    """The bytes that `simulate` or `shard` would move if the trace's tokens were one step, in one chunk.

    The collectives are counted as direct transfers, and an allreduce as a reduce-scatter and an allgather.

    Args:
        ranks: R, up to 64.
        hidden: the model's H, which a trace does not record.
        layer: one of `trace.layers`, by default the first.
        mode: as in `shard`, and so are `comm`, `placement` and `fp8_combine`. "auto" is `simulate`'s pick.
        tokens_per_rank: in DEP and DTP, how the trace is cut into consecutive runs. By default evenly.
        token_bytes: of one token's quantised activations with their scales, if they travel quantised.
    """
    ids = ids_of(trace)[:, 0 if layer is None else layer_index(trace.layers, layer)]
    top_k = ids.shape[1]
    ranks, hidden = as_int("ranks", ranks, 1, MAX_RANKS), as_int("hidden", hidden, 1, 2**20)
    check_mode(mode, comm)
    check_flags(fp8_combine=fp8_combine)
    check_dtype(dtype)
    placed = () if placement is None else check_row(placement, trace.num_experts, mode, ranks)
    if MODES[mode].own_experts and not placed and ranks > trace.num_experts:
        raise ValueError(
            f"ranks must be at most the trace's {trace.num_experts} experts in mode {mode}, which shares "
            f"them out, got {ranks}; DTP and TTP cut each expert instead"
        )
    if comm == "auto":
        comm = "two_sided" if mode == "DEP" and top_k > MAX_TOP_K else MODES[mode].strategies[0]
    if comm == "one_sided" and top_k > MAX_TOP_K:
        raise ValueError(f"comm 'one_sided' needs a top-k of at most {MAX_TOP_K}, and the trace's is {top_k}")
    if fp8_combine and comm != "one_sided":
        raise ValueError(f"fp8_combine needs comm 'one_sided', got {comm!r}")
    counts = _cut(len(ids), ranks, mode, tokens_per_rank)

    wide = hidden * dtype.itemsize
    row = wide if token_bytes is None else as_int("token_bytes", token_bytes, 1, wide)
    row += top_k * (4 + max(dtype.itemsize, 4))  # all K ids and weights go with every copy
    pairs = None
    if mode == "DEP":
        if placed:
            slots = SlotMap(placed, trace.num_experts, ids.device)
            ids = torch.cat([slots.assign(own, rank) for rank, own in enumerate(ids.split(counts))])
        rows, pairs = _count_rows(ids, counts, len(placed) or trace.num_experts)
    if comm in ("allgather", "allreduce"):
        rows = torch.full((ranks, ranks), max(counts) if comm == "allgather" else 0)
    dispatch, combine = rows * row, rows.T * (hidden if fp8_combine else wide)

    if comm == "one_sided":
        most = max(counts)
        buffers = WorkspaceLayout(
            ranks=ranks, max_tokens=most, hidden=hidden, top_k=top_k, dtype=dtype
        ).nbytes
    elif comm == "two_sided":
        dispatch += COUNT_BYTES
        both = dispatch + combine
        buffers = int((both.sum(dim=0) + both.sum(dim=1)).max())
    elif comm == "allgather":
        buffers = (1 + ranks) * max(counts) * (row + wide)
    else:
        # A rank sends each peer that peer's slice of its partial sums, and then its own slice of the total.
        slices = torch.tensor([len(run) for run in split(len(ids) * hidden, ranks)]) * dtype.itemsize
        combine, buffers = slices + slices[:, None], 2 * len(ids) * wide
    return Traffic(
        mode=mode, comm=comm, tokens_per_rank=counts, dispatch=dispatch, combine=combine, rows=rows,
        pairs=pairs, buffer_bytes=buffers,
    )  # fmt: skip


def crossing(matrix: Tensor) -> Tensor:
    """[R,R] without what a rank sends to itself."""
    return matrix.clone().fill_diagonal_(0)


def byte_unit(nbytes: float) -> tuple[int, str]:
    """The decimal unit in which `nbytes` reads best, as (its size, its name)."""
    units = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))
    return next(((size, name) for size, name in units if nbytes >= 0.9995 * size), (1, "B"))


def format_bytes(nbytes: float) -> str:
    size, name = byte_unit(nbytes)
    return f"{float(f'{nbytes / size:.3g}'):g} {name}"


def _cut(tokens: int, ranks: int, mode: str, given: Sequence[int] | None) -> tuple[int, ...]:
    if not MODES[mode].own_tokens:
        if given is not None:
            raise ValueError(f"tokens_per_rank must be None in mode {mode}, where every rank has every token")
        return (tokens,) * ranks
    counts = tuple(map(len, split(tokens, ranks))) if given is None else check_counts(given, ranks)
    if sum(counts) != tokens:
        raise ValueError(f"tokens_per_rank must add up to the trace's {tokens} tokens, got {sum(counts)}")
    return counts


def _count_rows(ids: Tensor, counts: tuple[int, ...], num_experts: int) -> tuple[Tensor, Tensor]:
    """[R,R] each: a token once for each rank that it needs, and once for each of its experts."""
    ranks = len(counts)
    # "No expert", -1, picks the last entry: a rank R, whose column is dropped.
    owner = torch.repeat_interleave(torch.tensor([*map(len, split(num_experts, ranks)), 1]))
    rows, pairs = torch.zeros(2, ranks, ranks + 1, dtype=torch.int64)
    for source, own in enumerate(ids.split(counts)):
        for chunk in own.split(2**16):
            targets = owner[chunk.long()]
            needed = torch.zeros(len(chunk), ranks + 1, dtype=torch.bool).scatter_(1, targets, True)
            rows[source] += needed.sum(0)
            pairs[source] += torch.bincount(targets.flatten(), minlength=ranks + 1)
    return rows[:, :ranks].clone(), pairs[:, :ranks].clone()
