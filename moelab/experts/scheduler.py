"""The one forward path: map experts to slots, then quantise, dispatch, run and combine, chunk by chunk.

`run_experts` is its case of one rank, which has nothing to dispatch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moelab._compat import transforming
from moelab.checks import check_tensor, once_per_signature
from moelab.experts import op
from moelab.experts.arguments import autocast, check_call
from moelab.experts.backends import BACKENDS, Backend, BuiltIn, with_backward
from moelab.experts.slots import SlotMap
from moelab.quantized import Quantized
from moelab.routing import Routing, chunks
from moelab.weights import ExpertWeights

Combine = Callable[[list[Tensor]], list[Tensor]]
BUILT_IN = frozenset(BACKENDS.values())  # their results need no check


class Batch(NamedTuple):
    """One rank's rows, on their way to the experts."""

    x: Tensor
    scales: Tensor | None
    routing: Routing
    out: Tensor | None = None  # [rows,H]: a result written here is not copied on its way back


class Communication(Protocol):
    """A way to move tokens between ranks. Each list has an entry for each rank that this process holds."""

    def chunk_tokens(self, max_rows: int | None) -> int:
        """The most tokens a rank in one dispatch, if the experts may be given `max_rows` rows at a time."""

    def all_slots(self) -> int:
        """How many ids name an expert on some rank."""

    def first_replicas(self) -> Sequence[int]:
        """Where each held rank starts, as its tokens rotate over an expert's replicas."""

    def dispatch(self, batches: list[Batch], counts: Sequence[int]) -> tuple[list[Batch], Combine]:
        """Each rank's work, with local ids, and the function that brings the results back."""


def run_experts(
    x: Tensor,
    routing: Routing,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    activation: str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    backend: str | Backend = "auto",
    interleaved: bool = False,
    weight_input: bool = False,
    batch_invariant: bool = False,
    max_tokens: int | None = None,
) -> Tensor:
    """Send each token through its experts and add the results by their routing weights.

    Args:
        x: [T,H]. The matrices and biases have its dtype and device. Any strides will do.
        routing: ids and weights, both [T,K].
        gate_up: [E,2I,H] with the gate rows first, or [E,I,H] for "relu2".
        down: [E,H,I]. Either may be a `Quantized`, which serves any dtype of x and is frozen.
        activation: "swiglu", "geglu", "geglu_tanh", "swiglu_clamped" (gpt-oss) or "relu2" (ungated).
        gate_up_bias: one per row of `gate_up`.
        down_bias: [E,H].
        backend: "auto" (Triton on a GPU, else the reference), "reference", "triton", "dense" or a `Backend`.
        interleaved: gate and up rows alternate, as gpt-oss stores them.
        weight_input: the routing weight scales the expert's input and not its output, as in Llama 4.
        batch_invariant: a token's bits do not depend on the rest of its batch. Slower.
        max_tokens: work in chunks of at most this many tokens, which bounds the scratch memory.

    Returns:
        [T,H] in x's dtype. It has gradients for x, the routing weights, the matrices and the biases, and
        both it and they have the same bits on every run.
    """
    weights = ExpertWeights(gate_up, down, activation, gate_up_bias, down_bias, interleaved)
    x, weights, chosen = prepare(x, routing, weights, backend, batch_invariant, weight_input, max_tokens)
    return forward([(x, routing)], [weights], chosen, max_tokens, weight_input)[0]


def prepare(
    x: Tensor, routing: Routing, weights: ExpertWeights, *options: Any
) -> tuple[Tensor, ExpertWeights, Backend]:
    """One rank's operands, cast and checked, and their backend. `options` are those of `check_call`."""
    if isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x, weights = autocast(x, weights)
    backend, quantized = _checked(x, routing, weights, *options)
    return x, weights._replace(dtype=x.dtype) if quantized else weights, backend


def _signature(x: Tensor, routing: Routing, weights: ExpertWeights, *options: Any) -> Hashable:
    """All that `check_call` looks at, but for the number of tokens."""
    if not isinstance(options[0], str):  # a user's backend may judge each call
        return None
    (ids, topk_weights), (gate_up, down, activation, up_bias, down_bias, interleaved, _) = routing, weights
    tokens, pairs, options = x.shape, ids.shape, (*options, activation, interleaved)
    return (
        tokens[1:], x.dtype, x.device, pairs[1:], ids.dtype, ids.device, topk_weights.dtype,
        topk_weights.device, pairs[:1] == tokens[:1], pairs == topk_weights.shape, type(routing),
        gate_up.shape, gate_up.device, gate_up.dtype if isinstance(gate_up, Tensor) else type(gate_up),
        down.shape, down.device, down.dtype if isinstance(down, Tensor) else type(down),
        up_bias is None or (up_bias.shape, up_bias.dtype, up_bias.device),
        down_bias is None or (down_bias.shape, down_bias.dtype, down_bias.device), *options,
        *map(type, options), transforming(),
    )  # fmt: skip


