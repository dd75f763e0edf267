"""See, check and run mixture-of-experts models.

Shape letters, here and in every module: T tokens, E experts, K experts per token, H hidden width,
I expert width, L layers, R ranks, B rows of logits, V tokens in the vocabulary.
"""

import importlib
import sys
from typing import Any

from moelab import parallel, reference
from moelab.experts import Backend, run_experts, tile_schedule
from moelab.explorer.report import save_report
from moelab.hf.comparing import compare
from moelab.hf.experts import accelerate
from moelab.hf.intervening import intervene
from moelab.hf.loading import from_pretrained
from moelab.hf.measuring import importance
from moelab.hf.pruning import prune
from moelab.hf.quantizing import quantize_experts
from moelab.hf.recording import record
from moelab.hf.replaying import replay
from moelab.hf.study import example_importance
from moelab.hf.texts import record_texts
from moelab.layer import MoE, Router, balancing
from moelab.layer.route import route
from moelab.placement import Placement, plan_placement
from moelab.quantized import Quantized, quantize
from moelab.routing import Routing
from moelab.sampling import sample, sampling_probs, verify_draft
from moelab.traces import RoutingTrace, diff, example_drift, example_trace, load_trace, stats
from moelab.traces.files import TraceOrPath

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "MoE",
    "Placement",
    "Quantized",
    "Router",
    "Routing",
    "RoutingTrace",
    "accelerate",
    "balancing",
    "compare",
    "diff",
    "example_drift",
    "example_importance",
    "example_trace",
    "explore",
    "from_pretrained",
    "importance",
    "intervene",
    "load_trace",
    "parallel",
    "plan_placement",
    "prune",
    "quantize",
    "quantize_experts",
    "record",
    "record_texts",
    "reference",
    "replay",
    "route",
    "run_experts",
    "sample",
    "sampling_probs",
    "save_report",
    "stats",
    "tile_schedule",
    "verify_draft",
]
_LAZY = ("bench", "numerics", "plots", "testing", "widgets")  # public too, and loaded at their first use
sys.modules["moelab.stats"] = stats  # so that `from moelab.stats import balance` works
sys.modules["moelab.balancing"] = balancing


def explore(
    trace_or_path: TraceOrPath,
    *,
    other: TraceOrPath | None = None,
    importance: Any = None,
    step_tokens: int | None = None,
) -> Any:
    """The routing explorer, for a trace or a file that `load_trace` opens. End a cell with it.

    Its controls are attributes, which follow clicks: `view`, `text`, `layer`, `expert`, `token`, `ranks` and
    `capacity`, as in `explorer.layer.value = 3`.

    Args:
        other: a second trace of the same tokens, whose differences are marked.
        importance: a result of `moelab.importance`, for the map and the experts' cards.
        step_tokens: the size of a step in the views of balance and drops, as in `stats.balance`.
    """
    explorer = importlib.import_module("moelab.widgets.explorer").Explorer
    return explorer(trace_or_path, other=other, importance=importance, step_tokens=step_tokens)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'moelab' has no attribute {name!r}")
    return importlib.import_module(f"moelab.{name}")
