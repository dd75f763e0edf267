"""Expert parallelism: on virtual ranks in one process, or on real ones under torchrun."""

from moelab.layout import WorkspaceLayout
from moelab.parallel.all_to_all import AllToAll
from moelab.parallel.comparison import compare_strategies
from moelab.parallel.cost import fit_time_model
from moelab.parallel.layer import shard, simulate
from moelab.parallel.recording import record_exchange
from moelab.parallel.replicated import average_gradients, data_parallel
from moelab.parallel.traffic import count_traffic

__all__ = [
    "AllToAll",
    "WorkspaceLayout",
    "average_gradients",
    "compare_strategies",
    "count_traffic",
    "data_parallel",
    "fit_time_model",
    "record_exchange",
    "shard",
    "simulate",
]
