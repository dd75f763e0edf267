"""`shard` and `simulate`: an `MoE` across real ranks, or virtual ones."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from moelab.checks import check_flags, check_int
from moelab.layer import MoE, Router
from moelab.layout import MAX_RANKS
from moelab.parallel import modes
from moelab.parallel.all_to_all import AllToAll, check_counts, check_timeout
from moelab.parallel.plan import Plan, Work, prepare_work
from moelab.parallel.processes import Processes
from moelab.parallel.virtual import Virtual
from moelab.routing import Routing

MAX_TOKENS = 2048


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Simulation:
    outputs: list[Tensor]  # one a rank, each shaped as its input
    mode: str
    comm: str
    reason: str  # why that strategy
    all_to_all: AllToAll | None  # with "one_sided": the workspaces, as the last chunk left them

    def __repr__(self) -> str:
        return f"Simulation({len(self.outputs)} ranks, {self.mode}, {self.comm} because {self.reason})"


def simulate(
    layer: MoE,
    inputs: Sequence[Tensor],
    *,
    mode: str = "DEP",
    comm: str = "auto",
    routings: Sequence[Routing] | None = None,
    max_tokens: int | None = None,
    fp8_combine: bool = False,
) -> Simulation:
    """Run `layer` on up to 64 virtual ranks in this process, with the code that real ranks run.

    Args:
        inputs: [..., H] for each rank. In modes TEP and TTP they are all equal.
        routings: one a rank, in place of the router's.
        max_tokens: by default the busiest rank's tokens, up to 2048. It and the rest are as in `shard`.
    """
    _check_options(layer, mode, comm, MAX_TOKENS if max_tokens is None else max_tokens, fp8_combine)
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs must be a list with one tensor for each rank, got {type(inputs).__name__}")
    ranks = len(inputs)
    check_int("the number of inputs", ranks, 1, MAX_RANKS)
    modes.check_divisible(layer, mode, ranks)
    given: Sequence[Routing | None] = [None] * ranks if routings is None else routings
    if not isinstance(given, list | tuple) or isinstance(given, Routing) or len(given) != ranks:
        raise ValueError(f"routings must be a list with one Routing for each of the {ranks} ranks")
    whole = modes.weights_of(layer)
    work = [prepare_work(layer, inputs[r], given[r], modes.cut(whole, mode, r, ranks)) for r in range(ranks)]
    top_k = work[0].routing.ids.shape[1]
    for rank, own in enumerate(work):
        if own.routing.ids.shape[1] != top_k:
            raise ValueError(f"rank {rank} must have rank 0's K, {top_k}, got {own.routing.ids.shape[1]}")
        if not modes.MODES[mode].own_tokens and not _same_tokens(own, work[0]):
            raise ValueError(f"in mode {mode} all ranks must have the same tokens, and rank {rank}'s differ")
    counts = [len(own.x) for own in work]
    rows = max(*counts, 1) * (top_k if layer.weight_input else 1)
    plan = Plan(Virtual(ranks), mode, comm, max_tokens or min(rows, MAX_TOKENS), fp8_combine)
    plan.choose(layer, top_k)
    outputs = [y.reshape(x.shape) for x, y in zip(inputs, plan.run(layer, work, counts), strict=True)]
    return Simulation(outputs, mode, plan.comm, plan.reason, plan.exchange)


def shard(
    layer: MoE,
    group: Any = None,
    *,
    mode: str = "DEP",
    comm: str = "auto",
    max_tokens: int = MAX_TOKENS,
    fp8_combine: bool = False,
    timeout: float = 60.0,
    check: bool = True,
) -> "ShardedMoE":
    """This process's part of `layer`, as a module. Every rank of `group` calls it, with the same layer.

    Args:
        group: a torch.distributed group on NCCL or gloo; by default all processes.
        mode: the first letter is D if each rank has its own tokens, T if all have the same. Then EP gives a
            rank some of the experts, and TP a slice of every expert's width.
        comm: "one_sided", "two_sided" or "allgather" for DEP; "allgather" for DTP; "allreduce" for TEP and
            TTP; or "auto". The module's `.comm` and `.reason` tell which one runs, and why.
        max_tokens: the most tokens that a rank sends at a time, which sizes the workspace. More go in chunks.
        fp8_combine: with "one_sided", results travel back as unscaled e4m3.
        timeout: the seconds that a rank waits for its peers, before it raises an error that names them.
        check: compare a sample of the ranks' weights, and in modes TEP and TTP of their tokens; and as in
            `AllToAll`. On a GPU, the last two make each call wait for the device.
    """
    check_timeout(timeout)
    peers = Processes(group, timeout)
    with peers.before_roll_call():
        _check_options(layer, mode, comm, max_tokens, fp8_combine)
        check_flags(check=check)
    options = f"{mode=}, {comm=}, max_tokens={max_tokens}, fp8_combine={bool(fp8_combine)}"
    sizes = (layer.hidden, layer.width, layer.num_experts, layer.top_k, layer.shared_width)
    peers.agree(
        f"sizes {sizes}, {layer.activation}, {layer.down.dtype} on {layer.down.device.type}, {options}"
    )
    if isinstance(layer.router, Router):
        peers.agree(repr(layer.router))
    weights = _fingerprint(*layer.parameters(), *layer.buffers()) if check else "unchecked"
    peers.agree(f"weights {weights} (build the layer from one seed or checkpoint)")
    modes.check_divisible(layer, mode, peers.size)
    plan = Plan(peers, mode, comm, max_tokens, fp8_combine, timeout, check)
    plan.choose(layer, layer.top_k)
    return ShardedMoE(layer, plan, f"layer {weights} ({options})")


class ShardedMoE(MoE):
    """It has a copy of this rank's part of the experts, and the layer's own router and shared expert."""

    def __init__(self, layer: MoE, plan: Plan, label: str) -> None:
        names = ("router", "shared_width", "backend", "activation", "weight_input", "batch_invariant")
        options = {name: getattr(layer, name) for name in (*names, "max_tokens")}
        super().__init__(layer.hidden, layer.width, layer.num_experts, layer.top_k, **options, device="meta")
        own = modes.cut(modes.weights_of(layer), plan.mode, plan.peers.held.start, plan.peers.size)
        for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
            if (part := getattr(own, name)) is not None:
                copy = part.detach().clone(memory_format=torch.contiguous_format)
                part = nn.Parameter(copy, getattr(layer, name).requires_grad)
            setattr(self, name, part)
        self.shared_gate_up, self.shared_down = layer.shared_gate_up, layer.shared_down
        self.training, self.mode, self._plan, self._label = layer.training, plan.mode, plan, label

    @property
    def _peers(self) -> Processes:
        return cast(Processes, self._plan.peers)

    @property
    def comm(self) -> str:
        return self._plan.comm

    @property
    def reason(self) -> str:
        return self._plan.reason

    @property
    def all_to_all(self) -> AllToAll | None:
        """The workspace that the last call used, if it was one-sided."""
        return self._plan.exchange

    def forward(
        self, x: Tensor, routing: Routing | None = None, *, tokens_per_rank: Sequence[int] | None = None
    ) -> Tensor:
        """Every rank calls it, with no tokens if it has none.

        The ranks first tell each other their token counts, on the host. If all pass the same
        `tokens_per_rank`, they skip that.
        """
        run = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return run(x, routing, tokens_per_rank)

    def _forward(self, x: Tensor, routing: Routing | None, tokens_per_rank: Sequence[int] | None) -> Tensor:
        peers, same_tokens = self._peers, not modes.MODES[self.mode].own_tokens
        if tokens_per_rank is None:
            with peers.before_roll_call():
                work = prepare_work(self, x, routing, modes.weights_of(self))
            kind = f"{work.x.dtype} on {x.device.type}, K {work.routing.ids.shape[1]}"
            setting = f"{self._label}, {kind}, weight_input {self.weight_input}, chunks of {self.max_tokens}"
            if same_tokens:
                ids, shares = work.routing
                which = _fingerprint(work.x, ids.long(), shares.float()) if self._plan.check else "unchecked"
                setting += f", {len(work.x)} tokens {which} (mode {self.mode} needs the same on all)"
            counts = tuple(peers.agree(setting, len(work.x)))
        else:
            counts, me = check_counts(tokens_per_rank, peers.size), peers.held.start
            if same_tokens and len(set(counts)) > 1:
                raise ValueError(f"tokens_per_rank must be all equal in mode {self.mode}, got {list(counts)}")
            with peers.in_step():  # the others are going ahead, whatever this rank finds
                work = prepare_work(self, x, routing, modes.weights_of(self))
                if counts[me] != len(work.x):
                    raise ValueError(
                        f"tokens_per_rank[{me}] must be this rank's {len(work.x)} tokens, got {counts[me]}"
                    )
        self._plan.choose(self, work.routing.ids.shape[1])
        with peers.in_step():
            return self._plan.run(self, [work], counts)[0].reshape(x.shape)

    def get_extra_state(self) -> Tensor:
        """Which part this is. The ranks' parts have the same shapes, so nothing else would tell."""
        return torch.tensor([self._peers.held.start, self._peers.size], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It was compared before anything was loaded."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        own = self.get_extra_state()
        if (saved := state.get(f"{prefix}_extra_state", own).tolist()) != own.tolist():
            raise ValueError(
                f"this state_dict is the part of rank {saved[0]} of {saved[1]}, and this is rank {own[0]} "
                f"of {own[1]}: save one for each rank, or load the whole layer and then shard it"
            )
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        place = f"rank {self._peers.held.start} of {self._peers.size}"
        return f"{super().extra_repr()}, {place}, mode={self.mode!r}, comm={self.comm!r}"


def _check_options(layer: object, mode: str, comm: str, max_tokens: int, fp8_combine: bool) -> None:
    if not isinstance(layer, MoE) or isinstance(layer, ShardedMoE):
        raise TypeError(f"layer must be a whole moelab.MoE, got {type(layer).__name__}")
    modes.check_mode(mode, comm)
    check_int("max_tokens", max_tokens, 1, 2**24)
    check_flags(fp8_combine=fp8_combine)


def _fingerprint(*tensors: Tensor) -> str:
    """A checksum of about a thousand elements from each, spread evenly."""
    checksum = 0
    for tensor in tensors:
        if tensor.numel() and not tensor.is_meta:
            sample = tensor.detach().reshape(-1)[:: tensor.numel() // 1024 | 1]
            checksum = zlib.crc32(repr(sample.tolist()).encode(), checksum)
    return f"#{checksum:08x}"


def _same_tokens(one: Work, other: Work) -> bool:
    pairs = zip(*((own.x, own.routing.ids.long(), own.routing.weights) for own in (one, other)), strict=True)
    return all(a.shape == b.shape and ((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)
