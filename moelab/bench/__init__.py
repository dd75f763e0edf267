"""Timings of moelab's kernels. `python -m moelab.bench` measures, and `load_results` reads a run."""

from moelab.bench.results import load_results

__all__ = ["load_results"]
