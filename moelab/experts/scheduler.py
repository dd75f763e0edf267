"""The one forward path: map experts to slots, then quantise, dispatch, run and combine, chunk by chunk."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_tensor, transforming
from moelab.experts.backends import Backend, Reference
from moelab.experts.communication import Batch, Communication
from moelab.experts.slots import SlotMap
from moelab.ops.experts import experts, needing_grad
from moelab.quantized.matrices import NO_GRADIENTS
from moelab.routing import Routing
from moelab.weights import ExpertWeights

ALONE = Communication()


def forward(
    inputs: list[tuple[Tensor, Routing]],
    shards: list[ExpertWeights],
    backend: Backend,
    max_tokens: int | None,
    weight_input: bool,
    comm: Communication = ALONE,
    counts: Sequence[int] = (),
    slots: SlotMap | None = None,
) -> list[Tensor]:
    """[T,H] -> [T,H] for each rank that this process holds. `counts` has every rank's T."""
    counts = counts or [inputs[0][0].shape[0]]
    if slots is not None:  # before the tokens are cut, so that the rotation carries on from chunk to chunk
        inputs = [
            (x, Routing(slots.assign(routing.ids, start), routing.weights))
            for (x, routing), start in zip(inputs, comm.first_replicas(), strict=True)
        ]
    if weight_input:
        # Each of a token's experts sees its own scaled copy, so each (token, expert) pair becomes a token.
        top_k = inputs[0][1].ids.shape[1]
        pairs = [_as_pairs(x, routing, comm.all_slots(len(shards[0].down))) for x, routing in inputs]
        ys = forward(pairs, shards, backend, max_tokens, False, comm, [n * top_k for n in counts])
        return [
            y.view(x.shape[0], top_k, x.shape[1]).sum(dim=1, dtype=x.dtype)
            for y, (x, _) in zip(ys, inputs, strict=True)
        ]
    cap = comm.chunk_tokens(max_tokens)
    traced = torch.compiler.is_compiling() and not transforming()
    if cap and traced and comm is ALONE and isinstance(backend, Reference) and not shards[0].quantized:
        # A traced loop needs a graph for each number of chunks, so built-in backends loop inside their op.
        return [experts(*inputs[0], shards[0], backend.method, backend.batch_invariant, max_tokens=cap)]
    if cap is None or max(counts) <= cap:
        return _run_chunk(inputs, shards, backend, comm, counts)

    # Every rank takes part in every chunk, so each cuts its own tokens into the same number.
    number = -(-max(counts) // cap)
    cut = [[t.tensor_split(number) for t in (x, *routing)] for x, routing in inputs]
    results = []
    for c in range(number):
        chunk = [(x[c], Routing(ids[c], shares[c])) for x, ids, shares in cut]
        results.append(
            _run_chunk(chunk, shards, backend, comm, [(n + number - 1 - c) // number for n in counts])
        )
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def _as_pairs(x: Tensor, routing: Routing, slots: int) -> tuple[Tensor, Routing]:
    ids = routing.ids.long()
    shares = torch.where((ids >= 0) & (ids < slots), routing.weights, 0)  # or a NaN would reach x's gradient
    scaled = (x[:, None] * shares[..., None]).to(x.dtype).flatten(0, 1)
    return scaled, Routing(routing.ids.reshape(-1, 1), torch.ones_like(routing.weights).reshape(-1, 1))


def _run_chunk(
    inputs: list[tuple[Tensor, Routing]],
    shards: list[ExpertWeights],
    backend: Backend,
    comm: Communication,
    counts: Sequence[int],
) -> list[Tensor]:
    batches = [
        Batch(*backend.quantize_input(x, weights), routing)
        for (x, routing), weights in zip(inputs, shards, strict=True)
    ]
    arrived, combine = comm.dispatch(batches, counts)
    partials = []
    for batch, weights, (x, routing) in zip(arrived, shards, inputs, strict=True):
        if batch.out is not None and backend.supports_moe_output_in_alltoall_workspace():
            y = backend.run_moe(batch.x, batch.scales, batch.routing, weights, out=batch.out)
        else:
            y = backend.run_moe(batch.x, batch.scales, batch.routing, weights)
        shape = (batch.routing.ids.shape[0], x.shape[1])
        check_tensor("the result of the backend's run_moe", y, shape, device=x.device)
        untracked = comm is ALONE and not y.requires_grad  # among ranks, all must refuse together
        if untracked and (cut_off := needing_grad(x, routing, weights)) and routing.ids.numel():
            reason = NO_GRADIENTS if weights.quantized else describe_untracked(backend)
            y = RefuseBackward.apply(reason, y, *cut_off)
        partials.append(y.to(x.dtype))
    return combine(partials)


def describe_untracked(backend: Backend) -> str:
    return (
        f"backend {type(backend).__name__!r} has no gradients: its run_moe returned a tensor that autograd "
        "does not track. Give it a backward, train with another backend, or run it under torch.no_grad()"
    )


class RefuseBackward(torch.autograd.Function):
    """Work that autograd cannot see into would otherwise leave gradients missing, and say nothing."""

    @staticmethod
    def forward(ctx: Any, reason: str, y: Tensor, *inputs: Tensor) -> Tensor:
        ctx.reason = reason
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(ctx.reason)
