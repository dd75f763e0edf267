"""`route`: check the arguments, then run the kernel or the reference."""

from collections.abc import Hashable
from math import inf
from typing import Any

import torch
from torch import Tensor

from moelab._compat import needs_op, transforming
from moelab.checks import (
    BACKENDS,
    check_choice,
    check_flags,
    check_int,
    check_number,
    check_tensor,
    once_per_signature,
    use_kernel,
    why_not_transformed,
)
from moelab.reference import routers as reference
from moelab.routing import Routing

SCORES = ("softmax", "sigmoid", "sqrt_softplus")
MAX_KERNEL_EXPERTS = 4096  # the kernel holds a token's logits in registers


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    selection_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    backend: str = "auto",
    batch_invariant: bool = False,
) -> Routing:
    """Choose each token's `top_k` experts and weigh them.

    Args:
        logits: [T,E], of any float dtype and strides. Scores are computed in fp32, or fp64 for fp64 logits.
        top_k: K, from 1 to E.
        score: "softmax", "sigmoid" or "sqrt_softplus".
        normalize: divide the chosen scores by their sum, exactly: in log space, with no epsilon.
        selection_bias: [E], added to the scores to choose the experts but not to weigh them.
        groups: split the experts into this many equal runs, each worth the sum of its two best scores.
        top_groups: choose only within this many of the best groups. It is required with `groups`.
        scale: multiplies the weights last.
        backend: "auto" (Triton on a GPU, else the reference), "reference" or "triton".
        batch_invariant: a token's bits do not depend on its batch. This costs the kernel nothing,
            and makes the reference take one token at a time.

    Returns:
        Distinct int64 ids, best first, and their weights. Ties go to the lower id. A logit of -inf has
        weight 0, and a NaN makes all its token's weights NaN. The weights have gradients on every backend.
    """
    choice = top_k, score, normalize, groups, top_groups, scale
    kernel, options = _checked(logits, selection_bias, *choice, backend, batch_invariant)
    training = logits.requires_grad and torch.is_grad_enabled()
    if kernel and training and not torch.compiler.is_compiling():
        return Routing(*_Route.apply(logits, selection_bias, *options))
    if kernel and not needs_op(logits, selection_bias):
        return Routing(*_route(logits, selection_bias, *options))
    run = _route_op if kernel or torch.compiler.is_compiling() else _route
    bias = selection_bias if selection_bias is None else selection_bias.detach()
    ids, weights = run(logits.detach(), bias, *options)
    if training or transforming():
        # Adding this zero keeps the weights' bits and gives them the reference formula's gradient.
        formula = reference.weigh(logits, ids, score, normalize, float(scale))
        weights = weights + (formula - formula.detach())
    return Routing(ids, weights)


