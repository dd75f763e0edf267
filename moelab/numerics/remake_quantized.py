"""Remake what `example_weights` and `example_quantized_runs` return.

It downloads 2.5 GB and needs 14 GB of memory.
"""

import datetime
import gc
import platform
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

import moelab
from moelab.hf.comparing import compare
from moelab.hf.example import LABELS, LONG_LABELS, LONG_TOKENS, MODEL, load, read_texts, run_command
from moelab.hf.experts import accelerate
from moelab.hf.quantizing import quantize_experts
from moelab.numerics.example import FOLDER, write_example
from moelab.numerics.quantized_examples import RUNS_FILE, WEIGHTS_FILE
from moelab.quantized import Quantized

COMMAND = "python -m moelab.numerics.remake_quantized"
RUNS = ("fp8", "fp8_block", "mxfp8", "nvfp4", "mxfp4", "nvfp4+fp4", "mxfp4+fp4")
SCORED = tuple(f"long_{label}" for label in LONG_LABELS)
TENSOR, EXPERT, ROWS = "model.layers.12.block_sparse_moe.input_linear.weight", 0, 128


@torch.no_grad()
def measure(
    build: Callable[[], Any], texts: Sequence[Tensor], calibration: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The tensors of a `QuantizedRuns`. `build` gives a fresh model, and each text is token ids [1,T+1]."""
    exact, rows = accelerate(build(), backend="reference"), list[dict[str, Any]]()
    for run in tqdm(RUNS, unit="run"):
        gc.collect()  # one quantised model at a time
        model = accelerate(build(), backend="reference")
        row = _quantize(model, run, calibration)
        found = compare(exact, model, texts)
        row |= {"loss": found.loss_a, "loss_change": found.loss_b - found.loss_a}
        rows.append(row | {"kl": found.kl_by_token, "flips": found.flips_by_token})
        del model
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]} | {"loss": rows[0]["loss"]}


def _quantize(model: Any, run: str, calibration: Sequence[Tensor]) -> dict[str, Tensor]:
    before = dict(model.named_parameters())
    format, _, activations = run.partition("+")
    quantize_experts(model, format, calibration=calibration, fp4_activations=bool(activations))
    totals = torch.zeros(4, dtype=torch.float64)
    for name, packed in model.named_modules():
        if isinstance(packed, Quantized):
            error = packed.dequantize().sub_(before[name])
            sums = packed.nbytes, error.numel(), error.square().sum(), before[name].square().sum()
            totals += torch.tensor(sums, dtype=torch.float64)
    return {"bits": 8 * totals[0] / totals[1], "weight_error": (totals[2] / totals[3]).sqrt()}


def remake(folder: Path) -> list[str]:
    tokenizer = load(torch.bfloat16)[1]
    from huggingface_hub import hf_hub_download  # it comes with transformers, which `load` has asked for

    checkpoint = Path(hf_hub_download(MODEL, "model.safetensors"))
    source = {"model": MODEL, "revision": checkpoint.parent.name}
    with safe_open(checkpoint, framework="pt") as file:
        weights = {"tensor": file.get_slice(TENSOR)[EXPERT, :ROWS].clone()}
    credit = {
        "tensor": TENSOR,
        "part": f"expert {EXPERT}, rows 0 to {ROWS - 1} (gate rows), every column, unchanged",
        "licence": "Apache-2.0, by the Granite Team, IBM; the text is in example_weights_license.txt",
    }
    write_example(folder / WEIGHTS_FILE, weights, source | credit)

    def tokenize(names: Sequence[str]) -> list[Tensor]:
        return [tokenizer(t, return_tensors="pt").input_ids[:, : LONG_TOKENS + 1] for t in read_texts(names)]

    texts, calibration = tokenize(SCORED), tokenize(LABELS)
    tensors = measure(lambda: load(torch.float32)[0], texts, calibration)
    about = source | {
        "scored": f"{LONG_TOKENS:,} tokens each of {' and '.join(SCORED)}",
        "calibration": f"{sum(text.numel() for text in calibration):,} tokens of {', '.join(LABELS)}",
        "method": f"fp32 on a CPU ({platform.machine()}), reference backend, round to nearest",
        "versions": f"moelab {moelab.__version__}, "
        + ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers")),
        "date": datetime.date.today().isoformat(),
        "command": COMMAND,
    }
    write_example(folder / RUNS_FILE, tensors, about | {"runs": RUNS})
    return [WEIGHTS_FILE, RUNS_FILE]


if __name__ == "__main__":
    run_command(COMMAND, __doc__, FOLDER, remake)
