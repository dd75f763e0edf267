"""From the command line's options to the suites that will run."""

import argparse
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from moelab.bench import (
    all_to_all,
    contenders,
    eager,
    exchanges,
    models,
    problems,
    quantized,
    racing,
    samplers,
    sampling,
    suites,
    tables,
)
from moelab.bench.contenders import Contender
from moelab.bench.placement import REAL, placement_suite
from moelab.bench.problems import Shape
from moelab.bench.tables import Cell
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
    "training": (["qwen3-30b", "olmoe", "mixtral"], [8192]),
    "all_to_all": (["dsv3-tp8"], [1, 128, 2048]),
}
GPU_GRIDS |= {"quantized": GPU_GRIDS["experts"], "quantized_dense": GPU_GRIDS["dense"]}
CPU_GRID = (["tiny"], [1, 32, 512])
MAX_TOKENS, MAX_DRAWS, MAX_GAP = 2**20, 10**9, 80
MIN_VOCAB = 2**10


class Plan(NamedTuple):
    """A suite whose options have been checked."""

    cells: int
    run: Callable[[racing.Setting], Iterator[Cell]]


def make_plans(args: argparse.Namespace, device: torch.device, job: Processes | None) -> dict[str, Plan]:
    """What cannot run is refused before anything is timed. `job` is torchrun's processes, if any."""
    if job and (others := [suite for suite in args.suite if suite != "all_to_all"]):
        raise ValueError(f"torchrun is for --suite all_to_all alone; run --suite {others[0]} with python")
    if args.ranks is not None and "all_to_all" not in args.suite:
        raise ValueError("--ranks needs --suite all_to_all")
    if args.rounds is not None:
        check_int("--rounds", args.rounds, high=100)
    for option in ("suite", "tokens", "routing", "rows", "filters", "gaps", "formats"):
        setattr(args, option, list(dict.fromkeys(getattr(args, option) or ())))
    for count in args.tokens:
        check_int("--tokens", count, high=MAX_TOKENS)
    if args.vocab is not None:
        check_int("--vocab", args.vocab, MIN_VOCAB, MAX_VOCABULARY)
    if args.formats and not tables.QUANTIZED_SUITES.keys() & args.suite:
        raise ValueError("--formats needs --suite quantized or quantized_dense")
    if (
        args.peer
        and "quantized" in args.suite
        and {"experts", "training", "eager", *tables.SAMPLER_SUITES} & set(args.suite)
    ):
        raise ValueError(
            "in --suite quantized a --peer takes packed matrices: run the other suites on their own"
        )
    if (
        args.peer
        and {"experts", "training", "eager"} & set(args.suite)
        and tables.SAMPLER_SUITES.keys() & args.suite
    ):
        raise ValueError("--peer is either an expert kernel or a sampler: run the samplers on their own")
    if args.sampler_peer and "eager" not in args.suite:
        raise ValueError("--sampler-peer needs --suite eager; in sampling and tail, --peer is the sampler")
    if args.suite == ["eager"] and (args.shapes or args.tokens):
        raise ValueError("--suite eager has a fixed grid, and takes no --shapes or --tokens")
    if args.memory_peer and "training" not in args.suite:
        raise ValueError("--memory-peer needs --suite training")
    if args.peer and set(args.suite) <= {"all_to_all", "placement"}:
        raise ValueError(
            f"--peer is an expert kernel or a sampler, and --suite {args.suite[0]} times neither"
        )
    if args.suite == ["placement"] and (args.shapes or args.tokens or args.rounds):
        raise ValueError("--suite placement has a fixed grid, and takes no --shapes, --tokens or --rounds")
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

    def plan(suite: str) -> Plan:
        if suite in entrants:
            return (_plan_sampling if suite == "sampling" else _plan_tail)(args, device, entrants[suite])
        if suite == "all_to_all":
            return _plan_all_to_all(args, device, job)
        if suite == "eager":
            if importlib.util.find_spec("transformers") is None:
                raise ValueError(f"--suite eager needs {advice('transformers')}")
            others = {spec: contenders.load_peer(spec, "--sampler-peer") for spec in args.sampler_peer}
            return Plan(eager.CELLS, lambda setting: eager.eager_suite(setting, peers, others))
        if suite == "placement":
            return Plan(len(REAL) + 1, lambda _: placement_suite())
        return _plan_experts(suite, args, device, peers)

    return {suite: plan(suite) for suite in args.suite}


