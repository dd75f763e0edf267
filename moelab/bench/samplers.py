"""The samplers that are compared.

A sampler takes (logits, temperature, top_k, top_p, seed). It returns ids [B], a function of no arguments that
draws them, or NotImplemented for filters that it does not offer.
"""

import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moelab.bench.tables import OURS, UNSEEDED
from moelab.sampling import sample

Sampler = Callable[[Tensor, float, int, float, int], Any]


def timed(device: torch.device) -> dict[str, Sampler]:
    """The `sampling` suite's own contenders."""
    return {OURS: ours, UNSEEDED: ours_unseeded, "torch": torch_race, **_flashinfer(device)}


def counted(device: torch.device) -> dict[str, Sampler]:
    """The `tail` suite's own contenders. It gives them equal rows, temperature 1 and no filter."""
    others = {"torch.multinomial": torch_multinomial, "textbook-gumbel": textbook_gumbel}
    return {OURS: ours, **others, **_flashinfer(device)}


def _flashinfer(device: torch.device) -> dict[str, Sampler]:
    both: dict[str, Sampler] = {"flashinfer": flashinfer_cdf, "flashinfer-gumbel": flashinfer_gumbel}
    return both if flashinfer_version(device) else {}


def flashinfer_version(device: torch.device) -> str | None:
    """None where FlashInfer is not installed or has no GPU to run on."""
    installed = importlib.metadata.distributions(name="flashinfer-python") if device.type == "cuda" else ()
    return next((package.version for package in installed), None)


def ours(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    return sample(logits, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed, check=False)


def ours_unseeded(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    return sample(logits, temperature=temperature, top_k=top_k, top_p=top_p, check=False)


def ours_checked(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    return sample(logits, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)


def ours_unseeded_checked(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    return sample(logits, temperature=temperature, top_k=top_k, top_p=top_p)


def torch_race(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Tensor:
    """A top-k or a sort, then `torch.multinomial`'s race of exponentials without its input checks."""
    scores, order = logits / temperature, None
    if top_k:
        scores, order = scores.topk(top_k)
    elif top_p < 1:
        scores, order = scores.sort(descending=True)
    probs = scores.softmax(dim=1, dtype=torch.float32)
    if top_p < 1:
        probs = probs * (probs.cumsum(dim=1) - probs < top_p)
    winner = (probs / torch.empty_like(probs).exponential_()).argmax(dim=1, keepdim=True)
    return (winner if order is None else order.gather(1, winner))[:, 0]


def torch_multinomial(logits: Tensor, *unused: float) -> Tensor:
    return torch.multinomial(logits[0].softmax(dim=0).expand_as(logits), 1)[:, 0]


def textbook_gumbel(logits: Tensor, *unused: float) -> Tensor:
    return (logits - torch.rand_like(logits).log_().neg_().log_()).argmax(dim=1)


def flashinfer_cdf(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    """Inverse CDF, with rejection for the filters. FlashInfer widens bf16 itself where it has to."""
    api, stream = importlib.import_module("flashinfer.sampling"), {"seed": seed, "offset": 0}
    if top_k and top_p < 1:
        return lambda: api.top_k_top_p_sampling_from_logits(logits / temperature, top_k, top_p, **stream)
    if top_k:
        return lambda: api.top_k_sampling_from_probs(api.softmax(logits, temperature), top_k, **stream)
    if top_p < 1:
        return lambda: api.top_p_sampling_from_probs(api.softmax(logits, temperature), top_p, **stream)
    return lambda: api.sampling_from_probs(api.softmax(logits, temperature), **stream)


def flashinfer_gumbel(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    """The kernel takes no temperature, and is not charged for a pass that would apply one."""
    if top_k or top_p < 1:
        return NotImplemented
    api = importlib.import_module("flashinfer.sampling")
    return lambda: api.sampling_from_logits(logits, seed=seed, offset=0)
