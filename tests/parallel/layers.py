"""Small layers, users' backends and the table of valid combinations, for virtual ranks and real ones."""

import torch

import moelab
from moelab.experts.backends import Reference
from tests.experts.problems import TOLERANCE, error

H = 16
VALID = [
    ("DEP", "one_sided"),
    ("DEP", "two_sided"),
    ("DEP", "allgather"),
    ("DTP", "allgather"),
    ("TEP", "allreduce"),
    ("TTP", "allreduce"),
]
PLACEABLE = [(mode, comm) for mode, comm in VALID if mode.endswith("EP")]
VARIANTS = [
    {"router": "gpt_oss", "shared_width": 8},  # biases, which a slice of the width must add once
    {"activation": "relu2", "bias": True},  # no gate rows to slice
    {"router": "llama4", "shared_width": 8},  # a row for each pair
    {"max_tokens": 5},
    {"router": "deepseek_v3"},  # a buffer in the router
    {"router": "gpt_oss", "interleaved": True, "shared_width": 8},  # a slice of the width is a run of pairs
]


class Fp8(Reference):
    """Tokens travel as e4m3, with a scale each."""

    def quantize_input(self, x, weights):
        scales = x.abs().amax(dim=1).float() / 448
        return (x / scales[:, None]).to(torch.float8_e4m3fn), scales

    def run_moe(self, x, scales, routing, weights, *, out=None):
        assert x.dtype == torch.float8_e4m3fn and scales.shape == (len(x),) and out is None
        return super().run_moe((x.float() * scales[:, None]).to(weights.down.dtype), None, routing, weights)


class Lazy(moelab.Backend):
    """Runs only the experts that were chosen, so that a rank with no work returns untracked zeros."""

    def run_moe(self, x, scales, routing, weights, *, out=None):
        if not ((routing.ids >= 0) & (routing.ids < len(weights.down))).any():
            return torch.zeros_like(x)
        return Reference().run_moe(x, scales, routing, weights)


class Untracked(Reference):
    def run_moe(self, *args):
        return super().run_moe(*args).detach()


def make_layer(backend="reference", experts=7, width=11, top_k=3, **options):
    """Neither 7 experts nor a width of 11 divides evenly among the ranks."""
    layer = moelab.MoE(H, width, experts, top_k, backend=Fp8() if backend == "fp8" else backend, **options)
    for bias in (layer.gate_up_bias, layer.down_bias):
        if bias is not None:
            torch.nn.init.normal_(bias)
    return layer


def draw_row(slots, experts=7):
    """Every expert, in any order. Spare slots fall anywhere, so a rank may hold an expert twice."""
    row = torch.cat([torch.arange(experts), torch.randint(experts, (slots - experts,))])
    return row[torch.randperm(slots)]


def make_inputs(layer, mode, counts):
    inputs = [torch.randn(count, H).to(layer.down) for count in counts]
    return inputs if mode[0] == "D" else [max(inputs, key=len)] * len(counts)


def poison(exchanges):
    """Every payload becomes NaN, or the id -1. The counters and flags before them must last."""
    for exchange in exchanges:
        for rank in exchange.held:
            exchange.workspaces[rank][exchange.regions["activations"].offset :] = 255


def assert_same(got, want, tolerance=None):
    assert got.shape == want.shape and got.dtype == want.dtype
    if want.any():
        assert error(got, want.double()) < (tolerance or 2 * TOLERANCE[want.dtype])  # both sides round
    else:
        assert not got.any()