def _plan_experts(
    suite: str, args: argparse.Namespace, device: torch.device, peers: Mapping[str, Contender]
) -> Plan:
    names, tokens = GPU_GRIDS[suite] if device.type == "cuda" else CPU_GRID
    if suite.endswith("dense") and (reason := why_not_triton(device)):
        raise ValueError(f"--suite {suite} times Triton kernels, which cannot run: {reason}")
    if suite != "model":
        names = args.shapes or names
    elif importlib.util.find_spec("transformers") is None:
        raise ValueError(f"--suite model needs {advice('transformers')}")
    shapes, tokens = list(dict.fromkeys(map(problems.parse_shape, names))), args.tokens or tokens
    for shape in shapes:
        needed = _least_bytes(shape, max(tokens), DTYPES[args.dtype])
        if suite == "training":  # a gradient for each tensor, and its fp32 check
            needed = 2 * needed + 4 * shape.experts * shape.expert_size
        check_fits(f"shape {shape.name} at {max(tokens)} tokens", needed, device)
    cells = len(shapes) * len(tokens)
    if suite == "dense":
        return Plan(cells, lambda setting: suites.dense_suite(setting, shapes, tokens))
    if suite == "model":
        return Plan(cells, lambda setting: models.model_suite(setting, tokens))
    if suite in tables.QUANTIZED_SUITES:
        formats = args.formats or (["nvfp4"] if suite == "quantized_dense" else list(FORMATS))
        for shape, format in itertools.product(shapes, formats):
            for letter, size in (("H", shape.hidden), ("I", shape.width)):
                check_width(format, size, f"shape {shape.name}, whose {letter} is a matrix's width,")
        if suite == "quantized_dense":
            return Plan(
                cells * len(formats), lambda setting: quantized.dense_suite(setting, shapes, tokens, formats)
            )
        if peers and quantized.PEER_FORMAT not in formats:
            raise ValueError(f"--peer gets {quantized.PEER_FORMAT} matrices, so --formats must include that")
    cells *= len(args.routing)
    if suite == "quantized":
        return Plan(
            cells, lambda setting: quantized.suite(setting, shapes, tokens, args.routing, formats, peers)
        )
    if suite == "training":
        untimed = {spec: contenders.load_peer(spec, "--memory-peer") for spec in args.memory_peer}
        return Plan(
            cells, lambda setting: training_suite(setting, shapes, tokens, args.routing, peers, untimed)
        )
    return Plan(cells, lambda setting: suites.experts_suite(setting, shapes, tokens, args.routing, peers))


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


def _plan_all_to_all(args: argparse.Namespace, device: torch.device, job: Processes | None) -> Plan:
    names, tokens = GPU_GRIDS["all_to_all"] if device.type == "cuda" else (["tiny"], [1, 32])
    shapes = list(dict.fromkeys(map(problems.parse_shape, args.shapes or names)))
    tokens, ranks = args.tokens or tokens, args.ranks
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
    cells = len(shapes) * len(tokens)
    if job:
        return Plan(cells, lambda setting: all_to_all.real_suite(setting, shapes, tokens, job))
    return Plan(cells, lambda setting: all_to_all.virtual_suite(setting, shapes, tokens, ranks))


def _least_bytes(shape: Shape, tokens: int, dtype: torch.dtype) -> int:
    """Counts the matrices, torch's intermediates and the float64 check, so it is a lower bound."""
    scratch = tokens * shape.top_k * (shape.hidden + 2 * shape.width)
    needed = dtype.itemsize * (shape.experts * shape.expert_size + scratch)
    return needed + 8 * tokens * (2 * shape.hidden + shape.experts)
