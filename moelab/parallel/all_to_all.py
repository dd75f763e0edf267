"""The one-sided all-to-all: its workspace, the order of its phases, and its checks."""

import functools
import itertools
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moelab import checks
from moelab._compat import interpreting
from moelab.experts.arguments import check_routing
from moelab.experts.scheduler import Batch
from moelab.layout import MAX_RANKS, Region, Row, Step, WorkspaceLayout, split
from moelab.parallel.processes import Processes, name_ranks
from moelab.parallel.virtual import Virtual
from moelab.reference import all_to_all as reference
from moelab.routing import Routing

PAYLOADS = (*checks.FLOATS, *checks.INTEGERS, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)


class AllToAll:
    """Dispatch and combine on a byte workspace that every rank can address. Neither has gradients.

    Args:
        layout: the workspace of one rank.
        num_experts: E. Ranks hold consecutive experts, and the first E mod R hold one more.
        group: a torch.distributed group, of which this process is one rank. By default all ranks are
            virtual, and this object holds them all.
        backend: "auto" (Triton on a GPU, else the reference), "reference" or "triton".
        timeout: the seconds that a rank waits for its peers.
        check: on real ranks, read from the device after each call whether a wait ran out, and raise.
            Without that, as in a CUDA graph, the results are NaN until `synchronize` raises.
        watch: is called with a phase's name after each phase.

    Attributes:
        workspaces: each rank's bytes.
        regions: where things lie in the latest step.
        held: the ranks that this object acts for.
        experts: each held rank's range of experts.
    """

    def __init__(
        self,
        layout: WorkspaceLayout,
        num_experts: int,
        *,
        group: Any = None,
        device: torch.device | str = "cpu",
        backend: str = "auto",
        timeout: float = 60.0,
        check: bool = True,
        watch: Callable[[str], object] | None = None,
    ) -> None:
        if not isinstance(layout, WorkspaceLayout):
            raise TypeError(f"layout must be a WorkspaceLayout, got {type(layout).__name__}")
        checks.check_int("num_experts", num_experts, layout.ranks, 2**24)
        checks.check_flags(check=check)
        check_timeout(timeout)
        if watch is not None and not callable(watch):
            raise TypeError(f"watch must be a function of the phase's name, got {type(watch).__name__}")
        if "TLLM_MOE_A2A_ONE_BLOCK_PER_TOKEN" in os.environ:
            _warn_of_block_policy()
        like = torch.empty(0, dtype=layout.dtype, device=device)
        self._phases: Any = reference
        checks.check_choice("backend", backend, checks.BACKENDS)
        if checks.use_kernel(backend, like, "exchanging tokens", checks.why_not_interpreted(layout.dtype)):
            from moelab.kernels import all_to_all as kernels

            self._phases = kernels
        peers = Virtual(layout.ranks) if group is None else Processes(group, timeout)
        if isinstance(peers, Processes):
            _agree(peers, layout, int(num_experts), like.device)

        self.layout, self.num_experts, self.device = layout, int(num_experts), like.device
        self.timeout, self.check, self.watch = timeout, check, watch
        self.held = peers.held
        self.experts = split(self.num_experts, layout.ranks)[self.held.start : self.held.stop]
        self.regions: dict[str, Region] = layout.regions()
        with torch.inference_mode(False):  # or the bytes could not be written outside that mode
            self._memory = peers.allocate(layout.nbytes + 4 * MAX_RANKS, self.device)
            self.workspaces = [own[: layout.nbytes] for own in self._memory]
            self._missing, self._last_combine = torch.tensor([0, layout.nbytes], device=self.device)
        self._addresses = torch.tensor([own.data_ptr() for own in self.workspaces], device=self.device)
        self._stamps = Region("stamps", layout.nbytes, (layout.ranks,), torch.int32, "peers")
        self._open: tuple[Step, list[Batch]] | None = None
        self._placed: dict[Any, tuple[dict[str, Region], list[Batch]]] = {}
        self._starts: dict[tuple[int, ...], Tensor] = {}

    def view(self, rank: int, region: str) -> Tensor:
        """A region of a rank's workspace, typed and shaped as in the latest step. It shares the memory."""
        checks.check_int("rank", rank, 0, self.layout.ranks - 1)
        checks.check_choice("region", region, self.regions)
        return self.regions[region].view(self.workspaces[rank])

    @torch.no_grad()
    def dispatch(
        self, x: Tensor, routing: Routing, tokens_per_rank: Sequence[int], *, scales: Tensor | None = None
    ) -> list[Batch]:
        """Send each token once to each rank that holds one of its experts.

        Args:
            x: [tokens,H], or quantised rows that fit. The held ranks' tokens lie one rank after another.
            routing: of those tokens.
            tokens_per_rank: for every rank, held or not. The largest is the step's T.
            scales: [tokens, any], to travel beside x.

        Returns:
            For each held rank, views of its workspace with R*T rows, row source*T + slot: `.x`, `.scales`,
            `.routing` (ids are global, and -1 in unused slots), and `.out` for the experts' result.
        """
        if self._open is not None:
            raise RuntimeError("dispatch must not follow dispatch: the last one has not been combined")
        counts = check_counts(tokens_per_rank, self.layout.ranks)
        if (most := max(counts)) > self.layout.max_tokens:
            raise ValueError(
                f"rank {counts.index(most)} has {most} tokens, and the layout's max_tokens is "
                f"{self.layout.max_tokens}"
            )
        own = counts[self.held.start : self.held.stop]
        checks.check_tensor("x", x, ("tokens", "H"), PAYLOADS, self.device)
        if len(x) != sum(own):
            raise ValueError(f"x has {len(x)} tokens, and tokens_per_rank gives the held ranks {sum(own)}")
        if x.dtype in checks.FLOATS:
            checks.check_tensor("x", x, (sum(own), self.layout.hidden))
        check_routing(routing, len(x), self.device)
        checks.check_tensor("routing.ids", routing.ids, (len(x), self.layout.top_k), checks.INTEGERS)
        if scales is not None:
            checks.check_tensor("scales", scales, (len(x), "S"), PAYLOADS, self.device)
            scales = scales.contiguous()
        rows = _row(x), None if scales is None else _row(scales)
        self.regions, batches = self._place(most, *rows)
        stamp = zlib.crc32(repr((counts, rows)).encode()) >> 1 | 1 if self._has_peers else None
        step = Step(
            self._memory, self._stamps, stamp, self._addresses, self._missing, self._last_combine, self.held,
            own, self._starts_of(own), self.regions, self.num_experts, self.timeout,
        )  # fmt: skip
        ids, weights = routing.ids.contiguous(), routing.weights.to(self.regions["weights"].dtype)
        self._open = step, batches
        if self._has_peers:  # ranks on one stream are never a step apart
            self._run("wait_if_combine_moved", step)
        self._run("take_slots", step, ids)
        self._run("send", step, x.contiguous(), scales, ids, weights.contiguous())
        self._run("meet", step, "dispatch_flags")
        self._run("clear_unused", step)
        self._check_peers()
        return list(batches)

    @torch.no_grad()
    def combine(self, partials: Sequence[Tensor] | None = None, *, fp8: bool = False) -> Tensor:
        """Add up each token's partial results. The routing weights must be in them already.

        Args:
            partials: [R*T,H] for each held rank. By default each is that rank's `.out`, which is not copied.
            fp8: move them as e4m3, saturated and unscaled.

        Returns:
            [tokens,H], in the order of the dispatch's x.
        """
        if self._open is None:
            raise RuntimeError(
                "combine must follow a dispatch, and there has been none since the last combine"
            )
        step, batches = self._open
        checks.check_flags(fp8=fp8)
        if fp8 and (reason := self._why_not_fp8()):
            raise ValueError(f"the kernels cannot combine in fp8: {reason}; use backend='reference'")
        outs: list[Any] = [batch.out for batch in batches]
        partials = outs if partials is None else partials
        if not isinstance(partials, Sequence) or len(partials) != len(outs):
            raise ValueError(f"partials must be a list of {len(outs)} tensors, one for each held rank")
        for partial, out in zip(partials, outs, strict=True):
            if partial is not out:
                checks.check_tensor("each of partials", partial, out.shape, (out.dtype,), self.device)
        self._open = None
        for me, partial, out in zip(self.held, partials, outs, strict=True):
            if fp8 or partial.data_ptr() != out.data_ptr() or not partial.is_contiguous():
                self._run("stage", step, me, partial.contiguous(), fp8)
        self._run("meet", step, "combine_flags")
        y = outs[0].new_empty(sum(step.counts), self.layout.hidden)
        self._run("pull", step, y, fp8)
        self._check_peers()
        return y

    def synchronize(self) -> None:
        """Wait for the device, and raise if any wait for a peer has ever run out."""
        if missing := int(self._missing.item()):
            self._open = None
            ranks = name_ranks(rank for rank in range(self.layout.ranks) if missing >> rank & 1)
            raise RuntimeError(
                f"no flag came from {ranks} within {self.timeout:g} s for a step of this rank's "
                "tokens_per_rank and payloads; the workspace is lost"
            )

    def skip_combine(self) -> None:
        """End a dispatch that has no results to bring back. Its views are then invalid."""
        assert self._open is not None
        step, self._open = self._open[0], None
        self._run("meet", step, "combine_flags")
        self._check_peers()

    def _why_not_fp8(self) -> str | None:
        if self._phases is reference:
            return None
        if interpreting():
            return "Triton's interpreter casts to it wrongly"
        return "they need sm_89 or later" if torch.cuda.get_device_capability(self.device) < (8, 9) else None

    def __repr__(self) -> str:
        kind = f"rank {self.held.start}" if self._has_peers else "virtual ranks"
        return f"AllToAll({self.layout}, {self.num_experts} experts, {kind} on {self.device})"

    @property
    def _has_peers(self) -> bool:
        return len(self.held) < self.layout.ranks

    def _run(self, phase: str, *args: Any) -> None:
        getattr(self._phases, phase)(*args)
        if self.watch is not None:
            self.watch(phase)

    def _check_peers(self) -> None:
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if self.check and self._has_peers and not capturing:
            self.synchronize()

    def _place(self, tokens: int, x: Row, scales: Row | None) -> tuple[dict[str, Region], list[Batch]]:
        """A step's regions and views. The last step's are kept: making them takes longer than the kernels."""
        if (key := (tokens, x, scales)) not in self._placed:
            regions = self.layout.regions(tokens, activations=x, scales=scales)

            def rows(rank: int, name: str) -> Any:
                return regions[name].view(self.workspaces[rank]).flatten(0, 1) if name in regions else None

            with torch.inference_mode(False):
                batches = [
                    Batch(
                        rows(rank, "activations"),
                        rows(rank, "scales"),
                        Routing(rows(rank, "expert_ids"), rows(rank, "weights")),
                        rows(rank, "combine"),
                    )
                    for rank in self.held
                ]
            self._placed = {key: (regions, batches)}
        return self._placed[key]

    def _starts_of(self, counts: tuple[int, ...]) -> Tensor | None:
        """Kept, because a CUDA graph may read one for as long as it lives."""
        if len(set(counts)) > 1 and counts not in self._starts:
            self._starts[counts] = torch.tensor([0, *itertools.accumulate(counts)], device=self.device)
        return self._starts.get(counts)


