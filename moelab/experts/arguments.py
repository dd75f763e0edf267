"""The checks on the experts' arguments, and their cast under autocast."""

from typing import Any

import torch
from torch import Tensor

from moelab._compat import transforming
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
from moelab.experts.backends import Backend, choose_backend
from moelab.quantized import Quantized
from moelab.routing import Routing
from moelab.weights import ACTIVATIONS, ExpertWeights


def check_call(
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    backend: str | Backend,
    batch_invariant: bool,
    weight_input: bool,
    max_tokens: int | None,
) -> tuple[Backend, bool]:
    """The backend that will run, and whether a matrix is quantised."""
    check_tensor("x", x, ("T", "H"))
    _check_weights(x, weights)
    check_routing(routing, x.shape[0], x.device)
    check_flags(interleaved=weights.interleaved, weight_input=weight_input, batch_invariant=batch_invariant)
    if max_tokens is not None:
        check_int("max_tokens", max_tokens)
    if weights.quantized and transforming():
        raise ValueError(
            "quantised experts have no forward-mode derivative or torch.func rule: use dequantize()'s result"
        )
    weights = weights._replace(dtype=x.dtype) if weights.quantized else weights
    return choose_backend(backend, x, weights, batch_invariant), weights.quantized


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


def autocast(x: Tensor, weights: ExpertWeights) -> tuple[Tensor, ExpertWeights]:
    """Cast as autocast casts a matrix product's operands: all but float64."""
    dtype = torch.get_autocast_dtype(x.device.type)

    def cast(v: Any) -> Any:
        return v.to(dtype) if isinstance(v, Tensor) and v.dtype in FLOATS and v.dtype != torch.float64 else v

    return cast(x), ExpertWeights(*map(cast, weights))
