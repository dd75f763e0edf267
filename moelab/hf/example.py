"""Remake the trace that `example_trace` returns. It downloads 2.5 GB and needs 8 GB of memory."""

import argparse
from pathlib import Path

import torch

from moelab.hf.recording import record
from moelab.traces import RoutingTrace
from moelab.traces.examples import FILES, FOLDER

EXAMPLE = FOLDER / FILES["short"]
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LABELS = ("prose", "code", "maths", "russian")


def read_texts() -> list[str]:
    folder = Path(__file__).with_name("example_texts")
    return [(folder / f"{label}.txt").read_text(encoding="utf-8").rstrip() for label in LABELS]


def record_example() -> RoutingTrace:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: pip install 'moelab[transformers]'") from error

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad(), record(model, tokenizer=tokenizer) as recording:
        for text in read_texts():
            model(**tokenizer(text, return_tensors="pt"))
    return recording.trace.with_labels(LABELS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m moelab.hf.example", description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default=EXAMPLE, help="default: the package's own copy")
    path = parser.parse_args().path
    if not path.parent.is_dir():
        parser.error(f"there is no folder {path.parent}")
    trace = record_example()
    trace.save(path)
    print(f"{trace}\nsaved to {path} ({path.stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    main()
