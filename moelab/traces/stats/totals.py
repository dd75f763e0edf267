"""What is measured on a whole trace's totals: entropy and dead experts."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_number
from moelab.traces.table import Table, long_form
from moelab.traces.trace import RoutingTrace, check_trace


@dataclass(frozen=True, eq=False, repr=False)
class Entropy(Table):
    """`bits` is [L] float64, and NaN for a layer without load."""

    layers: tuple[int, ...]
    num_experts: int
    bits: Tensor

    @property
    def effective_experts(self) -> Tensor:
        """[L]: the number of equally busy experts that would have this entropy."""
        return self.bits.exp2()

    def to_dict(self) -> dict[str, Any]:
        return long_form({"layer": self.layers}, bits=self.bits, effective_experts=self.effective_experts)

    def _title(self) -> str:
        return f"Entropy of the load; an even one has {math.log2(self.num_experts):.3f} bits"


def entropy(trace: RoutingTrace) -> Entropy:
    """The entropy of each layer's load over its experts."""
    check_trace(trace)
    return Entropy(trace.layers, trace.num_experts, bits(trace.counts()))


@dataclass(frozen=True, eq=False, repr=False)
class DeadExperts(Table):
    """`dead` is [L,E] bool, and `counts` [L,E] int64. The table has a row for each dead expert."""

    layers: tuple[int, ...]
    threshold: float
    dead: Tensor
    counts: Tensor

    def to_dict(self) -> dict[str, Any]:
        columns = long_form({"layer": self.layers, "expert": range(self.dead.shape[1])}, pairs=self.counts)
        return {name: column[self.dead.flatten().numpy()] for name, column in columns.items()}

    def _title(self) -> str:
        got = f"at most {self.threshold:g} of an even share" if self.threshold else "no tokens"
        return f"{int(self.dead.sum()):,} of {self.dead.numel():,} experts got {got}"


def dead_experts(trace: RoutingTrace, *, threshold: float = 0.0) -> DeadExperts:
    """The experts whose load is at most `threshold` times an even share of their layer's."""
    check_trace(trace)
    check_number("threshold", threshold)
    threshold, counts = float(threshold), trace.counts()
    dead = counts <= threshold * counts.double().mean(1, keepdim=True)
    return DeadExperts(trace.layers, threshold, dead, counts)


def bits(counts: Tensor) -> Tensor:
    """The entropy of each last-dimension row of counts."""
    return torch.special.entr(counts.double() / counts.sum(-1, keepdim=True)).sum(-1).abs() / math.log(2)
