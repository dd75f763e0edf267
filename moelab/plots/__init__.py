"""A result in, a matplotlib Axes out. Each function takes `ax=None` and never calls `show`."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: pip install 'moelab[notebooks]'", name=error.name) from error

from moelab.plots.routers import plot_router_loads, plot_routing
from moelab.plots.traces import plot_load, plot_margins, plot_path

__all__ = [
    "plot_load",
    "plot_margins",
    "plot_path",
    "plot_router_loads",
    "plot_routing",
]
