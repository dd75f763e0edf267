"""From the command line's options to the suites that will run. What cannot run is refused before any does."""

import argparse
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import NamedTuple

import torch

from moelab.bench import (
    all_to_all,
    eager,
    exchanges,
    models,
    placement,
    quantized,
    recording,
    samplers,
    sampling,
    suites,
)
from moelab.bench.contenders import Contender, load_peers
from moelab.bench.problems import Shape, parse_shape
from moelab.bench.racing import Setting
from moelab.bench.tables import SAMPLER_SUITES, Cell
from moelab.bench.training import training_suite
from moelab.checks import check_choice, check_fits, check_int, why_not_triton
from moelab.extras import advice
from moelab.layout import MAX_RANKS, MAX_TOP_K
from moelab.parallel.processes import Processes
from moelab.quantized.fields import check_width
from moelab.quantized.formats import FORMATS
from moelab.sampling.parameters import MAX_VOCABULARY

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
GPU_GRIDS = {
    "experts": (["qwen3-30b", "olmoe", "mixtral", "dsv3-tp8"], [1, 32, 512, 8192]),
    "dense": (["dsv3-tp8", "granite"], [2**power for power in range(10)]),
    "model": (["granite"], [1, 8192]),
    "training": (["qwen3-30b", "olmoe", "mixtral", "dsv3-tp8"], [8192]),
    "all_to_all": (["dsv3-tp8"], [1, 128, 2048]),
}
GPU_GRIDS |= {"quantized": GPU_GRIDS["experts"], "quantized_dense": GPU_GRIDS["dense"]}
CPU_GRID = (["tiny"], [1, 32, 512])
MAX_TOKENS, MAX_DRAWS, MAX_GAP = 2**20, 10**9, 80
MIN_VOCAB = 2**10
# The options that are refused without one of these suites.
NEEDS = {
    "ranks": ("all_to_all",),
    "formats": ("quantized", "quantized_dense"),
    "memory_peer": ("training",),
    "sampler_peer": ("eager",),
    "only": SAMPLER_SUITES,
}


class Suite(NamedTuple):
    """A suite whose options have been checked."""

    cells: int
    run: Callable[[Setting], Iterator[Cell]]


def make_suites(args: argparse.Namespace, device: torch.device, job: Processes | None) -> dict[str, Suite]:
    """`job` is torchrun's processes, if any."""
    if job and (others := [name for name in args.suite if name != "all_to_all"]):
        raise ValueError(f"torchrun is for --suite all_to_all alone; run --suite {others[0]} with python")
    _check(args)
    peers = load_peers(args.peer, "--peer")
    entrants = _choose_samplers(args, device, peers)

    def make(name: str) -> Suite:
        if name in entrants:
            return (_sampling if name == "sampling" else _tail)(args, device, entrants[name])
        if name == "all_to_all":
            return _all_to_all(args, device, job)
        if name == "placement":
            return Suite(len(placement.REAL) + 1, lambda _: placement.placement_suite())
        if name == "record":
            return Suite(recording.CELLS, recording.record_suite)
        if name == "eager":
            sampler_peers = load_peers(args.sampler_peer, "--sampler-peer")
            return Suite(eager.CELLS, lambda setting: eager.eager_suite(setting, peers, sampler_peers))
        return _experts(name, args, device, peers)

    return {name: make(name) for name in args.suite}


def check_counts(args: argparse.Namespace) -> None:
    if args.rounds is not None:
        check_int("--rounds", args.rounds, high=100)
    for count in args.tokens or ():
        check_int("--tokens", count, high=MAX_TOKENS)


