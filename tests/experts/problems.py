"""Random expert problems, and an oracle that shares no code with the package."""

import torch
import torch.nn.functional as F

import moelab

# Relative error in norm. Rounding reaches about half of each; one dropped pair in a thousand exceeds them.
TOLERANCE = {torch.float64: 1e-14, torch.float32: 1e-6, torch.float16: 1.2e-3, torch.bfloat16: 8e-3}


def problem(T, E, K, H, I, *, device, dtype=torch.float32, activation="swiglu", bias=False, **options):
    """The keyword arguments of run_experts."""

    def normal(*shape, scale=1.0):
        return torch.randn(shape, device=device, dtype=dtype).mul_(scale)

    rows = I if activation == "relu2" else 2 * I
    scores, ids = torch.randn(T, E, device=device).topk(K)
    return {
        "x": normal(T, H, scale=4 if activation == "swiglu_clamped" else 1),  # so that the clamps bite
        "routing": moelab.Routing(ids, scores.softmax(-1)),
        "gate_up": normal(E, rows, H, scale=H**-0.5),
        "down": normal(E, H, I, scale=I**-0.5),
        "activation": activation,
        "gate_up_bias": normal(E, rows) if bias else None,
        "down_bias": normal(E, H) if bias else None,
        **options,
    }


def oracle(x, routing, gate_up, down, activation, gate_up_bias, down_bias, interleaved=False):
    """float64, with every expert applied to every token."""
    x, out = x.double(), 0
    for e in range(len(down)):
        h = x @ gate_up[e].double().T + (0 if gate_up_bias is None else gate_up_bias[e])
        g, u = (h[:, ::2], h[:, 1::2]) if interleaved else h.tensor_split(2, dim=1)
        if activation == "relu2":
            h = h.clamp(min=0) ** 2
        elif activation == "swiglu_clamped":
            h = F.silu(1.702 * g.clamp(max=7)) / 1.702 * (u.clamp(-7, 7) + 1)
        elif activation == "swiglu":
            h = g / (1 + (-g).exp()) * u
        else:
            h = F.gelu(g, approximate={"geglu": "none", "geglu_tanh": "tanh"}[activation]) * u
        y = h @ down[e].double().T + (0 if down_bias is None else down_bias[e])
        out = out + y * torch.where(routing.ids.long() == e, routing.weights.double(), 0).sum(1, keepdim=True)
    return out


def error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def assert_right(got, args):
    want = oracle(**args)
    assert got.shape == want.shape and got.dtype == args["x"].dtype
    assert error(got, want) < TOLERANCE[got.dtype]


def transposed(w):
    return w.mT.contiguous().mT
