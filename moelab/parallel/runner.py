"""A layer's parallel forward pass, the same for virtual ranks and real ones."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moelab import checks
from moelab._compat import transforming
from moelab.experts import Backend, scheduler
from moelab.experts.backends import describe_untracked
from moelab.experts.scheduler import prepare
from moelab.experts.slots import SlotMap
from moelab.layer import MoE
from moelab.layout import MAX_RANKS, MAX_TOP_K
from moelab.parallel import modes, strategies
from moelab.parallel.all_to_all import AllToAll
from moelab.parallel.gradients import Call, Tape
from moelab.parallel.processes import Processes
from moelab.parallel.virtual import Virtual
from moelab.routing import Routing
from moelab.weights import ExpertWeights, needing_grad


class Work(NamedTuple):
    """One held rank's operands, checked."""

    tokens: Tensor  # as they came, for the shared expert
    x: Tensor
    routing: Routing
    weights: ExpertWeights
    backend: Backend

    def needing_grad(self) -> list[Tensor]:
        return needing_grad(self.x, self.routing, self.weights)


def prepare_work(layer: MoE, x: Tensor, routing: Routing | None, weights: ExpertWeights) -> Work:
    if transforming():
        raise ValueError("a parallel layer has no forward-mode derivative or torch.func rule")
    tokens, routing = layer.route_tokens(x, routing)
    options = layer.backend, layer.batch_invariant, layer.weight_input, layer.max_tokens
    x, weights, backend = prepare(tokens, routing, weights, *options)
    checks.check_int("the routing's K", routing.ids.shape[1])
    return Work(tokens, x, routing, weights, backend)


@dataclasses.dataclass
class Runner:
    """Chooses a strategy from the options of `shard` or `simulate`, and runs a layer with it."""

    peers: Virtual | Processes
    mode: str
    asked: str  # the `comm` option
    max_tokens: int
    fp8_combine: bool
    timeout: float = 60.0
    check: bool = True
    comm: str = dataclasses.field(init=False)
    reason: str = dataclasses.field(init=False)
    exchange: AllToAll | None = None

    def __deepcopy__(self, memo: object) -> "Runner":
        """A copy of a layer uses the same connections and workspaces."""
        return copy.copy(self)

    def choose(self, layer: MoE, top_k: int) -> None:
        """Set `comm` and `reason`, or refuse. On real ranks every one must call it."""
        mode, device = modes.MODES[self.mode], layer.down.device
        if self.asked != "auto":
            self.comm, self.reason = self.asked, "it was asked for"
            if self.comm == "one_sided" and (obstacle := self._why_not_one_sided(layer, top_k)):
                raise ValueError(f"comm 'one_sided' cannot run: {obstacle}")
        elif len(mode.strategies) == 1:
            self.comm, self.reason = mode.strategies[0], f"in mode {self.mode} {mode.situation}"
        elif isinstance(self.peers, Processes) and device.type != "cuda" and not self.fp8_combine:
            self.comm, self.reason = "two_sided", "on CPUs, one_sided would poll where gloo can sleep"
        elif obstacle := self._why_not_one_sided(layer, top_k):
            self.comm, self.reason = "two_sided", f"one_sided cannot run: {obstacle}"
        else:
            self.comm = "one_sided"
            self.reason = "the ranks can address each other's memory, so nothing waits for a count"
        if self.fp8_combine and self.comm != "one_sided":
            raise ValueError(f"fp8_combine needs comm 'one_sided', got {self.comm!r} because {self.reason}")
        if layer.batch_invariant and self.comm == "allreduce":
            raise ValueError(
                "comm 'allreduce' cannot serve a batch_invariant layer: the order of its sum depends on a "
                "token's place in the batch. Use mode DEP or DTP"
            )

    def _why_not_one_sided(self, layer: MoE, top_k: int) -> str | None:
        if self.peers.size > MAX_RANKS:
            return f"it takes up to {MAX_RANKS} ranks, and there are {self.peers.size}"
        if top_k > MAX_TOP_K and not layer.weight_input:
            return f"it takes up to {MAX_TOP_K} experts a token, and top_k is {top_k}"
        device = layer.down.device
        return None if device.type == "meta" else self.peers.why_no_shared_memory(device)

    def run(
        self, layer: MoE, work: list[Work], counts: Sequence[int], slots: SlotMap | None, call: Call | None
    ) -> list[Tensor]:
        """[T,H] for each held rank, by the strategy that `choose` picked. Gradients need a `call`."""
        strategy = self._strategy(layer, work[0].x.dtype, len(slots.row) if slots else layer.num_experts)
        backend = work[0].backend
        tape = call and Tape(strategy, call, work[0].x, describe_untracked(backend))
        with self.peers.in_step(), torch.set_grad_enabled(tape is not None):
            inputs = [(own.x, _portable(own, layer.num_experts)) for own in work]
            shards = [own.weights for own in work]
            if tape:
                shards = tape.begin(shards, slots.row if slots else ())
            ys = scheduler.forward(
                inputs, shards, backend, layer.max_tokens, layer.weight_input, tape or strategy, counts, slots
            )
        self.exchange = strategy.latest if isinstance(strategy, strategies.OneSided) else None
        if tape:
            ys = tape.end(ys, [t for own in work for t in own.needing_grad()])
        return [layer.add_shared_expert(own.tokens, y) for own, y in zip(work, ys, strict=True)]

    def _strategy(self, layer: MoE, dtype: torch.dtype, slots: int) -> strategies.Strategy:
        common = self.peers, modes.slots_of(slots, self.mode, self.peers.size), self.max_tokens
        if self.comm == "one_sided":
            named = {"reference": "reference", "triton": "triton", "dense": "triton"}
            backend = named.get(layer.backend, "auto") if isinstance(layer.backend, str) else "auto"
            options = {"backend": backend, "timeout": self.timeout, "check": self.check}
            return strategies.OneSided(*common, layer.hidden, dtype, self.fp8_combine, options)
        kinds = {"two_sided": strategies.TwoSided, "allgather": strategies.AllGather}
        return kinds.get(self.comm, strategies.AllReduce)(*common)


def _portable(work: Work, num_experts: int) -> Routing:
    """The routing in the types that every rank expects, whatever its own router gave."""
    ids = work.routing.ids.long().clamp(-1, num_experts).int()
    return Routing(ids, work.routing.weights.to(torch.promote_types(work.x.dtype, torch.float32)))
