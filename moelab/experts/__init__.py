"""The backend contract, the three backends, the scheduler, and `run_experts` on top of it."""

from moelab.experts.backends import Backend
from moelab.experts.run import run_experts
from moelab.experts.tiling import tile_schedule

__all__ = ["Backend", "run_experts", "tile_schedule"]