def _check(args: argparse.Namespace) -> None:
    chosen = set(args.suite)
    for option, names in NEEDS.items():
        if getattr(args, option) not in (None, []) and chosen.isdisjoint(names):
            raise ValueError(f"--{option.replace('_', '-')} needs --suite {' or '.join(names)}")
    for option in ("suite", "tokens", "routing", "rows", "filters", "gaps", "formats"):
        setattr(args, option, list(dict.fromkeys(getattr(args, option) or ())))
    check_counts(args)
    if args.vocab is not None:
        check_int("--vocab", args.vocab, MIN_VOCAB, MAX_VOCABULARY)
    if args.peer:
        kernels, sampled = chosen & {"experts", "training", "eager"}, chosen & set(SAMPLER_SUITES)
        if "quantized" in chosen and (kernels or sampled):
            raise ValueError(
                "in --suite quantized a --peer takes packed matrices: run the others on their own"
            )
        if kernels and sampled:
            raise ValueError("--peer is either an expert kernel or a sampler: run the samplers on their own")
        if chosen <= {"all_to_all", "placement"}:
            raise ValueError(f"--peer is a kernel or a sampler, and --suite {args.suite[0]} times neither")
    if chosen <= {"eager", "record", "placement"} and (args.shapes or args.tokens):
        raise ValueError(f"--suite {args.suite[0]} has a fixed grid, and takes no --shapes or --tokens")
    if chosen == {"placement"} and args.rounds:
        raise ValueError("--suite placement plans each cell once, and takes no --rounds")
    if (needy := chosen & {"model", "eager", "record"}) and importlib.util.find_spec("transformers") is None:
        raise ValueError(f"--suite {min(needy)} needs {advice('transformers')}")


def _over(run: Callable[..., Iterator[Cell]], *axes: Sized, **rest: object) -> Suite:
    """The suite `run(setting, *axes, **rest)`, which has a cell for each combination of the axes' values."""
    return Suite(math.prod(map(len, axes)), lambda setting: run(setting, *axes, **rest))


def _grid(name: str, args: argparse.Namespace, device: torch.device) -> tuple[list[Shape], list[int]]:
    names, tokens = GPU_GRIDS[name] if device.type == "cuda" else CPU_GRID
    if name == "all_to_all" and device.type != "cuda":
        tokens = [1, 32]
    names = names if name == "model" else args.shapes or names
    return list(dict.fromkeys(map(parse_shape, names))), args.tokens or tokens


def _experts(
    name: str, args: argparse.Namespace, device: torch.device, peers: Mapping[str, Contender]
) -> Suite:
    if name.endswith("dense") and (reason := why_not_triton(device)):
        raise ValueError(f"--suite {name} times Triton kernels, which cannot run: {reason}")
    shapes, tokens = _grid(name, args, device)
    for shape in shapes:
        needed = _least_bytes(shape, max(tokens), DTYPES[args.dtype])
        if name == "training":  # a gradient for each tensor, and its fp32 check
            needed = 2 * needed + 4 * shape.experts * shape.expert_size
        check_fits(f"shape {shape.name} at {max(tokens)} tokens", needed, device)
    if name == "experts":
        return _over(suites.experts_suite, shapes, tokens, args.routing, peers=peers)
    if name == "dense":
        return _over(suites.dense_suite, shapes, tokens)
    if name == "model":
        return _over(models.model_suite, tokens)
    if name == "training":
        untimed = load_peers(args.memory_peer, "--memory-peer")
        return _over(training_suite, shapes, tokens, args.routing, peers=peers, memory_peers=untimed)
    formats = args.formats or (["nvfp4"] if name == "quantized_dense" else list(FORMATS))
    for shape, format in itertools.product(shapes, formats):
        for letter, size in (("H", shape.hidden), ("I", shape.width)):
            check_width(format, size, f"shape {shape.name}, whose {letter} is a matrix's width,")
    if name == "quantized_dense":
        return _over(quantized.dense_suite, shapes, tokens, formats)
    for label, peer in peers.items():
        if (format := quantized.peer_format(peer)) not in formats:
            raise ValueError(f"--peer {label} gets {format} matrices, so --formats must include that")
    return _over(quantized.suite, shapes, tokens, args.routing, formats=formats, peers=peers)


