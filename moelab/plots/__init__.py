"""A result in, a matplotlib Axes out. Each function takes `ax=None` and never calls `show`."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: pip install 'moelab[notebooks]'", name=error.name) from error

from moelab.plots.kernels import plot_dense_vs_grouped, plot_roofline, plot_schedule, plot_speedups
from moelab.plots.routers import plot_router_loads, plot_routing
from moelab.plots.traces import plot_load, plot_margins, plot_path

__all__ = [
    "plot_dense_vs_grouped",
    "plot_load",
    "plot_margins",
    "plot_path",
    "plot_roofline",
    "plot_router_loads",
    "plot_routing",
    "plot_schedule",
    "plot_speedups",
]
