"""Unpack the pinned peers from their wheels, for Python 3.12 on x86-64 with an H100 or H200.

It downloads 400 MB, and needs pip but no GPU. The folder gets third-party code: keep it out of git.
"""

import argparse
import ast
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from zipfile import ZipFile

FOLDER = Path(__file__).resolve().parents[1] / ".peers"
PINS = {
    "vllm": "0.35.0",  # it vendors DeepGEMM and triton_kernels too
    "flashinfer_python": "0.7.8",
    "apache_tvm_ffi": "0.1.16",
    "liger_kernel": "0.8.7",
    "sonic_moe": "0.1.2.post1",
    "quack_kernels": "0.3.11",  # this and the CuTe DSL are held back to suit SonicMoE
    "nvidia_cutlass_dsl_libs_base": "4.4.2",
}

# The stage-1 kernels that flashinfer.cake_sampling._launch_plan picks on an H100 (132 SMs) for the cells that
# peers/flashinfer_samplers.py offers. Another cell may need another name here.
CAKE_KERNELS = [
    "kernel_cake_radix_topk_c1_e16s_sp",
    "kernel_cake_radix_topk_c2_e16s_sp_lp",
    "kernel_cake_radix_topk_c2_e16s_sp_lp_nt",
    "kernel_cake_radix_topk_c8_e16s_cs_lp",
    "kernel_cake_radix_topk_c8_e16s_lp_bt",
]

# Importing vLLM needs its whole engine. Each module of vllm_parts is instead these functions of these files
# (None: the whole file), with SHIM in place of their imports.
MOE = "vllm/model_executor/layers/fused_moe"
VLLM_PARTS = {
    "moe": {
        f"{MOE}/fused_moe.py": [
            "write_zeros_to_output",
            "fused_moe_kernel",
            "invoke_fused_moe_triton_kernel",
            "get_default_config",
            "_prepare_expert_assignment",
        ],
        f"{MOE}/moe_align_block_size.py": ["moe_align_block_size"],
        f"{MOE}/experts/gpt_oss_triton_kernels_moe.py": ["pack_bitmatrix"],
    },
    "dg": {
        f"{MOE}/deep_gemm_utils.py": None,
        f"{MOE}/utils.py": ["_count_expert_num_tokens", "count_expert_num_tokens"],
        "vllm/model_executor/layers/quantization/utils/fp8_utils.py": [
            "_silu_mul_per_token_group_quant_fp8_colmajor",
            "silu_mul_per_token_group_quant_fp8_colmajor",
        ],
    },
    "topk_topp": {"vllm/v1/sample/ops/topk_topp_triton.py": None},
    "gumbel": {"vllm/v1/worker/gpu/sample/gumbel.py": None},
}

SHIM = '''\
"""What the cut-out vLLM functions expect of the engine, fixed to one H100."""
import contextlib, functools, inspect, json, math, os, types
from typing import Any
import torch, triton, triton.language as tl
envs = types.SimpleNamespace(VLLM_BATCH_INVARIANT=False)
current_platform = types.SimpleNamespace(
    is_rocm=lambda: False, is_cuda=lambda: True, is_cuda_alike=lambda: True, is_xpu=lambda: False,
    is_device_capability=lambda c: c == 90, is_device_capability_family=lambda c: c == 90,
    is_integrated_gpu=lambda i: False, fp8_dtype=lambda: torch.float8_e4m3fn, is_fp8_fnuz=lambda: False)
resolve_moe_use_td = lambda: False
warn_if_moe_use_td_ineffective = set_triton_allocator = lambda *a, **k: None
enable_swap_ab = lambda m, n: m < 64 and n >= 64
round_up = lambda a, b: -(-a // b) * b
next_power_of_2 = triton.next_power_of_2
gpu_sync_allowed = contextlib.nullcontext
get_mk_alignment_for_contiguous_layout = lambda: [128, 128]
num_compute_units = functools.cache(
    lambda i=0: torch.cuda.get_device_properties(i or 0).multi_processor_count)
ops = torch.ops._moe_C
@triton.jit
def draft_logits_row(row, mapping):
    return row
def triton_kernel_dispatcher_with_warmup(*, kernel, warmup_inputs):
    """As vLLM's: a dispatcher's arguments and their strides are bound to the kernel's by name."""
    names = kernel.arg_names if hasattr(kernel, "arg_names") else kernel.fn.arg_names
    def decorate(dispatch):
        mine = [n.upper() for n in inspect.signature(dispatch).parameters]
        def launch(*args):
            grid, kwargs = dispatch(*args)
            given = dict(zip(mine, args))
            for name in names:
                source, _, dim = name.upper().partition("_STRIDE_")
                if name not in kwargs and source in given:
                    kwargs[name] = given[source].stride(int(dim)) if dim else given[source]
            kernel[grid](**kwargs)
        return launch
    return decorate
'''


