"""The layer: a router, the routed experts and an optional shared one."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from moelab.checks import check_choice, check_dtype, check_flags, check_int, check_shape, check_tensor
from moelab.experts import Backend, run_experts
from moelab.experts.backends import check_backend
from moelab.layer.presets import PRESETS, Preset
from moelab.layer.router import Router
from moelab.quantized import Quantized
from moelab.routing import Routing
from moelab.weights import ACTIVATIONS, ExpertWeights


class MoE(nn.Module):
    """A mixture-of-experts layer, [..., H] -> [..., H].

    Args:
        hidden: H.
        width: I, the width of one expert.
        num_experts: E.
        top_k: K.
        router: a preset's name, a `Router`, or any module that maps [T,H] to a `Routing`.
        shared_width: the width of an expert that every token visits with weight 1; 0 for none.
        backend: as in `run_experts`. "reference" also makes a preset's router use the reference.
        activation: as in `run_experts`. This and the next two default to the preset's.
        bias: whether the routed experts' two projections have biases.
        weight_input: the routing weight scales an expert's input and not its output.
        interleaved: the routed experts' gate and up rows alternate, as gpt-oss stores them.
        batch_invariant: a token's bits do not depend on the rest of its batch. Slower.
        max_tokens: run the experts on at most this many tokens at a time.

    Attributes:
        gate_up: [E,2I,H] with the gate rows first unless `interleaved`, or [E,I,H] for "relu2".
        down: [E,H,I]. Either may be set to a `Quantized`, as `quantize_experts` does.
        gate_up_bias, down_bias: one per row of those, or None.
        shared_gate_up, shared_down: the shared expert's matrices, without the E axis, or None.
    """

    _version = 1  # of the state_dict, beside which torch keeps it
    interleaved = False  # for pickled layers that lack the attribute

    def __init__(
        self,
        hidden: int,
        width: int,
        num_experts: int,
        top_k: int,
        *,
        router: str | nn.Module = "mixtral",
        shared_width: int = 0,
        backend: str | Backend = "auto",
        activation: str | None = None,
        bias: bool | None = None,
        weight_input: bool | None = None,
        interleaved: bool = False,
        batch_invariant: bool = False,
        max_tokens: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("hidden", hidden)
        check_int("width", width)
        check_int("num_experts", num_experts)
        check_int("top_k", top_k, 1, num_experts)
        check_int("shared_width", shared_width, 0)
        check_backend(backend)
        check_flags(batch_invariant=batch_invariant)
        if max_tokens is not None:
            check_int("max_tokens", max_tokens)
        if dtype is not None:
            check_dtype(dtype)
        if isinstance(router, str):
            check_choice("router", router, PRESETS)
            router = Router(
                hidden,
                num_experts,
                top_k,
                preset=router,
                backend="reference" if backend == "reference" else "auto",
                batch_invariant=batch_invariant,
                device=device,
                dtype=dtype,
            )
        _check_router(router, (hidden, num_experts, top_k), batch_invariant)
        defaults = PRESETS[router.preset] if isinstance(router, Router) else Preset()

        self.hidden, self.width, self.num_experts, self._top_k = hidden, width, num_experts, top_k
        self.router = router
        self.shared_width, self.backend, self.interleaved = shared_width, backend, interleaved
        self.batch_invariant, self.max_tokens = batch_invariant, max_tokens
        self.weight_input = defaults.weight_input if weight_input is None else weight_input
        self.activation = defaults.activation if activation is None else activation
        bias = defaults.bias if bias is None else bias
        check_choice("activation", self.activation, ACTIVATIONS)
        check_flags(bias=bias, weight_input=self.weight_input, interleaved=interleaved)
        if interleaved and self.activation == "relu2":
            raise ValueError("interleaved=True needs a gated activation, got 'relu2'")

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        halves = 1 if self.activation == "relu2" else 2
        self.gate_up: Any = parameter(num_experts, halves * width, hidden)
        self.down: Any = parameter(num_experts, hidden, width)
        self.gate_up_bias = parameter(num_experts, halves * width) if bias else None
        self.down_bias = parameter(num_experts, hidden) if bias else None
        self.shared_gate_up = parameter(halves * shared_width, hidden) if shared_width else None
        self.shared_down = parameter(hidden, shared_width) if shared_width else None
        self.reset_parameters()

    @classmethod
    def from_transformers(cls, block: nn.Module) -> "MoE":
        """The layer that computes what a transformers MoE block does, such as `model.model.layers[0].mlp`.

        It shares the block's weights, except that it copies a shared expert's separate gate and up matrices
        into one. A block that `MoE` cannot express raises a ValueError that says why.
        """
        from moelab.hf.converting import convert

        return convert(cls, block)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("gate_up", "down") and getattr(value, "ndim", None) == 3:  # FSDP sets flat ones
            self._check_matrices(name, value.shape)
        if name == "router":
            _check_router_size(value, self.num_experts)
        if isinstance(value, Quantized):  # torch lets nothing but a parameter replace one
            self._parameters.pop(name, None)
        super().__setattr__(name, value)

    def _check_matrices(self, name: str, shape: torch.Size) -> None:
        """With too few experts, the tokens routed to the others would be skipped in silence."""
        rows = self.width * (1 if self.activation == "relu2" else 2)
        sizes = (self.hidden, self.width) if name == "down" else (rows, self.hidden)
        check_shape(f"this layer's {name}", shape, (self.num_experts, *sizes))

    @property
    def top_k(self) -> int:
        """K is the router's business: to change it, set `layer.router.top_k`."""
        return self.router.top_k if isinstance(self.router, Router) else self._top_k

    @property
    def expert_weights(self) -> ExpertWeights:
        biases = self.gate_up_bias, self.down_bias
        return ExpertWeights(self.gate_up, self.down, self.activation, *biases, self.interleaved)

    def reset_parameters(self) -> None:
        """Draw the matrices as `nn.Linear` does and zero the biases. The router resets its own."""
        if self.expert_weights.quantized:
            raise RuntimeError(
                "quantised experts cannot be drawn afresh: make a new layer, and quantise that"
            )
        for matrix in (self.gate_up, self.down, self.shared_gate_up, self.shared_down):
            if matrix is not None:
                bound = matrix.shape[-1] ** -0.5
                nn.init.uniform_(matrix, -bound, bound)
        for bias in (self.gate_up_bias, self.down_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        """A given `routing` replaces the router's. It is [T,K] over x's flattened tokens, or [..., K]."""
        tokens, routing = self.route_tokens(x, routing)
        y = run_experts(
            tokens,
            routing,
            self.gate_up,
            self.down,
            activation=self.activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            backend=self.backend,
            interleaved=self.interleaved,
            weight_input=self.weight_input,
            batch_invariant=self.batch_invariant,
            max_tokens=self.max_tokens,
        )
        return shape_as(self.add_shared_expert(tokens, y), x)

    def route_tokens(self, x: Tensor, routing: Routing | None) -> tuple[Tensor, Routing]:
        """x as [T,H], and its routing."""
        leading = x.shape[:-1] if isinstance(x, Tensor) else ()
        check_tensor("x", x, (*leading, self.hidden), device=self.down.device)
        tokens = x if x.ndim == 2 else x.reshape(-1, self.hidden)
        if routing is None:
            routing = self.router(tokens)
            if not isinstance(routing, Routing):
                raise TypeError(f"router must return a moelab.Routing, got {type(routing).__name__}")
        elif isinstance(routing, Routing):
            routing = Routing(_flatten(routing.ids, leading), _flatten(routing.weights, leading))
        return tokens, routing

    def add_shared_expert(self, tokens: Tensor, y: Tensor) -> Tensor:
        if self.shared_gate_up is None or self.shared_down is None:
            return y
        ids = tokens.new_zeros((tokens.shape[0], 1), dtype=torch.int64)
        return y + run_experts(
            tokens,
            Routing(ids, torch.ones_like(ids, dtype=torch.float32)),
            self.shared_gate_up[None],
            self.shared_down[None],
            activation=self.activation,
            backend=self.backend,
            batch_invariant=self.batch_invariant,
            max_tokens=self.max_tokens,
        )

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self.interleaved:  # no shape shows the order of the rows
            state[f"{prefix}interleaved"] = torch.tensor(True, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        check_version(metadata.get("version", 1), MoE._version)
        marked = state.pop(f"{prefix}interleaved", None) is not None
        if marked and not self.interleaved:
            raise ValueError("this state_dict's gate and up rows alternate: pass interleaved=True to MoE")
        if self.interleaved and not marked and "version" in metadata:  # the user may have reordered them
            warnings.warn("this state_dict is from a layer that was not interleaved", stacklevel=2)
        for name in ("gate_up", "down"):
            if f"{prefix}{name}.values" in state and not isinstance(getattr(self, name), Quantized):
                raise ValueError(
                    f"this state_dict's {prefix}{name} is quantised, and the layer's is not: first call "
                    "moelab.quantize_experts(layer, format), with the format that was saved"
                )
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def extra_repr(self) -> str:
        sizes = f"{self.hidden}, {self.width}, {self.num_experts}, {self.top_k}"
        names = ["shared_width", "backend", "activation", "weight_input", "interleaved"]
        names += ["batch_invariant", "max_tokens"]
        return ", ".join([sizes, *(f"{name}={value!r}" for name in names if (value := getattr(self, name)))])


def shape_as(y: Tensor, x: Tensor) -> Tensor:
    """In training never a view: after `y += x`, a view loses the hook that FSDP has put on it."""
    return y.reshape(x.shape).clone() if y.requires_grad else y.reshape(x.shape)


def check_version(saved: int, known: int) -> None:
    if saved > known:
        raise ValueError(
            f"this state_dict has format version {saved}, and this moelab reads up to {known}; upgrade it"
        )


def _check_router(router: object, sizes: tuple[int, int, int], batch_invariant: bool) -> None:
    if not isinstance(router, nn.Module):
        raise TypeError(f"router must be a preset's name or an nn.Module, got {type(router).__name__}")
    if isinstance(router, Router):
        if (own := (router.hidden, router.num_experts, router.top_k)) != sizes:
            raise ValueError(f"router must have the layer's (hidden, num_experts, top_k) {sizes}, got {own}")
        if batch_invariant and not router.batch_invariant:
            raise ValueError("router must be built with batch_invariant=True, as the layer is")


def _check_router_size(router: object, experts: int) -> None:
    """A larger router's extra ids would mean "no expert", and a smaller one would leave experts idle."""
    name = "num_experts" if hasattr(router, "num_experts") else "out_features"
    if (declared := getattr(router, name, experts)) != experts:
        raise ValueError(
            f"router must choose among the layer's {experts} experts, and its {name} is {declared}"
        )


def _flatten(part: Tensor, leading: tuple[int, ...]) -> Tensor:
    """[..., K] -> [T,K]. Anything else is left for `run_experts` to check."""
    if isinstance(part, Tensor) and part.ndim > 0 and part.shape[:-1] == leading:
        return part[None].flatten(0, -2)
    return part