def check_options(
    experts: int, top_k: int, score: str, normalize: bool, groups: int, top_groups: int | None, scale: float
) -> None:
    check_int("top_k", top_k, 1, experts)
    check_choice("score", score, SCORES)
    if not isinstance(normalize, bool):
        raise TypeError(f"normalize must be True or False, got {normalize!r}")
    check_number("scale", scale, -inf)
    check_int("groups", groups)
    if groups > 1 and (experts % groups or experts // groups < 2):
        raise ValueError(
            f"groups must split the {experts} experts evenly, with at least 2 in each group "
            f"(a group is ranked by its two best scores), got {groups}"
        )
    if top_groups is None and groups > 1:
        raise ValueError(
            f"groups={groups} needs top_groups, the number of groups that a token may choose from"
        )
    if top_groups is not None:
        check_int("top_groups", top_groups, 1, groups)
        if top_k > (kept := top_groups * (experts // groups)):
            raise ValueError(
                f"top_k must be at most the {kept} experts that top_groups={top_groups} "
                f"of groups={groups} keeps, got {top_k}"
            )


def _check(logits: Tensor, selection_bias: Tensor | None, *options: Any) -> tuple[bool, tuple[Any, ...]]:
    """Whether the kernel runs, and the arguments of `_route` after its two tensors."""
    top_k, score, normalize, groups, top_groups, scale, backend, batch_invariant = options
    check_tensor("logits", logits, ("T", "E"))
    experts, obstacle = logits.shape[1], why_not_transformed()
    check_options(experts, *options[:6])
    if selection_bias is not None:
        check_tensor("selection_bias", selection_bias, (experts,), device=logits.device)
    check_flags(batch_invariant=batch_invariant)
    check_choice("backend", backend, BACKENDS)
    if experts > MAX_KERNEL_EXPERTS:
        obstacle = f"the kernel takes at most {MAX_KERNEL_EXPERTS} experts, and logits has {experts}"
    kernel = use_kernel(backend, logits, "routing", obstacle)
    choice = int(top_k), score, normalize, int(groups), int(top_groups or 1), float(scale)
    return kernel, (*choice, kernel, batch_invariant)


def _signature(logits: Tensor, bias: Tensor | None, *options: Any) -> Hashable:
    tensors = (
        logits.shape[1:],
        logits.dtype,
        logits.device,
        bias is None or (bias.shape, bias.dtype, bias.device),
    )
    return *tensors, *options, *map(type, options), transforming()


_checked = once_per_signature(_signature, _check)


def _route(
    logits: Tensor,
    selection_bias: Tensor | None,
    top_k: int,
    score: str,
    normalize: bool,
    groups: int,
    top_groups: int,
    scale: float,
    kernel: bool,
    batch_invariant: bool,
) -> tuple[Tensor, Tensor]:
    if kernel:
        from moelab.kernels.route import bind_route

        T, E = logits.shape
        strides = *logits.stride(), 0 if selection_bias is None else selection_bias.stride(0)
        launch, block_m = bind_route(logits.device, E, top_k, score, normalize, groups, top_groups)
        ids = logits.new_empty(T, top_k, dtype=torch.int64)
        weights = logits.new_empty(T, top_k, dtype=torch.float32)
        if T:
            launch(1 + (T - 1) // block_m, logits, selection_bias, ids, weights, T, *strides, scale)
        return ids, weights
    options: dict[str, Any] = dict(
        score=score,
        normalize=normalize,
        selection_bias=selection_bias,
        groups=groups,
        top_groups=top_groups,
        scale=scale,
    )
    if batch_invariant:  # torch's vectorised exp and the scalar one for a tensor's tail round differently
        rows = [reference.route(row, top_k, **options) for row in logits.split(1)]
        ids, weights = (torch.cat(column) for column in zip(*rows, strict=True))
    else:
        ids, weights = reference.route(logits, top_k, **options)
    return ids, weights


class _Route(torch.autograd.Function):
    """The kernel and its backward kernel, for an eager call."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, selection_bias: Tensor | None, *options: Any
    ) -> tuple[Tensor, Tensor]:
        run: Any = _route_op if needs_op(logits, selection_bias) else _route
        ids, weights = run(logits, selection_bias, *options)
        ctx.save_for_backward(logits, ids)
        ctx.options = options
        ctx.set_materialize_grads(False)
        return ids, weights

    @staticmethod
    def backward(ctx: Any, _: None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (logits, ids), (top_k, score, normalize, _, _, scale, *_) = ctx.saved_tensors, ctx.options
        result, second_order = None, torch.is_grad_enabled()
        if grad is not None and (second_order or needs_op(grad, logits)):
            with torch.enable_grad():
                z = logits.view_as(logits)  # so that hooks on the logits do not run twice
                weights = reference.weigh(z, ids, score, normalize, scale)
            (result,) = torch.autograd.grad(weights, z, grad, create_graph=second_order)
        elif grad is not None and len(result := logits.new_empty(logits.shape)):
            from moelab.kernels.route import bind_route_backward

            (T, E), grad = logits.shape, grad.contiguous()
            launch, block_m = bind_route_backward(logits.device, E, top_k, score, normalize)
            launch(1 + (T - 1) // block_m, logits, ids, grad, result, T, *logits.stride(), scale)
        return result, None, *[None] * len(ctx.options)


_route_op = torch.library.custom_op("moelab::route", _route, mutates_args=())


@_route_op.register_fake
def _(logits: Tensor, selection_bias: Tensor | None, top_k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    shape, wide = (logits.shape[0], top_k), torch.promote_types(logits.dtype, torch.float32)
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=wide)
