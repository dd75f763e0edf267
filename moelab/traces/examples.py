"""The real traces that ship with the package."""

from pathlib import Path

from moelab.traces.files import load_trace
from moelab.traces.trace import RoutingTrace

FOLDER = Path(__file__).parent
FILES = {"short": "example.safetensors", "long": "example_long.safetensors"}


def example_trace(name: str = "short") -> RoutingTrace:
    """A real recording of Granite 3.1 1B-A400M: 24 layers, top-8 of 32 experts.

    - "short": prose, code, maths and Russian in fp32, with weights, logits and token text.
    - "long": 2048 tokens each of "prose" and "code" in fp32, ids only.

    `python -m moelab.hf.example` remakes them.
    """
    if not isinstance(name, str) or name not in FILES:
        raise ValueError(f"name must be one of {tuple(FILES)}, got {name!r:.80}")
    return load_trace(FOLDER / FILES[name])
