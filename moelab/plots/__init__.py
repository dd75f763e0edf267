"""A result in, a matplotlib Axes out. Each function takes `ax=None` and never calls `show`."""

from moelab.extras import needs_extra

with needs_extra("notebooks"):
    import matplotlib  # noqa: F401

from moelab.host import on_host
from moelab.plots.audit import plot_audit
from moelab.plots.communication import plot_time_model, plot_traffic, plot_traffic_costs
from moelab.plots.drift import plot_diff, plot_flip_margins
from moelab.plots.exchange import plot_exchange
from moelab.plots.importance import plot_ablations
from moelab.plots.numerics import plot_noise, plot_reply_cost, plot_tail_ratios
from moelab.plots.placement import plot_placement, plot_placement_scores
from moelab.plots.quantized import plot_quantized, plot_quantized_errors, plot_quantized_runs
from moelab.plots.routers import plot_router_loads, plot_routing
from moelab.plots.schedule import plot_schedule
from moelab.plots.speed import plot_dense_vs_grouped, plot_roofline, plot_sampling_times, plot_speedups
from moelab.plots.stats import plot_repetition, plot_stats
from moelab.plots.strategies import plot_next_token, plot_speculation
from moelab.plots.style import panels
from moelab.plots.traces import plot_load, plot_margins, plot_path
from moelab.plots.training import plot_load_by_step, plot_training
from moelab.plots.workspace import plot_workspace

__all__ = [
    "panels",
    "plot_ablations",
    "plot_audit",
    "plot_dense_vs_grouped",
    "plot_diff",
    "plot_exchange",
    "plot_flip_margins",
    "plot_load",
    "plot_load_by_step",
    "plot_margins",
    "plot_next_token",
    "plot_noise",
    "plot_path",
    "plot_placement",
    "plot_placement_scores",
    "plot_quantized",
    "plot_quantized_errors",
    "plot_quantized_runs",
    "plot_repetition",
    "plot_reply_cost",
    "plot_roofline",
    "plot_router_loads",
    "plot_routing",
    "plot_sampling_times",
    "plot_schedule",
    "plot_speculation",
    "plot_speedups",
    "plot_stats",
    "plot_tail_ratios",
    "plot_time_model",
    "plot_traffic",
    "plot_traffic_costs",
    "plot_training",
    "plot_workspace",
]
globals().update({name: on_host(globals()[name]) for name in __all__})
