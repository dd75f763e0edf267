"""Real next-token logits that ship with the package.

They are outputs of SmolLM2-135M-Instruct, by Hugging Face, and the token texts are its vocabulary
(Apache-2.0: https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct).
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

EXAMPLE = Path(__file__).with_name("example.safetensors")


@dataclass(frozen=True, eq=False, repr=False)
class ExampleLogits:
    """Row r of `logits` [R,V] is what `model` gave after `prompts[r]`, and `labels[r]` is its short name."""

    logits: Tensor
    prompts: tuple[str, ...]
    labels: tuple[str, ...]
    tokens: tuple[str, ...]
    model: str

    def __repr__(self) -> str:
        return f"ExampleLogits({', '.join(self.labels)}: {len(self.tokens):,} fp32 logits each, {self.model})"


def example_logits() -> ExampleLogits:
    """Six rows of real logits, from nearly certain to wide open, with their prompts and each token's text."""
    with safe_open(EXAMPLE, framework="pt") as file:
        about = json.loads(file.metadata()["about"])
        tokens = json.loads(zlib.decompress(file.get_tensor("tokens").numpy().tobytes()))
        logits = file.get_tensor("logits").clone()
    return ExampleLogits(
        logits, tuple(about["prompts"]), tuple(about["labels"]), tuple(tokens), about["model"]
    )