def _choose_samplers(
    args: argparse.Namespace, device: torch.device, peers: Mapping[str, Contender]
) -> dict[str, dict[str, Contender]]:
    """The contenders of each suite for samplers that will run. A peer replaces one that has its label."""
    own = {"sampling": samplers.timed, "tail": samplers.counted}
    entrants = {suite: {**own[suite](device), **peers} for suite in args.suite if suite in own}
    for name in args.only or ():
        check_choice("--only", name, dict.fromkeys(key for found in entrants.values() for key in found))
    for suite, found in entrants.items():
        entrants[suite] = {name: found[name] for name in found if name in (args.only or found)}
        if not entrants[suite]:
            raise ValueError(f"--only must name one of the {suite} suite's {', '.join(found)}")
    return entrants


def _sampling(args: argparse.Namespace, device: torch.device, entrants: Mapping[str, Contender]) -> Suite:
    vocab, batches = (151_936, [1, 32, 256]) if device.type == "cuda" else (2048, [1, 8])
    vocab, batches, rounds = args.vocab or vocab, args.tokens or batches, args.rounds or 9
    # The logits, and the four float64 copies that finding the allowed tokens takes.
    check_fits(f"a batch of {max(batches)} rows of {vocab} logits", 36 * max(batches) * vocab, device)
    axes = args.rows, batches, args.filters
    return _over(sampling.sampling_suite, *axes, entrants=entrants, vocab=vocab, rounds=rounds)


def _tail(args: argparse.Namespace, device: torch.device, entrants: Mapping[str, Contender]) -> Suite:
    vocab, draws = (131_072, 1_024_000) if device.type == "cuda" else (2048, 8192)
    vocab, draws = args.vocab or vocab, draws if args.draws is None else args.draws
    check_int("--draws", draws, high=MAX_DRAWS)
    for gap in args.gaps:
        check_int("--gaps", gap, 0, MAX_GAP)
    return Suite(len(args.gaps), lambda _: sampling.tail_suite(device, entrants, vocab, args.gaps, draws))


def _all_to_all(args: argparse.Namespace, device: torch.device, job: Processes | None) -> Suite:
    (shapes, tokens), ranks = _grid("all_to_all", args, device), args.ranks
    if ranks is None:
        ranks = job.size if job else 8 if device.type == "cuda" else 4
    elif job and ranks != job.size:
        raise ValueError(f"--ranks must be torchrun's number of processes, {job.size}, got {ranks}")
    check_int("--ranks", ranks, high=MAX_RANKS)
    for shape in shapes:
        check_int(f"E in shape {shape.name}, for {ranks} ranks,", shape.experts, ranks, 2**24)
        check_int(f"K in shape {shape.name}", shape.top_k, high=MAX_TOP_K)
        # Every contender has buffers of its own. Drawing the ids takes three tables of tokens by experts.
        workspace = exchanges.make_layout(shape, max(tokens), ranks, DTYPES[args.dtype]).nbytes
        needed = max(workspace * (3 if job else 5 * ranks), 24 * ranks * max(tokens) * shape.experts)
        check_fits(f"shape {shape.name} at {max(tokens)} tokens on each of {ranks} ranks", needed, device)
    if job:
        return _over(all_to_all.real_suite, shapes, tokens, peers=job)
    return _over(all_to_all.virtual_suite, shapes, tokens, ranks=ranks)


def _least_bytes(shape: Shape, tokens: int, dtype: torch.dtype) -> int:
    """Counts the matrices, torch's intermediates and the float64 check, so it is a lower bound."""
    scratch = tokens * shape.top_k * (shape.hidden + 2 * shape.width)
    needed = dtype.itemsize * (shape.experts * shape.expert_size + scratch)
    return needed + 8 * tokens * (2 * shape.hidden + shape.experts)
