"""Opening a trace file."""

import os
from pathlib import Path
from typing import Any

from moelab.traces.format import read
from moelab.traces.integers import Integer, as_int
from moelab.traces.trace import RoutingTrace


def load_trace(
    path: str | os.PathLike[str],
    *,
    num_experts: Integer | None = None,
    top_k: Integer | None = None,
    num_layers: Integer | None = None,
) -> RoutingTrace:
    """Open a file of up to 8 GiB that `RoutingTrace.save` wrote. Nothing in it is ever executed.

    The file states its own shape. `num_experts`, `top_k` and `num_layers` (MoE layers), where given, must
    agree with it. A file that cannot be opened raises OSError, and a bad one ValueError; both name it.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    given = {"num_experts": num_experts, "top_k": top_k, "num_layers": num_layers}
    hints = {name: None if hint is None else as_int(name, hint) for name, hint in given.items()}
    try:
        trace = _build(read(Path(path).expanduser()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    found = (trace.num_experts, top_k if trace.ids is None else trace.ids.shape[2], len(trace.layers))
    for (name, hint), actual in zip(hints.items(), found, strict=True):
        if hint not in (None, actual):
            raise ValueError(f"cannot load {path}: {name}={hint} was given, but the file has {actual}")
    return trace


def _build(fields: dict[str, Any]) -> RoutingTrace:
    if ("ids" in fields) == ("step_counts" in fields):
        raise ValueError("it must hold either ids or step_counts")
    if "ids" in fields:
        return RoutingTrace.from_ids(**fields)
    trace = RoutingTrace.from_counts(fields["step_counts"], layers=fields["layers"])
    if trace.num_experts != fields["num_experts"]:
        raise ValueError(f"its header says {fields['num_experts']} experts, its counts {trace.num_experts}")
    return trace
