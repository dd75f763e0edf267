"""Remake the logits that `example_logits` returns. It downloads 270 MB."""

import argparse
import json
import zlib
from pathlib import Path

import torch
from safetensors.torch import save

from moelab.numerics.example import EXAMPLE, ExampleLogits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CREDIT = f"Outputs and vocabulary of https://huggingface.co/{MODEL}, by Hugging Face, licensed Apache-2.0"
# Read as plain text, with no chat template.
PROMPTS = {
    "idiom": "She opened the old book and read aloud: Once upon a",
    "fact": "Question: What is the capital of France?\nAnswer: The capital of France is",
    "code": "def mean(values):\n    total = sum(values)\n    return total /",
    "choice": "For breakfast I usually have a cup of",
    "story": "The ferry left at six, and by the time it reached the island the",
    "open": "Here is a word picked at random:",
}


def record_example() -> ExampleLogits:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: pip install 'moelab[transformers]'") from error

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        rows = [model(**tokenizer(text, return_tensors="pt")).logits[0, -1] for text in PROMPTS.values()]
    tokens = (tokenizer.decode([i], clean_up_tokenization_spaces=False) for i in range(len(rows[0])))
    return ExampleLogits(torch.stack(rows), tuple(PROMPTS.values()), tuple(PROMPTS), tuple(tokens), MODEL)


def encode(example: ExampleLogits) -> bytes:
    about = {"model": example.model, "credit": CREDIT, "prompts": example.prompts, "labels": example.labels}
    packed = bytearray(zlib.compress(json.dumps(example.tokens, separators=(",", ":")).encode(), 9))
    tensors = {"logits": example.logits, "tokens": torch.frombuffer(packed, dtype=torch.uint8)}
    return save(tensors, {"about": json.dumps(about)})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m moelab.numerics.remake_example", description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=EXAMPLE, help="default: the package's own copy")
    path = parser.parse_args().path
    if not path.parent.is_dir() or path.is_dir():
        parser.error(f"path must name a file in a folder that exists, got {path}")
    example = record_example()
    path.write_bytes(encode(example))
    print(f"{example}\nsaved to {path} ({path.stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    main()