def check_timeout(timeout: object) -> None:
    checks.check_number("timeout, in seconds,", timeout, 0.001, 86400)


def check_counts(tokens_per_rank: Any, ranks: int) -> tuple[int, ...]:
    if not isinstance(tokens_per_rank, Sequence) or len(tokens_per_rank) != ranks:
        came = f"the {type(tokens_per_rank).__name__} {tokens_per_rank!r}"
        raise ValueError(f"tokens_per_rank must be a list of {ranks} integers, got {came}")
    for count in tokens_per_rank:
        checks.check_int("each of tokens_per_rank", count, 0)
    return tuple(map(int, tokens_per_rank))


def _agree(peers: Processes, layout: WorkspaceLayout, num_experts: int, device: torch.device) -> None:
    peers.agree(f"{layout} and {num_experts} experts on {device.type}")
    if peers.size != layout.ranks:
        raise ValueError(f"layout must have the group's {peers.size} ranks, got {layout.ranks}")
    if reason := peers.why_no_shared_memory(device):
        raise ValueError(f"the one-sided all-to-all needs shared memory, but {reason}")


def _row(payload: Tensor) -> Row:
    return payload.shape[1], payload.dtype


@functools.cache
def _warn_of_block_policy() -> None:
    warnings.warn(
        "TLLM_MOE_A2A_ONE_BLOCK_PER_TOKEN has no effect: moelab always gives each token one block",
        stacklevel=3,
    )
