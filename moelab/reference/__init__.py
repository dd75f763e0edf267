"""The specification: plain torch, on any device, in float64 if asked. Written to be read.

These functions do not check their arguments; `moelab.route`, `run_experts` and `sample` do.
"""

from moelab.reference.experts import activate
from moelab.reference.experts import experts as sum_experts
from moelab.reference.routers import round_robin, route, sparse_mixer
from moelab.reference.sampling import inverse_cdf, sampling_probs
from moelab.weights import ExpertWeights

__all__ = [
    "ExpertWeights",
    "activate",
    "inverse_cdf",
    "round_robin",
    "route",
    "sampling_probs",
    "sparse_mixer",
    "sum_experts",
]
