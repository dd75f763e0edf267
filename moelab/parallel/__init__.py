"""Expert parallelism: on virtual ranks in one process, or on real ones under torchrun."""

from moelab.layout import WorkspaceLayout
from moelab.parallel.all_to_all import AllToAll
from moelab.parallel.layer import shard, simulate

__all__ = ["AllToAll", "WorkspaceLayout", "shard", "simulate"]
