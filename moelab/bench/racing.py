"""What the suites share: a grid of problems, and contenders that are checked and then timed in turns."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from moelab.bench import contenders, problems, timing
from moelab.bench.contenders import Contender, Run
from moelab.bench.problems import Problem, Shape
from moelab.bench.tables import OURS, VARIANTS, Cell
from moelab.checks import check_tensor

# The largest relative error that counts as right. fp32's allows for a peer that multiplies in tf32.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 3e-3, torch.float32: 3e-3}

Timed = TypeVar("Timed")
Clock = Callable[[Callable[[], object]], float]  # times one turn of a call


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    rounds: int
    rates: Mapping[str, float]


class Entry(NamedTuple):
    contender: Contender
    problem: Problem
    want: Tensor
    tolerance: float


def own_entrants(setting: Setting) -> dict[str, Contender]:
    if setting.device.type == "cuda" and setting.dtype == torch.bfloat16:  # all that torch compiles it for
        return {OURS: contenders.ours("auto"), "torch": contenders.torch_compiled}
    return {OURS: contenders.ours("auto"), "torch-eager": contenders.torch_eager}


def grid(
    setting: Setting, shapes: Sequence[Shape], tokens: Sequence[int], routings: Sequence[str] = ("uniform",)
) -> Iterator[tuple[Cell, Problem]]:
    """Routing varies fastest, so that matrices are made once a shape and torch compiles once a size."""
    for shape in shapes:
        matrices = problems.make_matrices(shape, setting.dtype, setting.device)
        for count in tokens:
            for routing in routings:
                problem = problems.make_problem(shape, count, routing, *matrices)
                cell = describe(shape, count) | {"routing": routing}
                yield cell | least_work(shape, problem, setting.rates), problem


def least_work(shape: Shape, problem: Problem, rates: Mapping[str, float]) -> Cell:
    """What any kernel must do: read x and each chosen expert once, write the output, and multiply."""
    loads = problem.ids.flatten().bincount(minlength=shape.experts)
    touched, pairs = int(loads.count_nonzero()), problem.ids.numel()
    moved = touched * shape.expert_size * problem.x.element_size() + 2 * problem.x.nbytes
    flops = 2 * pairs * shape.expert_size
    return {
        "touched_experts": touched,
        "imbalance": int(loads.max()) * shape.experts / pairs,
        "bytes": moved,
        "flops": flops,
        "floor_us": floor_us(moved, flops, rates),
    }


def floor_us(moved: int, flops: int, rates: Mapping[str, float]) -> float:
    return 1e6 * max(moved / rates["bytes_per_s"], flops / rates["flops_per_s"])


def race(
    entrants: Mapping[str, Contender], problem: Problem, rounds: int, clock: Clock | None = None
) -> Cell:
    """All on one problem, against its float64 answer."""
    want, tolerance = problems.exact_output(problem), TOLERANCE[problem.x.dtype]
    return race_each(
        {name: Entry(own, problem, want, tolerance) for name, own in entrants.items()}, rounds, clock
    )


def race_each(entrants: Mapping[str, Entry], rounds: int, clock: Clock | None = None) -> Cell:
    """Check every contender, then time those that are right. One that is not gets a "failure" instead.

    On a GPU the time is that of a CUDA graph, unless a `clock` is given.
    """
    device = next(iter(entrants.values())).want.device
    entries: dict[str, Cell] = {name: {} for name in entrants}
    runs: dict[str, Run] = {}
    timed: dict[str, Run] = {}
    for name, entry in entries.items():
        contender, problem, want, tolerance = entrants[name]
        with noting_failure(entry):
            run = runs[name] = contenders.prepare(contender, problem.copy())  # a graph reads what this holds
            check_tensor("the output", run(), tuple(want.shape), device=device)
            if device.type == "cuda" and clock is None:
                entry["peak_bytes"] = timing.peak_bytes(run)
                run = as_graph(run, entry)
            entry |= judge(run(), want, tolerance)
            timed[name] = run
    take_turns(timed, entries, rounds, clock or (lambda run: timing.device_time(run, device)))
    return entries


def as_graph(run: Callable[[], Timed], entry: Cell) -> Callable[[], Timed]:
    """`run` as a CUDA graph's replay, unless it waits for the host. The entry records which."""
    entry["graph"] = not timing.waits_for_host(run)
    return timing.capture(run) if entry["graph"] else run


def judge(out: Tensor, want: Tensor, tolerance: float, row: str = "token") -> Cell:
    """One bad token among thousands hardly moves the error of the whole, so the worst token counts too."""
    by_token = (out.double() - want).norm(dim=1) / want.norm(dim=1).square().mean().sqrt()
    error, worst = by_token.square().mean().sqrt().item(), by_token.max().item()
    if error <= tolerance and worst <= 20 * tolerance:
        return {"error": error}
    return {"error": finite(error), "failure": f"wrong: relative error {error:.2g}, worst {row} {worst:.2g}"}


def take_turns(
    runs: Mapping[str, Timed], entries: Mapping[str, Cell], rounds: int, clock: Callable[[Timed], float]
) -> None:
    for name in timing.turns(list(runs), rounds):
        if "failure" not in entries[name]:
            with noting_failure(entries[name]):
                entries[name].setdefault("rounds_us", []).append(round(clock(runs[name]), 2))
    for name in runs:
        if "failure" not in entries[name]:
            entries[name]["us"] = statistics.median(entries[name]["rounds_us"])


@contextlib.contextmanager
def noting_failure(entry: Cell) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        entry["failure"] = " ".join(f"{type(error).__name__}: {error}".split())[:500]


def speedup(entries: Mapping[str, Cell], ours: str) -> Cell:
    others = {
        name: entry["us"]
        for name, entry in entries.items()
        if name not in (ours, *VARIANTS) and "us" in entry
    }
    if not others or "us" not in entries.get(ours, {}):
        return {"fastest_peer": None, "speedup": None}
    fastest = min(others, key=others.__getitem__)
    return {"fastest_peer": fastest, "speedup": others[fastest] / entries[ours]["us"]}


def best_turns(entries: Mapping[str, Cell]) -> Cell:
    """Judge wall times by each contender's best turn: other work on the host only ever adds time."""
    for entry in entries.values():
        if "us" in entry:
            entry["us"] = min(entry["rounds_us"])
    return {"contenders": entries} | speedup(entries, OURS)


def describe(shape: Shape, tokens: int) -> Cell:
    sizes = shape._asdict()
    return {"shape": sizes.pop("name"), **sizes, "tokens": tokens}


def finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if abs(value) < float("inf") else None