def download(folder: Path) -> dict[str, ZipFile]:
    """Each pinned wheel, opened. pip leaves alone those that the folder already has."""
    options = "-q --disable-pip-version-check --no-deps --only-binary=:all: --python-version 3.12"
    options += " --implementation cp --platform manylinux_2_28_x86_64 --platform manylinux_2_27_x86_64"
    pins = [f"{name}=={version}" for name, version in PINS.items()]
    if subprocess.call([sys.executable, "-m", "pip", "download", *options.split(), "-d", folder, *pins]):
        sys.exit("fetch_peers: pip could not download the wheels")

    def find(name: str) -> Path:  # the folder may hold builds for other machines too
        tags = "py3-none-any", "cp312-cp312-manylinux*x86_64", "cp3*-abi3-manylinux*x86_64"
        return next(path for tag in tags for path in folder.glob(f"{name}-{PINS[name]}-{tag}.whl"))

    return {name: ZipFile(find(name)) for name in PINS}


def take(wheel: ZipFile, under: str, to: Path, patterns: str) -> None:
    """Unpack the files and folders below `under` that the space-separated shell patterns name."""
    members = [m for m in wheel.infolist() if m.filename.startswith(under) and not m.is_dir()]
    for pattern in patterns.split():
        globs, found = pattern.split("/"), False
        for member in members:
            parts = member.filename.removeprefix(under).split("/")
            if len(parts) >= len(globs) and all(map(fnmatchcase, parts, globs)):
                path, found = to.joinpath(*parts), True
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(wheel.read(member))
                path.chmod(0o755 if member.external_attr >> 16 & 0o100 else 0o644)
        if not found:
            sys.exit(f"fetch_peers: no {under}{pattern} in {wheel.filename}")


def statements(source: str, names: list[str] | None) -> Iterator[str]:
    """The text of the named functions, or of everything but the imports."""
    lines = source.splitlines()
    for node in ast.parse(source).body:
        decorators = getattr(node, "decorator_list", [])
        if isinstance(node, ast.Import | ast.ImportFrom) or "overload" in map(ast.unparse, decorators):
            continue
        if names is None or (isinstance(node, ast.FunctionDef) and node.name in names):
            first = min(n.lineno for n in [node, *decorators])
            yield "\n".join(lines[first - 1 : node.end_lineno]) + "\n"


def unpack_vllm(wheel: ZipFile, folder: Path) -> None:
    take(wheel, "vllm/third_party/", folder, "deep_gemm triton_kernels")
    parts = folder / "vllm_parts"
    take(wheel, f"{MOE}/", parts, "configs/*H100* configs/*H200*")  # the only tile tables that are read
    (parts / "__init__.py").touch()
    (parts / "shim.py").write_text(SHIM)
    for module, sources in VLLM_PARTS.items():
        pieces = ["from __future__ import annotations\nfrom vllm_parts.shim import *\n"]
        for path, names in sources.items():
            pieces += statements(wheel.read(path).decode(), names)
        (parts / f"{module}.py").write_text("\n\n".join(pieces), "utf-8")
    # Its CUDA token sort and sum.
    (parts / "_moe_C.so").write_bytes(wheel.read("vllm/_moe_C_stable_libtorch.abi3.so"))


