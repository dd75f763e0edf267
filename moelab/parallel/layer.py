"""`shard` and `simulate`: an `MoE` across real ranks, or virtual ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moelab.checks import check_flags, check_int
from moelab.experts.slots import SlotMap
from moelab.layer import MoE, Router
from moelab.layer.moe import shape_as
from moelab.layout import MAX_RANKS
from moelab.parallel import modes
from moelab.parallel.all_to_all import AllToAll, check_timeout
from moelab.parallel.gradients import Call
from moelab.parallel.placing import Row, check_row_for
from moelab.parallel.processes import Processes, fingerprint
from moelab.parallel.runner import Runner, Work, prepare_work
from moelab.parallel.sharded import ShardedMoE, describe_row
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
    placement: Row | None = None,
    routings: Sequence[Routing] | None = None,
    max_tokens: int | None = None,
    fp8_combine: bool = False,
) -> Simulation:
    """Run `layer` on up to 64 virtual ranks in this process, with the code that real ranks run.

    A loss made from the outputs gives its gradients to the inputs and to `layer`'s own parameters.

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
    row = () if placement is None else check_row_for(layer, placement, mode, ranks)
    if not row:
        modes.check_divisible(layer, mode, ranks)
    given: Sequence[Routing | None] = [None] * ranks if routings is None else routings
    if not isinstance(given, list | tuple) or isinstance(given, Routing) or len(given) != ranks:
        raise ValueError(f"routings must be a list with one Routing for each of the {ranks} ranks")
    parts = [modes.cut(layer.expert_weights, mode, rank, ranks, row) for rank in range(ranks)]
    work = [prepare_work(layer, *own) for own in zip(inputs, given, parts, strict=True)]
    top_k = work[0].routing.ids.shape[1]
    for rank, own in enumerate(work):
        if own.routing.ids.shape[1] != top_k:
            raise ValueError(f"rank {rank} must have rank 0's K, {top_k}, got {own.routing.ids.shape[1]}")
        if not modes.MODES[mode].own_tokens and not _same_tokens(own, work[0]):
            raise ValueError(f"in mode {mode} all ranks must have the same tokens, and rank {rank}'s differ")
    counts = [len(own.x) for own in work]
    rows = max(*counts, 1) * (top_k if layer.weight_input else 1)
    runner = Runner(Virtual(ranks), mode, comm, max_tokens or min(rows, MAX_TOKENS), fp8_combine)
    runner.choose(layer, top_k)
    slots = SlotMap(row, layer.num_experts, layer.down.device) if row else None
    ys = runner.run(layer, work, counts, slots, Call() if any(own.needing_grad() for own in work) else None)
    outputs = [shape_as(y, x) for x, y in zip(inputs, ys, strict=True)]
    return Simulation(outputs, mode, runner.comm, runner.reason, runner.exchange)


def shard(
    layer: MoE,
    group: Any = None,
    *,
    mode: str = "DEP",
    comm: str = "auto",
    placement: Row | None = None,
    max_tokens: int = MAX_TOKENS,
    fp8_combine: bool = False,
    timeout: float = 60.0,
    check: bool = True,
) -> ShardedMoE:
    """This process's part of `layer`, as a module. Every rank of `group` calls it, with the same layer.

    Args:
        group: a torch.distributed group on NCCL or gloo; by default all processes.
        mode: the first letter is D if each rank has its own tokens, T if all have the same. Then EP gives a
            rank some of the experts, and TP a slice of every expert's width.
        comm: "one_sided", "two_sided" or "allgather" for DEP; "allgather" for DTP; "allreduce" for TEP and
            TTP; or "auto". The module's `.comm` and `.reason` tell which one runs, and why.
        placement: in DEP and TEP, the expert in each slot, in rank order: this layer's row of a `Placement`'s
            table, or a `Placement` of one layer. The module's `.place` changes it between steps.
        max_tokens: the most tokens that a rank sends at a time, which sizes the workspace. More go in chunks.
        fp8_combine: with "one_sided", results travel back as unscaled e4m3.
        timeout: the seconds that a rank waits for its peers, before it raises an error that names them.
        check: compare a sample of the ranks' weights; at each call, of their router and shared expert, and
            in modes TEP and TTP of their tokens and those tokens' gradient; and as in `AllToAll`. On a GPU,
            these make the host wait.
    """
    check_timeout(timeout)
    peers = Processes(group, timeout)
    with peers.before_roll_call():
        _check_options(layer, mode, comm, max_tokens, fp8_combine)
        check_flags(check=check)
        row = () if placement is None else check_row_for(layer, placement, mode, peers.size)
    options = f"{mode=}, {comm=}, max_tokens={max_tokens}, {fp8_combine=}"
    sizes = (layer.hidden, layer.width, layer.num_experts, layer.top_k, layer.shared_width)
    peers.agree(
        f"sizes {sizes}, {layer.activation}, {layer.interleaved=}, {layer.expert_weights.storage}, {options}"
    )
    peers.agree(describe_row(row))
    if isinstance(layer.router, Router):
        peers.agree(repr(layer.router))
    weights = fingerprint(*layer.parameters(), *layer.buffers()) if check else "unchecked"
    peers.agree(f"weights {weights} (build the layer from one seed or checkpoint)")
    if not row:
        modes.check_divisible(layer, mode, peers.size)
    runner = Runner(peers, mode, comm, max_tokens, fp8_combine, timeout, check)
    runner.choose(layer, layer.top_k)
    return ShardedMoE(layer, runner, f"layer {weights} ({options})", row)


def _check_options(layer: object, mode: str, comm: str, max_tokens: int, fp8_combine: bool) -> None:
    if not isinstance(layer, MoE) or isinstance(layer, ShardedMoE):
        raise TypeError(f"layer must be a whole moelab.MoE, got {type(layer).__name__}")
    modes.check_mode(mode, comm)
    check_int("max_tokens", max_tokens, 1, 2**24)
    check_flags(fp8_combine=fp8_combine)


def _same_tokens(one: Work, other: Work) -> bool:
    pairs = zip(*((own.x, own.routing.ids.long(), own.routing.weights) for own in (one, other)), strict=True)
    return all(a.shape == b.shape and ((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)
