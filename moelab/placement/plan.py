"""`plan_placement`: check the arguments, and plan each layer."""

import numpy as np

from moelab.checks import check_choice
from moelab.placement import greedy
from moelab.placement.search import Search
from moelab.placement.placement import Placement, check_slots, check_trace
from moelab.traces import RoutingTrace
from moelab.traces.integers import Integer


def plan_placement(
    trace: RoutingTrace,
    *,
    ranks: Integer,
    slots: Integer | None = None,
    step_tokens: Integer | None = None,
    method: str = "steps",
    previous: Placement | None = None,
    moves: Integer | None = None,
    decay: float = 1.0,
) -> Placement:
    """Choose each expert's replicas and their ranks, so that the busiest rank of a step has little to do."""
    experts = check_trace(trace).num_experts
    ranks, slots = check_slots(experts, ranks, slots)
    check_choice("method", method, ("steps", "totals"))
    counts, rows = trace.counts_by_step(step_tokens), []
    for layer in range(len(trace.layers)):
        steps = counts[:, layer].double().numpy()
        load = decay ** np.arange(len(steps))[::-1] @ steps
        table = greedy.pack(load, greedy.replicate(load, slots, ranks), ranks)
        if previous is not None:
            table = previous.table[layer].view(ranks, -1).numpy()
        if method == "steps":
            steps = ranks * steps / steps.sum(axis=1, keepdims=True).clip(1)
            search = Search(steps, table, np.ones((ranks, experts), dtype=bool), 6.0)
            table = search.run(None if moves is None else int(moves))
        rows.append(table.ravel())
    return Placement(np.stack(rows), ranks=ranks, num_experts=experts, layers=trace.layers)
