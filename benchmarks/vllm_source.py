"""vLLM's Triton kernels without its engine, and the sorted pairs that its expert GEMM reads."""

import ast
import functools
import importlib.util
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import torch
import triton
from torch import Tensor

# Stands in for what the two files import from the rest of vLLM.
PRELUDE = """
from __future__ import annotations
import functools, torch, triton, triton.language as tl, types
envs = types.SimpleNamespace(VLLM_BATCH_INVARIANT=False)
capability = functools.cache(torch.cuda.get_device_capability)
current_platform = types.SimpleNamespace(
    is_rocm=lambda: False,
    is_cuda=lambda: True,
    is_device_capability_family=lambda family: capability()[0] == family // 10,
)
enable_swap_ab = lambda block_m, block_n: block_m < 64 <= block_n and capability() == (9, 0)
set_triton_allocator = lambda device: triton.set_allocator(
    lambda size, *unused: torch.empty(size, dtype=torch.int8, device=device)
)
resolve_moe_use_td = lambda: False
warn_if_moe_use_td_ineffective = lambda *a, **k: None
@triton.jit
def draft_logits_row(row, mapping):
    return row
"""


@functools.cache
def load(name: str) -> ModuleType:
    """The functions and Triton constants of vllm_src/NAME.py, which is found on the import path."""
    files = [file for folder in sys.path if (file := Path(folder, "vllm_src", f"{name}.py")).is_file()]
    if not files:
        raise ImportError("vLLM's kernels are missing: run benchmarks/fetch_peers.sh, set PYTHONPATH=.peers")
    kept = [
        ast.unparse(node)
        for node in ast.parse(files[0].read_text(encoding="utf-8")).body
        if (isinstance(node, ast.FunctionDef) and not node.name.startswith("fused_experts"))
        or (isinstance(node, ast.Assign) and "tl.constexpr" in ast.unparse(node))
    ]
    path = Path(tempfile.mkdtemp(), f"vllm_{name}.py")  # Triton reads a kernel's source from its file
    path.write_text(PRELUDE + "\n\n".join(kept), encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def sort_pairs(ids: Tensor, experts: int, block_m: int) -> list[Tensor]:
    """As vLLM's `moe_align_block_size`: the sorted, padded pairs, each tile's expert, and their count."""
    pairs, owners = [], []
    for expert in range(experts):
        own = (ids.flatten() == expert).nonzero().flatten().tolist()
        pairs += own + [ids.numel()] * (-len(own) % block_m)
        owners += [expert] * triton.cdiv(len(own), block_m)
    return [
        torch.tensor(part, dtype=torch.int32, device=ids.device) for part in (pairs, owners, [len(pairs)])
    ]
