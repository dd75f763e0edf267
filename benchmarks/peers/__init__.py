"""Other projects' kernels, each behind the signature of `python -m moelab.bench --peer`.

Importing this package puts the fetched peers, in $MOELAB_PEERS or else `.peers`, on the import path.
An adapter lays out its matrices and tunes, and then returns what is timed. That includes sorting the tokens.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import fetch_peers

FOLDER = Path(os.environ.get("MOELAB_PEERS") or fetch_peers.FOLDER).resolve()
_PINS = fetch_peers.PINS
VERSIONS = {
    "vllm": _PINS["vllm"],
    "triton_kernels": f"in vllm {_PINS['vllm']}",  # it has no version of its own
    "deepgemm": "2.8.1",  # the copy in that wheel
    "flashinfer": _PINS["flashinfer_python"],
    "sonicmoe": _PINS["sonic_moe"],
    "quack": _PINS["quack_kernels"],
    "cute_dsl": _PINS["nvidia_cutlass_dsl_libs_base"],
    "liger": _PINS["liger_kernel"],
}

sys.path[:0] = [str(FOLDER), str(FOLDER / "nvidia_cutlass_dsl/python_packages")]
os.environ["QUACK_COMPILE_WORKERS"] = "1"  # for so few tiles, starting more takes longer than it saves
os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
os.environ.setdefault("CUTE_DSL_ARCH", "sm_90a")
if not os.environ.get("CUDA_HOME") and Path("/usr/local/cuda/bin/nvcc").exists():
    os.environ["CUDA_HOME"] = "/usr/local/cuda"


def peer(label: str, *projects: str, **facts: object) -> Callable[[Any], Any]:
    """Give an adapter the attributes that `moelab.bench.contenders.load_peers` describes."""
    if not (FOLDER / "vllm_parts").is_dir():
        raise ImportError(f"the peers are not in {FOLDER}: run `python benchmarks/fetch_peers.py`")

    def describe(adapter: Any) -> Any:
        vars(adapter).update(facts, label=label, versions={name: VERSIONS[name] for name in projects})
        return adapter

    return describe
