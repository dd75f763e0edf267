"""Remake the logits that `example_logits` returns. It downloads 270 MB."""

import json
import zlib
from pathlib import Path

import torch

from moelab.hf.example import load, run_command
from moelab.numerics.example import FOLDER, LOGITS_FILE, ExampleLogits, write_example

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
    model, tokenizer = load(torch.float32, MODEL)
    with torch.no_grad():
        rows = [model(**tokenizer(text, return_tensors="pt")).logits[0, -1] for text in PROMPTS.values()]
    tokens = (tokenizer.decode([i], clean_up_tokenization_spaces=False) for i in range(len(rows[0])))
    return ExampleLogits(torch.stack(rows), tuple(PROMPTS.values()), tuple(PROMPTS), tuple(tokens), MODEL)


def remake(folder: Path) -> list[str]:
    example = record_example()
    about = {"model": example.model, "credit": CREDIT, "prompts": example.prompts, "labels": example.labels}
    packed = bytearray(zlib.compress(json.dumps(example.tokens, separators=(",", ":")).encode(), 9))
    tensors = {"logits": example.logits, "tokens": torch.frombuffer(packed, dtype=torch.uint8)}
    write_example(folder / LOGITS_FILE, tensors, about)
    return [LOGITS_FILE]


if __name__ == "__main__":
    run_command("python -m moelab.numerics.remake_example", __doc__, FOLDER, remake)
