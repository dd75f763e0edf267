"""The placement suite: how long planning takes, and what it gains on steps that it has not seen."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from moelab.bench.tables import OURS, Cell
from moelab.placement import Placement, plan_placement
from moelab.traces import RoutingTrace, example_trace

# The text to fit on, the text to score on, ranks and slots: no spare slot, and one a rank.
REAL = [
    (fitted, scored, ranks, 32 + spare)
    for fitted, scored in (("mixed", "mixed"), ("prose", "prose"), ("code", "code"), ("prose", "code"))
    for ranks in (4, 8, 16)
    for spare in (0, ranks)
]
LAYERS, EXPERTS, RANKS, SLOTS, STEPS = 58, 256, 32, 288, 200  # DeepSeek-V3's shape
TOPICS, PAIRS = 16, 4096 * 8


def placement_suite() -> Iterator[Cell]:
    granite = example_trace("long")
    texts = {label: granite.text(label) for label in granite.labels}
    halves = [text.ids[:1024] for text in texts.values() if text.ids is not None]
    texts["mixed"] = RoutingTrace.from_ids(torch.cat(halves), granite.num_experts)
    for fitted, scored, ranks, slots in REAL:
        name = fitted if fitted == scored else f"{fitted}>{scored}"
        yield _cell(name, texts[fitted], texts[scored], ranks, slots)
    synthetic = synthetic_trace(2 * STEPS, LAYERS, EXPERTS)
    yield _cell("synthetic", synthetic, synthetic, RANKS, SLOTS)


def synthetic_trace(steps: int, layers: int, experts: int) -> RoutingTrace:
    """Each step mixes a few topics. A topic has favourite experts, which therefore fire together."""
    rng = np.random.default_rng(0)
    taste = np.exp(0.5 * rng.normal(size=(layers, 1, experts)) + rng.normal(size=(layers, TOPICS, experts)))
    mixture = rng.dirichlet([0.3] * TOPICS, steps)
    chances = mixture @ (taste / taste.sum(axis=2, keepdims=True))
    return RoutingTrace.from_counts(rng.multinomial(PAIRS, chances).swapaxes(0, 1))


def _cell(traffic: str, fitted: RoutingTrace, scored: RoutingTrace, ranks: int, slots: int) -> Cell:
    fit, held_out = fitted.steps(slice(0, None, 2)), scored.steps(slice(1, None, 2))
    entries = {"contiguous": {"score": Placement.contiguous(fit, ranks=ranks, slots=slots).score(held_out)}}
    for name, method in (("totals", "totals"), (OURS, "steps")):
        start = time.perf_counter()
        placement = plan_placement(fit, ranks=ranks, slots=slots, method=method)
        entries[name] = {"seconds": time.perf_counter() - start, "score": placement.score(held_out)}
    return {
        "traffic": traffic,
        "layers": len(fit.layers),
        "experts": fit.num_experts,
        "ranks": ranks,
        "slots": slots,
        "steps": len(fit.counts_by_step()),
        "contenders": entries,
        "excess_cut": 1 - (entries[OURS]["score"] - 1) / (entries["totals"]["score"] - 1),
    }
