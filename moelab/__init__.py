"""See, check and run mixture-of-experts models.

Shape letters, here and in every module: T tokens, E experts, K experts per token, H hidden width,
I expert width, L layers.
"""

import importlib
from typing import Any

from moelab.experts import Backend, run_experts
from moelab.routing import Routing

_HOMES = {
    "route": "ops.route",
    "MoE": "layer",
    "Router": "layer",
    "accelerate": "hf.experts",
    "record": "hf.recording",
    "RoutingTrace": "traces",
    "load_trace": "traces",
    "example_trace": "traces",
    "explore": "widgets",
    "tile_schedule": "experts",
}

__all__ = ["Backend", "Routing", "run_experts"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moelab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"moelab.{_HOMES[name]}"), name)
