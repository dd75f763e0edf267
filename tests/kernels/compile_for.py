"""Compile, without a GPU, what the launchers would launch on a card: `compile_for.py 80|89|90|100|120`.

Prints a JSON line for each call. It needs a process of its own, in which the interpreter has never run.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import moelab
from moelab import checks, parallel
from moelab.kernels import device

CARDS = {
    80: device.Device(80, 108, 166912),  # A100
    89: device.Device(89, 128, 101376),  # RTX 4090
    90: device.H100,
    100: device.Device(100, 148, 232448),  # B200
    120: device.Device(120, 170, 101376),  # RTX 5090
}
card, compiled = CARDS[int(sys.argv[1])], []


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", card.capability, 32)


def compile_only(self, *args, warmup, run=triton.JITFunction.run, **kwargs):
    compiled.append(run(self, *args, warmup=True, **kwargs))


def races(ptx):
    """Whether a product that takes registers can still be running at a branch, as at a loop's end."""
    running = False
    for line in ptx.splitlines():
        running |= re.search(r"wgmma\.mma_async\S* {[^}]*}, {", line) is not None
        running &= re.search(r"wgmma\.wait_group\S* 0;", line) is None
        if running and re.search(r"\sbra\b", line):
            return True
    return False


def report(name):
    kernels = [
        {
            "name": kernel.name,
            "hash": kernel.hash,
            "fits": kernel.metadata.shared <= card.shared_memory,
            "fused": kernel.metadata.enable_fp_fusion,
            "tensor_cores": "mma" in kernel.asm["ptx"],
            "moves": len(re.findall("shfl|ldmatrix", kernel.asm["ptx"])),
            "races": races(kernel.asm["ptx"]),
            "fp8": re.search(r"mma\S*(e4m3|f8f6f4)", kernel.asm["ptx"]) is not None,
            "wide_stores": re.search(r"st\.global\S*\.v4", kernel.asm["ptx"]) is not None,
            "specialized": "setmaxnreg" in kernel.asm["ptx"],
            "prefetches": "prefetch.global" in kernel.asm["ptx"],
            "asynchronous_loads": "cp.async" in kernel.asm["ptx"],
        }
        for kernel in compiled
    ]
    print(json.dumps({"call": name, "kernels": kernels}))
    compiled.clear()


def experts(
    name, T, backend="triton", dtype=torch.bfloat16, gpt_oss=False, transposed=False, I=768, train=False
):
    E, K, H = 32, 8, 2048
    x, gate_up, down = (torch.empty(shape, dtype=dtype) for shape in ((T, H), (E, 2 * I, H), (E, H, I)))
    shares, options = torch.empty(T, K), {}
    for leaf in (x, gate_up, down, shares):
        leaf.requires_grad_(train)
    if gpt_oss or transposed:
        gate_up, down = gate_up.view(E, H, 2 * I).mT, down.view(E, I, H).mT
    if gpt_oss:
        biases = {"gate_up_bias": gate_up[..., 0], "down_bias": down[..., 0]}
        options = {"activation": "swiglu_clamped", "interleaved": True, **biases}
    routing = moelab.Routing(torch.empty(T, K, dtype=torch.int32), shares)
    y = moelab.run_experts(x, routing, gate_up, down, backend=backend, **options)
    if train:
        y.backward(torch.empty_like(y))
    report(name)


def quantized(format, T, backend="triton", E=32, **options):
    gate_up, down = (
        moelab.quantize(torch.zeros(1, rows, width), format, input_amax=1, **options)[[0] * E]
        for rows, width in ((512, 2048), (2048, 256))
    )
    routing = moelab.Routing(torch.empty(T, 8, dtype=torch.int32), torch.empty(T, 8))
    moelab.run_experts(torch.empty(T, 2048, dtype=torch.bfloat16), routing, gate_up, down, backend=backend)
    report(f"{format} T={T}" + " dense" * (backend == "dense"))


triton.runtime.driver.set_active(Driver())
triton.JITFunction.run = compile_only
device.INTERPRETER = card  # the card that CPU tensors stand for
checks.why_not_triton = lambda device: None

for T in (1, 16, 32, 64, 80, 300, 600, 4096, 4099):
    experts(f"T={T}", T)
experts("wide experts", 4096, I=8192)
experts("transposed", 4096, transposed=True)
experts("dense", 256, backend="dense")
experts("fp32", 300, dtype=torch.float32)
experts("gpt-oss", 4096, gpt_oss=True)
for T in (4096, 4099):
    experts(f"train T={T}", T, gpt_oss=True, train=True)
if card.capability < 100:
    for T in (1, 4096):
        quantized("fp8_block", T)
    quantized("nvfp4", 32)
    quantized("nvfp4", 100, backend="dense", fp4_activations=True)
    quantized("mxfp8", 4096)
    quantized("mxfp4", 200, E=512)
else:  # each format once on each path, with token counts that take each loop through its tile heights
    for format, unsorted, by_expert, dense in [
        ("nvfp4", 1, 49, 100),
        ("mxfp4", 1, 4096, 1),
        ("mxfp8", 1, 32, 32),
        ("fp8", 1, 48, 100),
        ("fp8_block", 32, 4096, 1),
    ]:
        quantized(format, unsorted)
        quantized(format, by_expert)
        quantized(format, dense, backend="dense", fp4_activations=format == "nvfp4")
moelab.route(torch.empty(5, 256), 8, score="sigmoid", groups=8, top_groups=4, backend="triton")
report("route")
for B, V, filters in [
    (1, 151936, {}),
    (32, 151936, {"top_k": 50, "top_p": 0.9, "min_p": torch.empty(32, dtype=torch.float64)}),
    (48, 151936, {"top_k": 1, "top_p": 0.5, "min_p": torch.empty(48, dtype=torch.float64), "offset": 16}),
    (2, 1000, {"top_k": torch.empty(2, dtype=torch.int32), "top_p": 0.9, "return_logprobs": True}),
]:
    moelab.sample(torch.empty(B, V), seed=B, check=False, backend="triton", **filters)
    report(f"sample B={B}")
probs = moelab.sampling_probs(torch.empty(2, 99).bfloat16(), min_p=0.1, check=False, backend="triton")
moelab.verify_draft(torch.zeros(1, 1, dtype=torch.int64), None, probs[None], check=False, backend="triton")
report("sample and the rest")

layout = parallel.WorkspaceLayout(ranks=8, max_tokens=256, hidden=7168, top_k=8, dtype=torch.bfloat16)
exchange = parallel.AllToAll(layout, 256, backend="triton")
exchange._why_not_fp8 = lambda: None
exchange.held = range(1, 3)  # with peers, so that it makes room
for T, fp8 in ((1, False), (3, False), (200, card.capability >= 89)):
    x, ids = torch.empty(2 * T, 7168, dtype=torch.bfloat16), torch.empty(2 * T, 8, dtype=torch.int64)
    arrived = exchange.dispatch(x, moelab.Routing(ids, ids.float()), [T] * 8)
    exchange.combine([batch.x for batch in arrived], fp8=fp8)
    report(f"exchange T={T}")
