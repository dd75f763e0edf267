"""From the command line's options to the suites that will run."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from moelab.bench import contenders, problems, results, samplers, sampling, suites
from moelab.bench.contenders import Contender
from moelab.bench.problems import Shape
from moelab.bench.results import Cell
from moelab.checks import check_choice, check_fits, check_int, why_not_triton
from moelab.ops.parameters import MAX_VOCABULARY

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
GPU_GRIDS = {
    "experts": (["qwen3-30b", "olmoe", "mixtral", "dsv3-tp8"], [1, 32, 512, 8192]),
    "dense": (["dsv3-tp8", "granite"], [2**power for power in range(10)]),
    "model": (["granite"], [1, 8192]),
}
CPU_GRID = (["tiny"], [1, 32, 512])
MAX_TOKENS, MAX_DRAWS, MAX_GAP = 2**20, 10**9, 80
MIN_VOCAB = 2**10


class Plan(NamedTuple):
    """A suite whose options have been checked."""

    cells: int
    run: Callable[[suites.Setting], Iterator[Cell]]


def make_plans(args: argparse.Namespace, device: torch.device) -> dict[str, Plan]:
    """What cannot run is refused before anything is timed."""
    if args.rounds is not None:
        check_int("--rounds", args.rounds, high=100)
    for option in ("suite", "tokens", "routing", "rows", "filters", "gaps"):
        setattr(args, option, list(dict.fromkeys(getattr(args, option) or ())))
    for count in args.tokens:
        check_int("--tokens", count, high=MAX_TOKENS)
    if args.vocab is not None:
        check_int("--vocab", args.vocab, MIN_VOCAB, MAX_VOCABULARY)
    if args.peer and "experts" in args.suite and results.SAMPLER_SUITES.keys() & args.suite:
        raise ValueError("--peer is either an expert kernel or a sampler: run --suite experts on its own")
    peers = {spec: contenders.load_peer(spec) for spec in args.peer}
    own = {"sampling": samplers.timed(device), "tail": samplers.counted(device)}
    entrants = {suite: own[suite] | peers for suite in args.suite if suite in own}
    if args.only:
        if not entrants:
            raise ValueError("--only needs --suite sampling or tail")
        for name in args.only:
            check_choice("--only", name, dict.fromkeys(key for found in entrants.values() for key in found))
        for suite, found in entrants.items():
            entrants[suite] = {name: found[name] for name in found if name in args.only}
            if not entrants[suite]:
                raise ValueError(f"--only must name one of the {suite} suite's {', '.join(found)}")
    planners = {"sampling": _plan_sampling, "tail": _plan_tail}
    return {
        suite: planners[suite](args, device, entrants[suite])
        if suite in planners
        else _plan_experts(suite, args, device, peers)
        for suite in args.suite
    }


def _plan_experts(
    suite: str, args: argparse.Namespace, device: torch.device, peers: Mapping[str, Contender]
) -> Plan:
    names, tokens = GPU_GRIDS[suite] if device.type == "cuda" else CPU_GRID
    if suite == "dense" and (reason := why_not_triton(device)):
        raise ValueError(f"--suite dense times Triton kernels, which cannot run: {reason}")
    if suite != "model":
        names = args.shapes or names
    elif importlib.util.find_spec("transformers") is None:
        raise ValueError("--suite model needs transformers: pip install 'moelab[transformers]'")
    shapes, tokens = list(dict.fromkeys(map(problems.parse_shape, names))), args.tokens or tokens
    for shape in shapes:
        needed = _least_bytes(shape, max(tokens), DTYPES[args.dtype])
        check_fits(f"shape {shape.name} at {max(tokens)} tokens", needed, device)
    cells = len(shapes) * len(tokens)
    if suite == "dense":
        return Plan(cells, lambda setting: suites.dense_suite(setting, shapes, tokens))
    if suite == "model":
        return Plan(cells, lambda setting: suites.model_suite(setting, tokens))
    return Plan(
        cells * len(args.routing),
        lambda setting: suites.experts_suite(setting, shapes, tokens, args.routing, peers),
    )


def _plan_sampling(args: argparse.Namespace, device: torch.device, entrants: Mapping[str, Contender]) -> Plan:
    vocab, batches = (151_936, [1, 32, 256]) if device.type == "cuda" else (2048, [1, 8])
    vocab, batches, rounds = args.vocab or vocab, args.tokens or batches, args.rounds or 9
    # The logits, and the four float64 copies that finding the allowed tokens takes.
    check_fits(f"a batch of {max(batches)} rows of {vocab} logits", 36 * max(batches) * vocab, device)
    return Plan(
        len(args.rows) * len(batches) * len(args.filters),
        lambda setting: sampling.sampling_suite(
            setting._replace(rounds=rounds), entrants, vocab, args.rows, batches, args.filters
        ),
    )


def _plan_tail(args: argparse.Namespace, device: torch.device, entrants: Mapping[str, Contender]) -> Plan:
    vocab, draws = (131_072, 1_024_000) if device.type == "cuda" else (2048, 8192)
    vocab, draws = args.vocab or vocab, draws if args.draws is None else args.draws
    check_int("--draws", draws, high=MAX_DRAWS)
    for gap in args.gaps:
        check_int("--gaps", gap, 0, MAX_GAP)
    return Plan(len(args.gaps), lambda _: sampling.tail_suite(device, entrants, vocab, args.gaps, draws))


def _least_bytes(shape: Shape, tokens: int, dtype: torch.dtype) -> int:
    """Counts the matrices, torch's intermediates and the float64 check, so it is a lower bound."""
    scratch = tokens * shape.top_k * (shape.hidden + 2 * shape.width)
    needed = dtype.itemsize * (shape.experts * shape.expert_size + scratch)
    return needed + 8 * tokens * (2 * shape.hidden + shape.experts)
