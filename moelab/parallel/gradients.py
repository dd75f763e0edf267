"""The backward pass of a parallel layer.

A dispatch copies rows and a combine adds them up, so each is the other's backward. Both run as they do in
inference, and their results are then tied into autograd's graph. The experts between them have their own
backward. Every rank builds the same nodes, whatever it holds, so all run the same transfers in one order.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.experts.scheduler import Batch, Combine
from moelab.parallel.placing import add_replicas
from moelab.parallel.processes import Processes, fingerprint
from moelab.parallel.strategies import Move, Strategy, copy_taken
from moelab.parallel.virtual import Virtual
from moelab.routing import Routing
from moelab.weights import ExpertWeights

QUANTISED = (
    "a parallel layer has no gradients through quantised tokens: to train, use 'nvfp4' or 'mxfp4' without "
    "fp4_activations, or one rank. A backend of your own can quantise in run_moe, and not in quantize_input"
)


class Call(NamedTuple):
    """What the backward pass must know of a forward call. Virtual ranks need only the defaults."""

    name: str = ""  # the same on all ranks
    same_loss: bool = False  # compare the ranks' gradients of the output
    why_not: Callable[[], str | None] = lambda: None  # is asked when the backward pass starts


@dataclasses.dataclass
class Mean:
    """How far a sharded layer's gradients are averaged over the ranks' losses."""

    divisor: int = 1  # of each gradient that reaches the experts
    copies: bool = False  # `data_parallel` spans several copies of the layer
    pending: bool = False  # a gradient has come since `average_gradients`

    def hook(self, grad: Tensor) -> Tensor:
        self.pending = True
        return grad / self.divisor if self.divisor > 1 else grad


class Tie(torch.autograd.Function):
    """Makes `outputs` depend on `inputs`. `back` gives the first inputs' gradients from the outputs'.

    Any further inputs get none, but their own nodes are sure to run, if need be on zeros.
    """

    @staticmethod
    def forward(ctx: Any, back: Move, outputs: list[Tensor], anchor: Tensor, *inputs: Tensor) -> Any:
        ctx.back, ctx.inputs = back, len(inputs)
        ctx.save_for_backward(anchor)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("a parallel layer has no second derivatives, so create_graph must be False")
        _ = ctx.saved_tensors  # a checkpoint runs the forward pass again here, and not in mid-transfer
        found = ctx.back(list(grads))
        return None, None, None, *found, *[None] * (ctx.inputs - len(found))


class Tape:
    """One call's strategy, with gradients. `untracked` is the error for a backend that has none."""

    def __init__(self, strategy: Strategy, call: Call, x: Tensor, untracked: str) -> None:
        self.strategy, self.call, self.untracked = strategy, call, untracked
        self.plain = x.shape[1:], x.dtype
        self.anchor = x.new_empty(0).requires_grad_()  # for a rank on which nothing else needs a gradient
        self.parts: list[Tensor] = []
        self.chunks = 0
        self.refusal = ""  # why there will be no backward pass
        self.chunk_tokens, self.all_slots = strategy.chunk_tokens, strategy.all_slots
        self.first_replicas = strategy.first_replicas

    def begin(self, shards: list[ExpertWeights], row: Sequence[int]) -> list[ExpertWeights]:
        """The weights to run on. Through them, each of an expert's replicas gets the sum of all."""
        peers = self.strategy.peers
        if not isinstance(peers, Processes):  # gathered from the whole layer, whose backward adds them up
            self.parts = [t for own in shards for t in own if isinstance(t, Tensor)]
            return shards
        parts = {name: t for name, t in shards[0]._asdict().items() if getattr(t, "requires_grad", False)}
        replicas = len(set(row)) < len(row)
        if replicas:  # which must be frozen on all ranks or on none
            self.call = self.call._replace(name=f"{self.call.name}, training {list(parts)} on replicas")
        call = self.call

        def back(grads: list[Tensor]) -> list[Tensor]:
            if not replicas:
                return grads
            with _together(peers, call, "the replicas"):
                return [add_replicas(peers, grad, row) for grad in grads]

        self.parts = self._tie(back, list(parts.values()), list(parts.values())) if parts else []
        return [shards[0]._replace(**dict(zip(parts, self.parts, strict=True)))]  # type: ignore[arg-type]

    def dispatch(self, batches: list[Batch], counts: Sequence[int]) -> tuple[list[Batch], Combine]:
        # The backward functions outlive the call, so they must hold neither this object nor any rows.
        peers, call, chunk, held = self.strategy.peers, self.call, self.chunks, len(batches)
        self.chunks += 1
        if any(b.scales is not None or (b.x.shape[1:], b.x.dtype) != self.plain for b in batches):
            self.refusal = QUANTISED
        with torch.no_grad():
            arrived, combine, dispatch_backward, combine_backward = self.strategy.travel(batches, counts)
            if self.refusal:  # `end` refuses. A tracked result must still stay out of the workspace.
                return [batch._replace(out=None) for batch in arrived], torch.no_grad()(combine)
            sizes = [len(self.strategy.experts[rank]) for rank in peers.held]
            taken = [
                ((b.routing.ids >= 0) & (b.routing.ids < size)).any(dim=1)
                for b, size in zip(arrived, sizes, strict=True)
            ]
            rows = _payloads(arrived)
            if arrived[0].out is not None:  # views of a workspace, which the next step overwrites
                rows = list(map(copy_taken, rows, taken * 2))

        def bring_home(grads: list[Tensor]) -> list[Tensor]:
            with _together(peers, call, f"chunk {chunk}'s dispatch"):
                return dispatch_backward(grads[:held]) + dispatch_backward(grads[held:])

        rows = self._tie(bring_home, rows, _payloads(batches))

        def tied_combine(partials: list[Tensor]) -> list[Tensor]:
            cut_off = [work for y, work in zip(partials, taken, strict=True) if not y.requires_grad]
            reason = self.untracked

            def send_out(grads: list[Tensor]) -> list[Tensor]:
                step = f"chunk {chunk}'s combine"
                if call.same_loss:
                    step += f", with gradient {fingerprint(*grads)} (the same tokens need the same loss)"
                with _together(peers, call, step, reason if any(work.any() for work in cut_off) else None):
                    return combine_backward(grads)

            with torch.no_grad():
                ys = combine(partials)
            return self._tie(send_out, ys, [*partials, *rows, *self.parts])

        own = zip(rows[:held], arrived, rows[held:], strict=True)
        return [Batch(x, None, Routing(b.routing.ids, weights)) for x, b, weights in own], tied_combine

    def end(self, ys: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        """The first node of the backward pass, which refuses if there is no way back to the `inputs`.

        A checkpoint ends its rerun by raising from the last node that saves a tensor. So this one must be
        made after the transfers, where an exception does not cost the group.
        """
        call, refusal = self.call, self.refusal

        def back(grads: list[Tensor]) -> list[Tensor]:
            if reason := refusal or call.why_not():
                raise RuntimeError(reason)
            return grads

        return self._tie(back, ys, [*ys, *inputs])

    def _tie(self, back: Move, outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        return list(Tie.apply(back, outputs, self.anchor, *inputs))


def _payloads(batches: list[Batch]) -> list[Tensor]:
    return [batch.x for batch in batches] + [batch.routing.weights for batch in batches]


@contextlib.contextmanager
def _together(
    peers: Virtual | Processes, call: Call, step: str, refusal: str | None = None
) -> Iterator[None]:
    """Real ranks first make sure that all are at this step, since a transfer cannot tell."""
    if refusal:
        with peers.before_roll_call() if isinstance(peers, Processes) else contextlib.nullcontext():
            raise RuntimeError(refusal)
    if isinstance(peers, Processes):
        peers.agree(f"the backward pass of {call.name}, at {step}")
    with peers.in_step():
        yield