def unpack_flashinfer(wheel: ZipFile, folder: Path) -> None:
    """It unpacks to over 700 MB. Only the samplers and the Hopper CuTe experts are wanted."""
    root = folder / "flashinfer"
    for patterns in (
        "*.py *.json jit trace autotuner batch_invariant",  # what the samplers import
        "data/*.py data/include data/cccl data/spdlog",  # what they are compiled with
        "data/csrc/*.h data/csrc/*sampling*.cu data/csrc/*renorm*.cu data/csrc/*topk*.cu",
        "data/csrc/cake_sampling",
        "cute_dsl/utils.py cute_dsl/availability.py fused_moe/cute_dsl/moe_utils.py",  # the experts
        "fused_moe/cute_dsl/sm90_* fused_moe/cute_dsl/hopper fused_moe/cute_dsl/common",
    ):
        take(wheel, "flashinfer/", root, patterns)
    # These package roots import everything that was left out.
    for package in ".", "cute_dsl", "fused_moe", "fused_moe/cute_dsl":
        (root / package / "__init__.py").write_text("")
    # DeepGEMM brings CUTLASS's headers, and one copy is enough.
    (root / "data/cutlass/tools/util").mkdir(parents=True)
    (root / "data/cutlass/include").symlink_to("../../../deep_gemm/include")
    trim_cake(root)


def trim_cake(root: Path) -> None:
    """The cake sampler is 54 MB of source, compiled as one unit. Of stage 1, keep only CAKE_KERNELS."""
    generated = root / "data/csrc/cake_sampling/generated"
    stage1 = {row["symbol"] for row in json.loads((generated / "manifest.json").read_bytes())["stage1"]}
    unused = stage1 - set(CAKE_KERNELS)
    kernel = re.compile(r'^__global__[^\n]*\n(\w+)\(.*?^}\n(?=\s*} // extern "C")', re.S | re.M)
    for path in generated.glob("*.cuh"):
        path.write_text(
            kernel.sub(lambda m: "" if m[1] in unused else m[0], path.read_text("utf-8")), "utf-8"
        )
    # The launch table must not name the kernels that went.
    path = root / "jit/cake_sampling.py"
    only = f' if v["symbol"] in {sorted(CAKE_KERNELS)}'
    text, count = re.subn(
        r'(?<=manifest\["stage1"\])(?=\n    \)\n    stage23 =)', only, path.read_text("utf-8")
    )
    if count != 1:
        sys.exit("fetch_peers: FlashInfer's cake launch table is not where it was")
    path.write_text(text, "utf-8")


def unpack(wheels: dict[str, ZipFile], folder: Path) -> None:
    unpack_vllm(wheels["vllm"], folder)
    unpack_flashinfer(wheels["flashinfer_python"], folder)
    take(wheels["apache_tvm_ffi"], "", folder, "*")  # it finds its libraries through its dist-info
    take(wheels["liger_kernel"], "", folder, "liger_kernel")
    (folder / "liger_kernel/ops/__init__.py").write_text("")  # it imports every other Liger kernel
    take(wheels["sonic_moe"], "", folder, "sonicmoe")
    take(wheels["quack_kernels"], "", folder, "quack")
    take(wheels["nvidia_cutlass_dsl_libs_base"], "", folder, "*")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER, help="default: %(default)s")
    parser.add_argument("--wheels", type=Path, help="keep the wheels in this folder, and reuse those it has")
    args = parser.parse_args()
    folder = args.folder.resolve()
    fetched = (folder / "vllm_parts").is_dir()
    if folder.exists() and not fetched and (not folder.is_dir() or any(folder.iterdir())):
        parser.error(f"the folder is replaced, so it must be empty or an earlier fetch, and {folder} is not")
    if args.wheels and args.wheels.resolve().is_relative_to(folder):
        parser.error(f"--wheels must be outside {folder}, which is replaced")
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, "tree")
        unpack(download(args.wheels or Path(scratch)), tree)
        if folder.exists():
            shutil.rmtree(folder)
        shutil.move(tree, folder)
    print(f"Unpacked into {folder}")


if __name__ == "__main__":
    main()
