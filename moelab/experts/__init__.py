"""`run_experts`, the scheduler under it, the backends, and their torch ops."""

from moelab.experts.backends import Backend
from moelab.experts.scheduler import run_experts
from moelab.experts.tiling import tile_schedule

__all__ = ["Backend", "run_experts", "tile_schedule"]
