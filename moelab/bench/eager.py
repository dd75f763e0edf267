"""The `eager` suite: single calls, training steps and a whole model, by the wall clock with no CUDA graph."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from moelab.bench import contenders, models, problems, racing, samplers, sampling, timing, training
from moelab.bench.contenders import Contender
from moelab.bench.logits import FILTERS
from moelab.bench.racing import Setting
from moelab.bench.tables import CHECKED, OURS, UNSEEDED_CHECKED, Cell
from moelab.experts import run_experts
from moelab.routing import Routing

CELLS = 11


def eager_suite(
    setting: Setting, peers: Mapping[str, Contender], sampler_peers: Mapping[str, Contender]
) -> Iterator[Cell]:
    for cell in _measure(setting, peers, sampler_peers):
        yield cell | racing.best_turns(cell["contenders"])


def _measure(
    setting: Setting, peers: Mapping[str, Contender], sampler_peers: Mapping[str, Contender]
) -> Iterator[Cell]:
    device, rounds, gpu = setting.device, setting.rounds, setting.device.type == "cuda"

    def clock(calls: int, warm_ups: int) -> racing.Clock:
        counts = (calls, warm_ups) if gpu else (1, 0)
        return lambda run: timing.mean_wall_time(run, device, *counts)

    def grid(shape: str, *tokens: int) -> Iterator[tuple[Cell, problems.Problem]]:
        for cell, problem in racing.grid(setting, [problems.parse_shape(shape if gpu else "tiny")], tokens):
            yield {"input": cell["shape"], "tokens": cell["tokens"]}, problem

    entrants = racing.own_entrants(setting) | {OURS: _ours, "torch-eager": contenders.torch_eager}
    for cell, problem in grid("qwen3-30b", 1, 8, 32, 512):
        entries = racing.race({**entrants, **peers}, problem, rounds, clock(200, 5))
        yield {"call": "run_experts", **cell, "contenders": entries}

    generator = torch.Generator(device).manual_seed(0)
    ranks = torch.rand(1, 151_936 if gpu else 2048, device=device, generator=generator).argsort(dim=1) + 1
    checked = {CHECKED: samplers.ours_checked, UNSEEDED_CHECKED: samplers.ours_unseeded_checked}
    everyone = {**samplers.timed(device), **checked, **sampler_peers}
    for name in ("none", "p0.9"):
        entries = sampling.race(everyone, -1.1 * ranks.log(), FILTERS[name], [1] * rounds, clock(200, 5))
        yield {"call": "sample", "input": f"filter {name}", "tokens": 1, "contenders": entries}

    for shape, tokens in (("512,256,16,2", 4096), ("qwen3-30b", 1024)):
        for cell, problem in grid(shape, tokens if gpu else tokens // 64):
            entries = training.race(entrants, problem, rounds, clock=clock(40, 5))
            yield {"call": "forward+backward", **cell, "contenders": entries}

    granite, pair = models.make_granites(setting)
    vocab = pair[OURS].config.vocab_size
    batch = torch.randint(vocab, (8, 1024 if gpu else 16), device=device, generator=generator)
    jobs: dict[str, tuple[Callable[[Any, Tensor], object], Tensor]] = {
        "model generate": (functools.partial(models.generate, new=32 if gpu else 2), batch[:1, :16]),
        "model forward": (lambda model, ids: model.model(ids), batch),
        "model training": (_train, batch[:4]),
    }
    for call, (job, ids) in jobs.items():
        cell = models.race(pair, job, ids, rounds, clock(1, 1))
        yield {"call": call, "input": granite.name, "tokens": ids.numel(), **cell}


def _ours(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """As a user calls it, so making the `Routing` is timed too."""
    return run_experts(x, Routing(ids, weights), gate_up, down)


@torch.enable_grad()
def _train(model: Any, ids: Tensor) -> None:
    model(ids, labels=ids).loss.backward()
    model.zero_grad()
