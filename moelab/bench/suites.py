"""The `experts` and `dense` suites. A suite yields one cell, a dict ready for JSON, at a time."""

import functools
from collections.abc import Iterator, Mapping, Sequence

from moelab.bench import contenders, timing
from moelab.bench.contenders import Contender
from moelab.bench.problems import Shape
from moelab.bench.racing import Setting, grid, own_entrants, race, speedup
from moelab.bench.tables import OURS, Cell


def experts_suite(
    setting: Setting,
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    routings: Sequence[str],
    peers: Mapping[str, Contender],
) -> Iterator[Cell]:
    """`run_experts` against torch's grouped GEMM and the peers."""
    entrants = own_entrants(setting)
    for cell, problem in grid(setting, shapes, tokens, routings):
        cell["contenders"] = race({**entrants, **peers}, problem, setting.rounds)
        cell |= speedup(cell["contenders"], OURS)
        if cell["tokens"] == 1 and setting.device.type == "cuda":
            pair = {OURS: entrants[OURS], "torch-eager": contenders.torch_eager}
            clock = functools.partial(timing.wall_time, device=setting.device)
            cell["no_graph"] = race(pair, problem, setting.rounds, clock)
        yield cell


def dense_suite(setting: Setting, shapes: Sequence[Shape], tokens: Sequence[int]) -> Iterator[Cell]:
    """Every expert on every token against the grouped kernels, on uniform routing."""
    entrants = {"grouped": contenders.ours("triton"), "dense": contenders.ours("dense")}
    for cell, problem in grid(setting, shapes, tokens):
        cell["contenders"] = race(entrants, problem, setting.rounds)
        yield cell | speedup(cell["contenders"], "grouped")
