"""The specification: plain torch, on any device, in float64 if asked. Written to be read.

These functions do not check their arguments; `moelab.route` and `moelab.run_experts` do.
"""

from moelab.reference.experts import activate
from moelab.reference.experts import experts as sum_experts
from moelab.reference.routers import round_robin, route, sparse_mixer
from moelab.weights import ExpertWeights

__all__ = ["ExpertWeights", "activate", "round_robin", "route", "sparse_mixer", "sum_experts"]
