"""Timings of moelab's kernels. `python -m moelab.bench` measures, and `load_results` reads a run."""

from moelab.bench.problems import skewed_ids
from moelab.bench.results import load_results
from moelab.bench.tiles import tile_cost

__all__ = ["load_results", "skewed_ids", "tile_cost"]
