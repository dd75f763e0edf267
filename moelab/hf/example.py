"""Remake what `example_trace` and `example_drift` return. It downloads 2.5 GB and needs 8 GB of memory."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from moelab.extras import needs_extra
from moelab.hf.recording import record
from moelab.hf.replaying import replay
from moelab.traces import RoutingTrace
from moelab.traces.examples import DRIFT_FILE, FILES, FOLDER

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LABELS = ("prose", "code", "maths", "russian")
LONG_LABELS, LONG_TOKENS = ("prose", "code"), 2048


def read_texts(names: Sequence[str] = LABELS) -> list[str]:
    folder = Path(__file__).with_name("example_texts")
    return [(folder / f"{name}.txt").read_text(encoding="utf-8").rstrip() for name in names]


def load(dtype: torch.dtype, name: str = MODEL) -> tuple[Any, Any]:
    with needs_extra("transformers"):
        from transformers import AutoModelForCausalLM, AutoTokenizer
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype), AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def run_short(model: Any, tokenizer: Any) -> tuple[RoutingTrace, Tensor]:
    """The trace of the four short texts, and the model's [T,V] output."""
    with record(model, tokenizer=tokenizer) as recording:
        outputs = [model(**tokenizer(text, return_tensors="pt")).logits[0] for text in read_texts()]
    return recording.trace.with_labels(LABELS), torch.cat(outputs)


@torch.no_grad()
def record_long(model: Any, tokenizer: Any) -> RoutingTrace:
    with record(model, logits=False) as recording:
        for text in read_texts([f"long_{label}" for label in LONG_LABELS]):
            token_ids = tokenizer(text, return_tensors="pt").input_ids[:, :LONG_TOKENS]
            model(token_ids, logits_to_keep=1, use_cache=False)
    return replace(recording.trace.with_labels(LONG_LABELS), weights=None, token_ids=None)


def compare(exact: Tensor, output: Tensor) -> dict[str, Tensor]:
    """One run's row of each tensor of an `OutputDrift`."""
    p, q = exact.double().log_softmax(1), output.double().log_softmax(1)
    return {
        "kl": (p.exp() * (p - q)).sum(1).float(),
        "logit_rms": (p - q).std(1, correction=0).float(),
        "top_changed": p.argmax(1) != q.argmax(1),
    }


def remake(folder: Path) -> list[str]:
    """Each model is loaded afresh, because casting one would round its rotary frequencies too."""
    fp32, exact = run_short(*load(torch.float32))
    model, tokenizer = load(torch.bfloat16)
    bf16, output = run_short(model, tokenizer)
    runs = [compare(exact, output)]
    with replay(model, fp32):
        runs.append(compare(exact, run_short(model, tokenizer)[1]))
    del model
    model, tokenizer = load(torch.float32)
    with replay(model, bf16):
        runs.append(compare(exact, run_short(model, tokenizer)[1]))
    fp32.save(folder / FILES["short"])
    replace(bf16, weights=None, logits=None).save(folder / FILES["bf16"])
    (folder / DRIFT_FILE).write_bytes(save({key: torch.stack([run[key] for run in runs]) for key in runs[0]}))
    del model
    record_long(*load(torch.float32)).save(folder / FILES["long"])
    return [*FILES.values(), DRIFT_FILE]


def run_command(command: str, about: str, default: Path, remake: Callable[[Path], list[str]]) -> None:
    """The command line of each script that remakes shipped files. `remake` writes them and names them."""
    parser = argparse.ArgumentParser(prog=command, description=about)
    parser.add_argument("folder", nargs="?", type=Path, default=default, help="default: the package's own")
    folder = parser.parse_args().folder
    if not folder.is_dir():
        parser.error(f"there is no folder {folder}")
    for name in remake(folder):
        print(f"saved {folder / name} ({(folder / name).stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    run_command("python -m moelab.hf.example", __doc__, FOLDER, remake)
