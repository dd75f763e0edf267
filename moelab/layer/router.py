"""The router: a linear layer that gives logits, and a preset that turns them into a `Routing`."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab import reference
from moelab._compat import constant_when_compiled, transforming
from moelab.checks import (
    BACKENDS,
    check_choice,
    check_dtype,
    check_flags,
    check_int,
    check_tensor,
)
from moelab.layer.linear import invariant_linear
from moelab.layer.presets import PRESETS
from moelab.layer.route import check_options, route
from moelab.routing import Routing


class Router(nn.Module):
    """Maps [T,H] to a `Routing`, as the model family named by `preset` does.

    `score`, `normalize`, `groups`, `top_groups` and `scale` mean what they do in `moelab.route`, and
    override the preset. `bias` and `selection_bias` say whether the router has these tensors.
    "deepseek_v3" keeps half of its 8 groups; with too few experts for 8 it takes 4, 2 or 1.

    Attributes:
        weight: [E,H].
        bias: [E], added to the logits, or None.
        selection_bias: [E] buffer that stays fp32 when the module is cast, or None.
    """

    selection_bias: Tensor | None
    _warned = False
    _uncast: tuple[Tensor, Tensor] | None = None  # that buffer, and a second tensor on its memory

    def __init__(
        self,
        hidden: int,
        num_experts: int,
        top_k: int,
        *,
        preset: str = "mixtral",
        score: str | None = None,
        normalize: bool | None = None,
        groups: int | None = None,
        top_groups: int | None = None,
        scale: float | None = None,
        bias: bool | None = None,
        selection_bias: bool | None = None,
        backend: str = "auto",
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("hidden", hidden)
        check_int("num_experts", num_experts)
        check_int("top_k", top_k, 1, num_experts)
        check_choice("preset", preset, PRESETS)
        check_choice("backend", backend, BACKENDS)
        if dtype is not None:
            check_dtype(dtype)
        defaults = PRESETS[preset]
        bias = defaults.bias if bias is None else bias
        selects = defaults.selection_bias if selection_bias is None else selection_bias
        check_flags(bias=bias, selection_bias=selects, batch_invariant=batch_invariant)
        if defaults.method != "top_k":
            unused = dict(score=score, normalize=normalize, groups=groups, top_groups=top_groups)
            for name, value in (*unused.items(), ("selection_bias", selection_bias or None)):
                if value is not None:
                    raise ValueError(f"preset {preset!r} has no use for {name}, got {value!r}")
            if backend == "triton":
                raise ValueError(f"backend 'triton' cannot run preset {preset!r}, which has no kernel")
        if batch_invariant and defaults.method == "round_robin":
            raise ValueError("batch_invariant must be False for 'round_robin', which routes by position")

        if groups is None:
            groups = defaults.groups if top_groups else _fit_groups(defaults.groups, num_experts, top_k)
        check_int("groups", groups)
        if top_groups is None and defaults.groups > 1:
            top_groups = max(1, groups // 2)
        self.hidden, self.num_experts, self.top_k = hidden, num_experts, top_k
        self.preset, self.backend, self.batch_invariant = preset, backend, batch_invariant
        self.score = defaults.score if score is None else score
        self.normalize = defaults.normalize if normalize is None else normalize
        self.scale = defaults.scale if scale is None else scale
        self.groups, self.top_groups = groups, top_groups
        check_options(num_experts, top_k, self.score, self.normalize, groups, top_groups, self.scale)

        self.weight = nn.Parameter(torch.empty(num_experts, hidden, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(num_experts)) if bias else None
        buffer = self.weight.new_empty(num_experts, dtype=torch.float32) if selects else None
        self.register_buffer("selection_bias", None)
        self.selection_bias = buffer
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -(self.hidden**-0.5), self.hidden**-0.5)
        for bias in (self.bias, self.selection_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Routing:
        return self.select(self.logits(x))

    def logits(self, x: Tensor) -> Tensor:
        """[T,H] -> [T,E], in the precision that the preset's model uses."""
        check_tensor("x", x, ("T", self.hidden), device=self.weight.device)
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        kind = x.device.type
        dtype, autocast = weight.dtype, kind != "meta" and torch.is_autocast_enabled(kind)
        if PRESETS[self.preset].fp32_logits:
            dtype = torch.promote_types(dtype, torch.float32)
        elif autocast and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
        if not x.dtype == weight.dtype == dtype or bias is not None:
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        with torch.autocast(kind, enabled=False) if autocast else nullcontext():
            if not self.batch_invariant:
                return F.linear(x, weight, bias)
            if transforming():
                raise ValueError("batch_invariant must be False under forward-mode AD or torch.func")
            logits = invariant_linear(x, weight)
            return logits if bias is None else logits + bias

    def select(self, logits: Tensor) -> Routing:
        """Route ready [T,E] logits, such as a recording's. `weight` and `bias` play no part."""
        check_tensor("logits", logits, ("T", self.num_experts))
        method = PRESETS[self.preset].method
        if method != "top_k":
            choose = reference.sparse_mixer if method == "sparse_mixer" else reference.round_robin
            ids, weights = choose(logits, self.top_k)
            return Routing(ids, weights * self.scale)
        if self.top_k == 1 and self.normalize and self.training and logits.requires_grad and not self._warned:
            _warn_of_constant_weight()
            if not torch.compiler.is_compiling():
                self._warned = True
        return route(
            logits,
            self.top_k,
            score=self.score,
            normalize=self.normalize,
            selection_bias=self.exact_bias(),
            groups=self.groups,
            top_groups=self.top_groups,
            scale=self.scale,
            backend=self.backend,
            batch_invariant=self.batch_invariant,
        )

    def extra_repr(self) -> str:
        names = ["preset"]
        if PRESETS[self.preset].method == "top_k":
            names += ["score", "normalize"] + ["groups", "top_groups"] * (self.groups > 1)
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "scale"))
        return f"{self.hidden}, {self.num_experts}, {self.top_k}, {options}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every cast and move comes through here. In bf16, biases of 7.00 and 7.01 would tie.
        before = self.exact_bias()
        super()._apply(fn, recurse)
        after = self.selection_bias
        if before is not None and after is not None:
            self.selection_bias = after if after.dtype == torch.float32 else before.float().to(after.device)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "selection_bias":
            self._uncast = None if value is None else (value, value.detach())

    def exact_bias(self) -> Tensor | None:
        """`selection_bias`, after undoing FSDP's `buffer_dtype`, which replaces a buffer's `.data`."""
        bias, uncast = self.selection_bias, self._uncast
        if bias is not None and uncast and bias.dtype != uncast[1].dtype and bias is uncast[0]:
            if not torch.equal(uncast[1].to(bias), bias):  # it was moved, and then overwritten
                raise RuntimeError("selection_bias has been rounded: set FSDP's buffer_dtype to None")
            bias.data = uncast[1].to(bias.device)
        return bias

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.exact_bias()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.exact_bias()
        super()._load_from_state_dict(*args, **kwargs)
        if self.selection_bias is not None:  # assign=True adopts the checkpoint's dtype
            self.selection_bias = self.selection_bias.float()


@constant_when_compiled
def _warn_of_constant_weight() -> None:
    warnings.warn(
        "this router gets no gradient from the layer's output: with top_k=1, a normalised weight is always "
        "1. To train it, use router='olmoe' (softmax, as in Switch) or Router(..., normalize=False)",
        stacklevel=3,
    )


def _fit_groups(groups: int, experts: int, top_k: int) -> int:
    """Halve `groups` until each has two experts or more, and the kept half holds `top_k`."""
    while groups > 1 and (experts % groups or experts < 2 * groups or experts < 2 * top_k):
        groups //= 2
    return groups
