"""transformers' `router_logits`: one [batch*seq, E] tensor a layer, padding included."""

from typing import Any

import torch

from moelab.checks import FLOATS, INTEGERS, check_int
from moelab.traces.fields import MAX_EXPERTS, as_tensor, layer_numbers, token_fields
from moelab.traces.integers import Integer, as_int


def read_router_logits(
    router_logits: Any, top_k: Integer, attention_mask: Any, layers: Any
) -> dict[str, Any]:
    """The fields of a `RoutingTrace`."""
    if not isinstance(router_logits, list | tuple) or all(layer is None for layer in router_logits):
        got = "one tensor" if isinstance(router_logits, torch.Tensor) else f"{router_logits!r:.80}"
        raise TypeError(
            f"router_logits must be a tuple with a tensor for each MoE layer, got {got}; "
            "pass output_router_logits=True to the model, or use moelab.record"
        )
    present = [index for index, layer in enumerate(router_logits) if layer is not None]
    layers = layer_numbers(present if layers is None else layers, len(present))
    shape: tuple[int | str, ...] = ("batch*seq", "E")
    found = []
    for index in present:
        layer = router_logits[index]
        if getattr(layer, "ndim", None) == 3:  # [batch,seq,E]
            layer = layer.reshape(-1, layer.shape[2])
        found.append(as_tensor(f"router_logits[{index}]", layer, shape, FLOATS))
        shape = tuple(found[0].shape)
    count, num_experts = found[0].shape
    check_int("E, the last size of router_logits,", num_experts, 1, MAX_EXPERTS)
    top_k = as_int("top_k", top_k, 1, num_experts)

    mask = torch.ones(1, count, dtype=torch.bool)
    if attention_mask is not None:
        dtypes = (torch.bool, *INTEGERS, *FLOATS)
        mask = as_tensor("attention_mask", attention_mask, ("batch", "seq"), dtypes).cpu() != 0
        if mask.numel() != count:
            raise ValueError(f"attention_mask must cover the {count} rows of logits, got {list(mask.shape)}")
    # Chosen on the logits' own device, where torch.topk breaks ties as it did for the model.
    ids = torch.stack([layer.topk(top_k).indices.short().cpu()[mask.flatten()] for layer in found], dim=1)
    logits = torch.stack([layer.cpu()[mask.flatten()].float() for layer in found], dim=1)
    if logits.isnan().any():
        raise ValueError("router_logits must not be NaN outside the padding, which attention_mask marks")
    if (logits >= 0).all() and ((logits.sum(dim=2) - 1).abs() < 0.01).all():
        logits = logits.log()  # some versions return probabilities
    labels = [f"text {row}" for row in range(len(mask))]
    return token_fields(
        ids, num_experts, layers=layers, logits=logits, text_ids=mask.nonzero()[:, 0], labels=labels
    )