_checked = once_per_signature(_signature, check_call)


def forward(
    inputs: list[tuple[Tensor, Routing]],
    shards: list[ExpertWeights],
    backend: Backend,
    max_tokens: int | None,
    weight_input: bool,
    comm: Communication | None = None,
    counts: Sequence[int] = (),
    slots: SlotMap | None = None,
) -> list[Tensor]:
    """[T,H] -> [T,H] for each rank that this process holds. With `comm`, `counts` has every rank's T."""
    if slots and comm:  # before the tokens are cut, so that the rotation carries on from chunk to chunk
        inputs = [
            (x, Routing(slots.assign(routing.ids, start), routing.weights))
            for (x, routing), start in zip(inputs, comm.first_replicas(), strict=True)
        ]
    if weight_input:
        # Each of a token's experts sees its own scaled copy, so each (token, expert) pair becomes a token.
        top_k = inputs[0][1].ids.shape[1]
        pairs = [_as_pairs(*own, comm.all_slots() if comm else len(shards[0].down)) for own in inputs]
        ys = forward(pairs, shards, backend, max_tokens, False, comm, [n * top_k for n in counts])
        return [
            y.view(x.shape[0], top_k, x.shape[1]).sum(dim=1, dtype=x.dtype)
            for y, (x, _) in zip(ys, inputs, strict=True)
        ]
    cap = comm.chunk_tokens(max_tokens) if comm else max_tokens
    if cap is None:
        return _run_chunk(inputs, shards, backend, comm, counts)
    traced = torch.compiler.is_compiling() and not transforming()
    if traced and not comm and isinstance(backend, BuiltIn) and not shards[0].quantized:
        # A traced loop needs a graph for each number of chunks, so built-in backends loop inside their op.
        return [op.experts(*inputs[0], shards[0], backend.method, backend.batch_invariant, cap)]

    # Every rank takes part in every chunk, so each cuts its own tokens into the same number.
    cut = [chunks(cap, x, *routing, most=max(counts) if comm else None) for x, routing in inputs]
    number, results = len(cut[0]), []
    for c, chunk in enumerate(zip(*cut, strict=True)):
        sizes = [(n + number - 1 - c) // number for n in counts]
        results.append(_run_chunk([(x, Routing(*rest)) for x, *rest in chunk], shards, backend, comm, sizes))
    return results[0] if number == 1 else [torch.cat(parts) for parts in zip(*results, strict=True)]


def _as_pairs(x: Tensor, routing: Routing, slots: int) -> tuple[Tensor, Routing]:
    ids = routing.ids.long()
    weights = torch.where((ids >= 0) & (ids < slots), routing.weights, 0)  # or a NaN would reach x's gradient
    scaled = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
    return scaled, Routing(routing.ids.reshape(-1, 1), torch.ones_like(routing.weights).reshape(-1, 1))


def _run_chunk(
    inputs: list[tuple[Tensor, Routing]],
    shards: list[ExpertWeights],
    backend: Backend,
    comm: Communication | None,
    counts: Sequence[int],
) -> list[Tensor]:
    if comm is None:
        (x, routing), weights = inputs[0], shards[0]
        y = backend.run_moe(*backend.quantize_input(x, weights), routing, weights)
        if type(backend) not in BUILT_IN:
            y = _as_result(y, x, routing)
        if torch.is_grad_enabled() and not y.requires_grad:
            y = with_backward(backend, y, x, routing, weights)
        return [y]
    batches = [
        Batch(*backend.quantize_input(x, weights), routing)
        for (x, routing), weights in zip(inputs, shards, strict=True)
    ]
    arrived, combine = comm.dispatch(batches, counts)
    partials = []
    for (rows, scales, routing, out), weights, (x, _) in zip(arrived, shards, inputs, strict=True):
        if out is not None and backend.supports_moe_output_in_alltoall_workspace():
            y = backend.run_moe(rows, scales, routing, weights, out=out)
        else:
            y = backend.run_moe(rows, scales, routing, weights)
        y = _as_result(y, x, routing)
        if weights.quantized and not y.requires_grad:  # a refusal is left to `comm`: all ranks must share it
            y = with_backward(backend, y, rows, routing, weights)
        partials.append(y)
    return combine(partials)


def _as_result(y: Tensor, x: Tensor, routing: Routing) -> Tensor:
    check_tensor(
        "the result of the backend's run_moe", y, (routing.ids.shape[0], x.shape[1]), device=x.device
    )
    return y if y.dtype == x.dtype else y.to(x.dtype)
