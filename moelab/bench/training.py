"""The experts' forward and backward: their time, and the memory kept between them."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from moelab.bench import contenders, racing, timing
from moelab.bench.contenders import Contender, Run
from moelab.bench.problems import Problem, Shape
from moelab.bench.tables import OURS, Cell
from moelab.reference.experts import activate

LEAVES = ("x", "gate_up", "down", "weights")


def training_suite(
    setting: racing.Setting,
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    routings: Sequence[str],
    peers: Mapping[str, Contender],
    memory_peers: Mapping[str, Contender],
) -> Iterator[Cell]:
    """`run_experts` against torch's grouped GEMM and the peers, of which `memory_peers` are not timed."""
    entrants = racing.own_entrants(setting) | {"torch-eager": contenders.torch_eager}
    entrants |= {**peers, **memory_peers}
    for cell, problem in racing.grid(setting, shapes, tokens, routings):
        cell |= {key: 3 * cell[key] for key in ("bytes", "flops", "floor_us")}  # one GEMM forward, two back
        cell["contenders"] = race(entrants, problem, setting.rounds, memory_peers)
        yield cell | racing.speedup(cell["contenders"], OURS)


@torch.enable_grad()
def race(
    entrants: Mapping[str, Contender],
    problem: Problem,
    rounds: int,
    untimed: Collection[str] = (),
    clock: racing.Clock | None = None,
) -> Cell:
    """As `racing.race`, for a forward and a backward."""
    device = problem.x.device
    grad = torch.empty_like(problem.x).normal_(generator=torch.Generator(device).manual_seed(0))
    want = exact_gradients(problem, grad)
    tolerance = 2 * racing.TOLERANCE[grad.dtype]  # a gradient is rounded about twice as often as the output

    def step(forward: Run, leaves: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(forward(), leaves, grad)

    entries: dict[str, Cell] = {name: {"timed": False} if name in untimed else {} for name in entrants}
    steps, held = {}, []  # a graph reads what these hold
    for name, entry in entries.items():
        with racing.noting_failure(entry):
            own = problem.copy()
            leaves = {key: getattr(own, key).detach().requires_grad_() for key in LEAVES}
            forward = contenders.prepare(entrants[name], own._replace(**leaves))
            run: Callable[[], Sequence[Tensor]] = functools.partial(step, forward, list(leaves.values()))
            held.append(run)
            if device.type == "cuda":
                run()  # it may compile or tune
                entry |= {"kept_bytes": timing.kept_bytes(forward), "peak_bytes": timing.peak_bytes(run)}
                if clock is None and name not in untimed:
                    run = racing.as_graph(run, entry)
            entry |= _judge_all(run(), want, tolerance)
            if name not in untimed:
                steps[name] = run
    racing.take_turns(steps, entries, rounds, clock or (lambda run: timing.device_time(run, device)))
    return entries


def _judge_all(gradients: Sequence[Tensor], want: Mapping[str, Tensor], tolerance: float) -> Cell:
    errors = {}
    for key, got in zip(LEAVES, gradients, strict=True):
        verdict = racing.judge(got.flatten(1), want[key].flatten(1), tolerance, "token or expert")
        if "failure" in verdict:
            return verdict | {"failure": f"the gradient of {key} is {verdict['failure']}"}
        errors[key] = verdict["error"]
    return {"error": max(errors.values()), "errors": errors}


@torch.enable_grad()
def exact_gradients(problem: Problem, grad: Tensor) -> dict[str, Tensor]:
    """By autograd in fp32, one expert at a time."""
    want = {key: torch.zeros_like(getattr(problem, key), dtype=torch.float32) for key in LEAVES}
    for e in problem.ids.unique().tolist():
        rows, slots = torch.where(problem.ids == e)  # no row comes twice
        places = {"x": rows, "gate_up": e, "down": e, "weights": (rows, slots)}
        parts = [getattr(problem, key)[place].float().requires_grad_() for key, place in places.items()]
        x, gate_up, down, weights = parts
        y = weights[:, None] * (activate(x @ gate_up.T, "swiglu") @ down.T)
        for key, part in zip(places, torch.autograd.grad(y, parts, grad[rows].float()), strict=True):
            want[key][places[key]] += part
    return want
