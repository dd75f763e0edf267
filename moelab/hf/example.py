"""Remake what `example_trace` and `example_drift` return. It downloads 2.5 GB and needs 11 GB of memory."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from moelab.extras import needs_extra
from moelab.hf.comparing import compare
from moelab.hf.recording import record
from moelab.hf.replaying import replay
from moelab.hf.texts import record_texts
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


def record_short(model: Any, tokenizer: Any) -> RoutingTrace:
    texts = dict(zip(LABELS, read_texts(), strict=True))
    return record_texts(model, tokenizer, texts, batch_size=1, logits=True)


@torch.no_grad()
def record_long(model: Any, tokenizer: Any) -> RoutingTrace:
    with record(model, logits=False) as recording:
        for text in read_texts([f"long_{label}" for label in LONG_LABELS]):
            token_ids = tokenizer(text, return_tensors="pt").input_ids[:, :LONG_TOKENS]
            model(token_ids, logits_to_keep=1, use_cache=False)
    return replace(recording.trace.with_labels(LONG_LABELS), weights=None, token_ids=None)


@torch.no_grad()
def measure_drift(fp32: Any, bf16: Any, texts: Sequence[Tensor]) -> dict[str, Tensor]:
    """The tensors of an `OutputDrift`. Each text [1,S] gets one more token, for its last one to predict."""
    texts = [F.pad(text, (0, 1)) for text in texts]
    with record(fp32, logits=False) as exact, record(bf16, logits=False) as rounded:
        for text in texts:
            fp32(text), bf16(text)
    runs = [
        compare(fp32, other, texts)
        for other in (bf16, replay(bf16, exact.trace), replay(fp32, rounded.trace))
    ]
    names = {"kl": "kl_by_token", "logit_rms": "logit_rms", "top_changed": "top_changed_by_token"}
    return {key: torch.stack([getattr(run, name) for run in runs]) for key, name in names.items()}


def remake(folder: Path) -> list[str]:
    """The bf16 model is loaded as such, because casting one would round its rotary frequencies too."""
    (fp32, tokenizer), (bf16, _) = load(torch.float32), load(torch.bfloat16)
    record_short(fp32, tokenizer).save(folder / FILES["short"])
    replace(record_short(bf16, tokenizer), weights=None, logits=None).save(folder / FILES["bf16"])
    texts = [tokenizer(text, return_tensors="pt").input_ids for text in read_texts()]
    (folder / DRIFT_FILE).write_bytes(save(measure_drift(fp32, bf16, texts)))
    record_long(fp32, tokenizer).save(folder / FILES["long"])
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
