"""Real expert weights that ship with the package, and what each quantised format did to their model.

The weights are part of Granite 3.1 1B-A400M Instruct, by IBM's Granite Team, under the Apache-2.0 licence:
see `example_weights_license.txt` beside this file.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moelab.checks import check_choice
from moelab.numerics.example import read_example
from moelab.traces.table import Table

WEIGHTS_FILE, RUNS_FILE = "example_weights.safetensors", "example_quantized_runs.safetensors"
MEASURES = ("loss_change", "kl", "flips")
STRETCH = 128  # neighbouring tokens are alike, so a standard error counts this many as one sample
EMULATED = "Blackwell's numerics, emulated"


@dataclass(frozen=True, eq=False, repr=False)
class ExampleWeights:
    """`tensor` is [N,H] in bf16, as the checkpoint has it. `source` says where it is from, and whose."""

    tensor: Tensor
    source: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"{key}: {value}" for key, value in self.source.items()]
        return "\n".join([f"Expert weights {list(self.tensor.shape)}, {self.tensor.dtype}", *lines])


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedRuns(Table):
    """One model with its experts quantised in several ways, each against the unquantised model.

    Attributes:
        runs: each run's format, with "+fp4" after it if it had `fp4_activations=True`.
        loss: [T], the unquantised model's loss on the token after each, in nats.
        loss_change: [runs,T], the run's loss less that one.
        kl: [runs,T], KL(unquantised || run) of the next token's distribution, in nats.
        flips: [runs,T], the share of layers in which the token's set of experts differs.
        bits: [runs], bits a weight over all the experts, scales included.
        weight_error: [runs], the norm of all the experts' rounding errors over that of their weights.
        about: how, when and with which versions it was measured.
    """

    runs: tuple[str, ...]
    loss: Tensor
    loss_change: Tensor
    kl: Tensor
    flips: Tensor
    bits: Tensor
    weight_error: Tensor
    about: dict[str, str]

    def mean(self, measure: str) -> tuple[Tensor, Tensor]:
        """Each run's mean of "loss_change", "kl" or "flips", and its standard error. Both are [runs]."""
        check_choice("measure", measure, MEASURES)
        samples = getattr(self, measure).double().unflatten(1, (-1, STRETCH)).mean(2)
        return samples.mean(1), samples.std(1) / samples.shape[1] ** 0.5

    def to_dict(self) -> dict[str, Any]:
        columns = {"bits": self.bits, "weight_error": self.weight_error}
        for measure in MEASURES:
            columns[measure], columns[f"{measure}_se"] = self.mean(measure)
        return {"run": list(self.runs)} | {name: column.tolist() for name, column in columns.items()}

    def _title(self) -> str:
        return (
            f"Against the unquantised model, whose loss is {self.loss.mean():.3f} nats over "
            f"{len(self.loss):,} tokens. ± is two standard errors. +fp4 is FP4 activations: {EMULATED}."
        )

    def _summary(self) -> dict[str, Any]:
        def cells(measure: str, unit: float) -> list[str]:
            pairs = zip(*self.mean(measure), strict=True)
            return [f"{unit * mean:.1f} ± {2 * unit * error:.1f}" for mean, error in pairs]

        return {
            "run": self.runs,
            "bits": [f"{bits:.2f}" for bits in self.bits],
            "weight error": [f"{error:.2%}" for error in self.weight_error],
            "loss change (millinats)": cells("loss_change", 1e3),
            "KL (millinats)": cells("kl", 1e3),
            "flips (%)": cells("flips", 100),
        }


def example_weights() -> ExampleWeights:
    """128 rows of one real expert's gate matrix, from Granite 3.1 1B-A400M."""
    tensors, about = read_example(WEIGHTS_FILE)
    return ExampleWeights(tensors["tensor"], about)


def example_quantized_runs() -> QuantizedRuns:
    """Stored measurements of Granite 3.1 1B-A400M with its experts in each format.

    `python -m moelab.numerics.remake_quantized` measures them again.
    """
    tensors, about = read_example(RUNS_FILE)
    return QuantizedRuns(tuple(about.pop("runs")), **tensors, about=about)
