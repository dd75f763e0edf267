"""`run_experts`: check the arguments once, choose a backend and hand over to the scheduler."""

from typing import Any

import torch
from torch import Tensor

from moelab.checks import (
    FLOATS,
    INTEGERS,
    check_choice,
    check_device,
    check_flags,
    check_int,
    check_shape,
    check_tensor,
)
from moelab.experts import scheduler
from moelab.experts.backends import Backend, choose_backend
from moelab.quantized import Quantized
from moelab.routing import Routing
from moelab.weights import ACTIVATIONS, ExpertWeights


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
        down: [E,H,I]. Either may be a `Quantized`, which serves any dtype of x and has no gradients.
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
    x, weights = prepare(x, routing, weights)
    check_flags(interleaved=interleaved, weight_input=weight_input, batch_invariant=batch_invariant)
    if max_tokens is not None:
        check_int("max_tokens", max_tokens)
    chosen = choose_backend(backend, x, weights, batch_invariant)
    return scheduler.forward([(x, routing)], [weights], chosen, max_tokens, weight_input)[0]


def prepare(x: Tensor, routing: Routing, weights: ExpertWeights) -> tuple[Tensor, ExpertWeights]:
    """One rank's operands, cast if autocast is on, and checked."""
    check_tensor("x", x, ("T", "H"))
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        x, weights = _autocast(x, weights)
    _check_weights(x, weights)
    check_routing(routing, x.shape[0], x.device)
    return x, weights._replace(dtype=x.dtype) if weights.quantized else weights


def check_routing(routing: Routing, tokens: int | str = "T", device: torch.device | None = None) -> None:
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be a moelab.Routing(ids, weights), got {type(routing).__name__}")
    check_tensor("routing.ids", routing.ids, (tokens, "K"), INTEGERS, device)
    check_tensor("routing.weights", routing.weights, tuple(routing.ids.shape), device=device)


def _check_weights(x: Tensor, weights: ExpertWeights) -> None:
    check_choice("activation", weights.activation, ACTIVATIONS)
    hidden, like_x = x.shape[1], ((x.dtype,), x.device)
    _check_matrices("down", weights.down, ("E", hidden, "I"), FLOATS, x.device)
    if isinstance(weights.down, Tensor) and x.dtype != weights.down.dtype:
        raise TypeError(f"x must have the experts' dtype, {weights.down.dtype}, got {x.dtype}")
    experts, _, width = weights.down.shape
    if 0 in (experts, hidden, width):
        raise ValueError(f"down must have E, H and I of at least 1, got shape {list(weights.down.shape)}")
    rows = 2 * width if weights.gated else width
    _check_matrices("gate_up", weights.gate_up, (experts, rows, hidden), *like_x)
    if weights.gate_up_bias is not None:
        check_tensor("gate_up_bias", weights.gate_up_bias, (experts, rows), *like_x)
    if weights.down_bias is not None:
        check_tensor("down_bias", weights.down_bias, (experts, hidden), *like_x)
    if weights.interleaved and not weights.gated:
        raise ValueError(f"interleaved=True needs a gated activation, got {weights.activation!r}")


def _check_matrices(
    name: str, matrices: Any, shape: tuple[int | str, ...], dtypes: Any, device: torch.device
) -> None:
    if isinstance(matrices, Quantized):
        check_shape(name, matrices.shape, shape)
        check_device(name, matrices.device, device)
    elif isinstance(matrices, Tensor) and matrices.itemsize == 1:
        raise TypeError(
            f"{name} is {matrices.dtype}: pass packed values with their scales, as a moelab.Quantized"
        )
    else:
        check_tensor(name, matrices, shape, dtypes, device)


def _autocast(x: Tensor, weights: ExpertWeights) -> tuple[Tensor, ExpertWeights]:
    """Cast as autocast casts a matrix product's operands: all but float64."""
    dtype = torch.get_autocast_dtype(x.device.type)

    def cast(v: Any) -> Any:
        return v.to(dtype) if isinstance(v, Tensor) and v.dtype in FLOATS and v.dtype != torch.float64 else v

    return cast(x), ExpertWeights(*map(cast, weights))
