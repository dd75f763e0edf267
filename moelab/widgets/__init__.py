"""Notebook widgets. End a cell with one to show it."""

from moelab.extras import needs_extra

with needs_extra("notebooks"):
    import anywidget  # noqa: F401
    import ipywidgets  # noqa: F401
    import matplotlib  # noqa: F401

from moelab.widgets.communication import explore_traffic
from moelab.widgets.exchange import explore_exchange
from moelab.widgets.numerics import explore_tail
from moelab.widgets.placement import explore_placement
from moelab.widgets.quantized import explore_formats
from moelab.widgets.routers import explore_routers
from moelab.widgets.strategies import explore_sampling, explore_speculation
from moelab.widgets.text import color_text
from moelab.widgets.tiles import explore_tiles
from moelab.widgets.training import explore_training
from moelab.widgets.workspace import explore_workspace

__all__ = [
    "color_text",
    "explore_exchange",
    "explore_formats",
    "explore_placement",
    "explore_routers",
    "explore_sampling",
    "explore_speculation",
    "explore_tail",
    "explore_tiles",
    "explore_traffic",
    "explore_training",
    "explore_workspace",
]
