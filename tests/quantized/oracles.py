"""The recipes in NumPy and ml_dtypes, and quantised experts in float64. Neither shares our arithmetic."""

import ml_dtypes
import numpy as np
import torch

import moelab
from moelab.reference import activate
from tests.experts.problems import TOLERANCE, problem

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block"]
RECIPES = [*FORMATS, "fp8+static", "nvfp4+activations", "mxfp4+activations"]


def cast(x, kind):
    top = float(ml_dtypes.finfo(kind).max)
    return x.clip(-top, top).astype(kind).astype(np.float32)


def rounded(x, format, scale=None, height=1):
    """Rows [N,D] through a format and back, in float64. `scale` is the global one."""
    x, out = x.float().cpu().numpy(), np.zeros(x.shape)
    g, block = np.float32(scale or 1), {"nvfp4": 16, "fp8_block": 128, "fp8": x.shape[1]}.get(format, 32)
    for column in range(0, x.shape[1], block):
        part = x[:, column : column + block]
        m = abs(part).max(axis=1, keepdims=True)
        for row in range(0, len(x) * (height > 1), height):
            m[row : row + height] = m[row : row + height].max()
        if format == "nvfp4":
            s = cast(m / 6 / g, E4M3)
            q = cast(part * np.divide(1 / g, s, out=np.zeros_like(s), where=s > 0), E2M1)
        elif format == "fp8":
            s, q = np.float32(1), cast(part / g, E4M3)
        else:
            kind, top = (E2M1, 6) if format == "mxfp4" else (E4M3, 448)
            power = 2 ** np.ceil(np.log2(np.maximum((m / top).astype(np.float64), 2.0**-127)))
            s = np.maximum(m, np.float32(1e-4)) / top if format == "fp8_block" else power.astype(np.float32)
            q = cast(part / s, kind)
        out[:, column : column + block] = q.astype(np.float64) * s * g
    return torch.from_numpy(out)


def pack(w, recipe, amax):
    format, _, option = recipe.partition("+")
    if not format:
        return w
    return moelab.quantize(
        w, format, input_amax=amax if option else None, fp4_activations=option == "activations"
    )


def quantized_problem(recipe, *sizes, down_recipe=None, **options):
    """The keyword arguments of run_experts. Rows differ in size, so that a misplaced scale shows."""
    args = problem(*sizes, **options)
    for name, own in (("gate_up", recipe), ("down", recipe if down_recipe is None else down_recipe)):
        w = args[name]
        for axis, run in ((0, 1), (1, 48), (2, 16)):
            factors = torch.empty(w.shape[axis], device=w.device).uniform_(0.4, 1.4)
            w.movedim(axis, -1).mul_(factors.repeat_interleave(run)[: w.shape[axis]])
        args[name] = pack(w, own, 20.0)
    return args


def oracle(x, routing, gate_up, down, activation, gate_up_bias, down_bias, interleaved=False, largest=False):
    """With `largest`, a close upper bound on the largest term of each element's sum."""

    def project(rows, w, bias, e):
        if isinstance(w, moelab.Quantized) and w.input_format:
            scale = None if w.input_scale is None else w.input_scale.item()
            rows = rounded(rows, w.input_format, scale).to(x.device)
        matrix = w[e].dequantize(torch.float64) if isinstance(w, moelab.Quantized) else w[e].double()
        return rows.double() @ matrix.T + (0 if bias is None else bias[e])

    out = torch.zeros_like(x, dtype=torch.float64)
    for e in range(len(down)):
        if len(t := (routing.ids == e).any(1).nonzero()[:, 0]):
            h = activate(project(x[t], gate_up, gate_up_bias, e), activation, interleaved)
            share = torch.where(routing.ids[t] == e, routing.weights[t].double(), 0).sum(1, keepdim=True)
            if largest:
                terms = h**16 @ down[e].dequantize(torch.float64).T ** 16
                out[t] = out[t].maximum(share.abs() * terms ** (1 / 16))
            else:
                out[t] += share * project(h, down, down_bias, e)
    return out


def assert_right(got, args, want=None):
    """In norm, and on every element against its token's size.

    Tensor cores add quantised activations' products coarsely, and so move a few of the next ones to a
    neighbouring code: on a GPU that costs up to what bf16's rounding does, whatever the dtype. So a rare
    element may also be off by one step of its largest activation.
    """
    want = oracle(**args) if want is None else want
    assert got.shape == want.shape and got.dtype == args["x"].dtype
    coarse = got.is_cuda and any(getattr(args[name], "input_format", None) for name in ("gate_up", "down"))
    tolerance = TOLERANCE[torch.bfloat16 if coarse else got.dtype]
    wrong = (got.double() - want).abs()
    assert (error := wrong.norm().item()) <= tolerance * (size := want.norm().item()), error / size
    excess = wrong - tolerance * (want.abs() + 16 * want.square().mean(1, keepdim=True).sqrt())
    if coarse and excess.max() > 0 and (format := getattr(args["down"], "input_format", None)):
        assert (share := (excess > 0).double().mean().item()) < 1e-4, share
        excess -= oracle(**args, largest=True) / (2 if "fp4" in format else 8)
    assert (worst := excess.max().item()) <= 0, worst
