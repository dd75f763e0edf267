"""The real traces that ship with the package, and what their drift did to the model's output."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from moelab.checks import check_choice
from moelab.traces.files import load_trace
from moelab.traces.table import Table, long_form
from moelab.traces.trace import RoutingTrace

FOLDER = Path(__file__).parent
FILES = {
    "short": "example.safetensors",
    "bf16": "example_bf16.safetensors",
    "long": "example_long.safetensors",
}
DRIFT_FILE = "example_drift.safetensors"
RUNS = ("bf16", "bf16 with fp32's experts", "fp32 with bf16's experts")


def example_trace(name: str = "short") -> RoutingTrace:
    """A real recording of Granite 3.1 1B-A400M: 24 layers, top-8 of 32 experts.

    - "short": prose, code, maths and Russian in fp32, with weights, logits and token text.
    - "bf16": the same tokens with the model in bf16, without weights or logits.
    - "long": 2048 tokens each of "prose" and "code" in fp32, ids only.

    `python -m moelab.hf.example` remakes them.
    """
    check_choice("name", name, FILES)
    return load_trace(FOLDER / FILES[name])


@dataclass(frozen=True, eq=False, repr=False)
class OutputDrift(Table):
    """How far each run's output is from the fp32 model's, after each token. The tensors are [runs,T].

    Attributes:
        runs: each run's name.
        kl: KL(fp32 || run) of the next token's distribution, in nats.
        logit_rms: the root mean square of the difference in logits, less its mean, which softmax ignores.
        top_changed: bool, whether another next token is the likeliest.
    """

    runs: tuple[str, ...]
    kl: Tensor
    logit_rms: Tensor
    top_changed: Tensor

    def to_dict(self) -> dict[str, Any]:
        axes = {"run": self.runs, "token": range(self.kl.shape[1])}
        return long_form(axes, kl=self.kl, logit_rms=self.logit_rms, top_changed=self.top_changed)

    def _title(self) -> str:
        return f"Output against fp32 over {self.kl.shape[1]:,} tokens"

    def _summary(self) -> dict[str, Any]:
        return {
            "run": self.runs,
            "mean KL (millinats)": (1e3 * self.kl.mean(1)).tolist(),
            "mean logit RMS": self.logit_rms.mean(1).tolist(),
            "top token changed": self.top_changed.sum(1).tolist(),
        }


def example_drift() -> OutputDrift:
    """Stored measurements of Granite's output on `example_trace()`'s tokens, with and without `replay`."""
    return OutputDrift(RUNS, **load_file(FOLDER / DRIFT_FILE))
