"""Real next-token logits that ship with the package.

They are outputs of SmolLM2-135M-Instruct, by Hugging Face, and the token texts are its vocabulary
(Apache-2.0: https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct).
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from moelab.checks import check_choice
from moelab.host import on_host

FOLDER, LOGITS_FILE = Path(__file__).parent, "example.safetensors"


@dataclass(frozen=True, eq=False, repr=False)
class ExampleLogits:
    """Row r of `logits` [R,V] is what `model` gave after `prompts[r]`, and `labels[r]` is its short name."""

    logits: Tensor
    prompts: tuple[str, ...]
    labels: tuple[str, ...]
    tokens: tuple[str, ...]
    model: str

    def row(self, label: str) -> tuple[Tensor, tuple[str, ...], str]:
        """One row's logits [V], each id's text, and the row's prompt."""
        check_choice("the example's row", label, self.labels)
        index = self.labels.index(label)
        return self.logits[index], self.tokens, self.prompts[index]

    def __repr__(self) -> str:
        return f"ExampleLogits({', '.join(self.labels)}: {len(self.tokens):,} fp32 logits each, {self.model})"


def example_logits() -> ExampleLogits:
    """Six rows of real logits, from nearly certain to wide open, with their prompts and each token's text."""
    tensors, about = read_example(LOGITS_FILE)
    tokens = json.loads(zlib.decompress(tensors["tokens"].numpy().tobytes()))
    return ExampleLogits(
        tensors["logits"], tuple(about["prompts"]), tuple(about["labels"]), tuple(tokens), about["model"]
    )


@on_host
def read_example(name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with safe_open(FOLDER / name, framework="pt") as file:
        names = file.keys()
        return {key: file.get_tensor(key).clone() for key in names}, json.loads(file.metadata()["about"])


def write_example(path: Path, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
    path.write_bytes(save(tensors, {"about": json.dumps(about)}))
