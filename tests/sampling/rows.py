"""Rows of logits, and the filters' definition written with a sort."""

from math import inf

import pytest
import torch

BACKENDS = ["reference", "triton"]
# For tests with more rows than the interpreter has time for.
FAST_BACKENDS = ["reference", pytest.param("triton", marks=pytest.mark.gpu)]


def zipf(B, V):
    return -1.1 * (torch.rand(B, V).argsort(-1) + 1).log() + 0.3 * torch.randn(B, V)


def masked(B, V, keep, fill=-inf):
    logits = torch.randn(B, V).masked_fill(torch.rand(B, V) > keep, fill)
    logits[:, V // 2] = 0
    return logits


KINDS = {
    "zipf": zipf,
    "flat": lambda B, V: 0.1 * torch.randn(B, V),
    "broad": lambda B, V: 2.5 * torch.randn(B, V),
    "one peak": lambda B, V: (0.05 * torch.randn(B, V) - 16.8).index_fill(1, torch.tensor(0), 0),
    "sorted": lambda B, V: zipf(B, V).sort(descending=True).values,
    "heavy ties": lambda B, V: (10 + 0.1 * torch.randn(B, V)).bfloat16(),
    "light ties": lambda B, V: (2.5 * torch.randn(B, V)).half(),
    "constant": lambda B, V: torch.zeros(B, V),
    "signed zeros": lambda B, V: torch.randn(B, V).sign() * (torch.rand(B, V) < 0.01),
    "few allowed": lambda B, V: masked(B, V, 20 / V),
    "half masked": lambda B, V: masked(B, V, 0.5, torch.finfo(torch.float32).min),
    "huge": lambda B, V: 1e30 * torch.randn(B, V),
    "subnormal": lambda B, V: 1e-41 * torch.randn(B, V),
    # Every likely token falls to one warp, whose list overflows.
    "periodic": lambda B, V: 0.1 * torch.randn(B, V) + 3.0 * (torch.arange(V) % 512 < 32),
}


def kept(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Which tokens the filters keep, in float64."""
    z, order = logits.double().contiguous().sort(descending=True)
    above = torch.searchsorted(-z, -z)  # how many tokens are strictly above each
    keep = (z > -inf) & (above < (top_k or z.shape[1]))
    weights = ((z - z[:, :1]) / temperature).exp() * keep
    mass_above = torch.nn.functional.pad(weights.cumsum(-1), (1, 0)).gather(1, above)
    if top_p < 1:
        keep &= mass_above < top_p * weights.sum(-1, keepdim=True)
    return torch.zeros_like(keep).scatter(1, order, keep & (weights >= min_p))


def assert_filtered(probs, logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The support is exact, but for the 2e-6 by which fp32 may move top-p's and min-p's boundaries."""
    probs, logits, slack = probs.cpu().double(), logits.cpu().double(), 2e-6 * (top_p < 1)
    least = kept(logits, temperature, top_k, max(top_p - slack, 1e-30), min_p * (1 + 2e-6))
    most = kept(logits, temperature, top_k, top_p + slack, min_p * (1 - 2e-6))
    support = least | (most & (probs > 0))
    expected = (
        ((logits - logits.amax(-1, keepdim=True)) / temperature).masked_fill(~support, -inf).softmax(-1)
    )
    assert not probs[~most].any()
    torch.testing.assert_close(probs, expected, rtol=3e-5, atol=1e-30)
