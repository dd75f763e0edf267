"""The two suites for samplers: how fast they are, and whether they reach the tail."""

import functools
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from moelab.bench import timing
from moelab.bench.contenders import Run
from moelab.bench.logits import FILTERS, TEMPERATURE, Filter, count_forbidden, lowest_allowed, make_logits
from moelab.bench.racing import Clock, Setting, noting_failure, speedup, take_turns
from moelab.bench.samplers import Sampler
from moelab.bench.tables import OURS, Cell
from moelab.checks import check_tensor

ID_DTYPES = (torch.int64, torch.int32)
# Triton compiles anew for an integer argument that is 1 or a multiple of 16. No seed is either.
SEEDS = range(3, 2**31, 2)
TURN_MS = 4
TOP_TOKEN = 777
GPU_LOGITS_A_CALL, CPU_LOGITS_A_CALL = 2**27, 2**22


def sampling_suite(
    setting: Setting,
    kinds: Sequence[str],
    batches: Sequence[int],
    filters: Sequence[str],
    entrants: Mapping[str, Sampler],
    vocab: int,
    rounds: int,
) -> Iterator[Cell]:
    """`moelab.sample` against the other entrants, with one seed a round."""
    for rows, batch in itertools.product(kinds, batches):
        logits = make_logits(rows, batch, vocab, setting.device)
        for name in filters:
            seeds = random.Random(f"{rows} {batch} {name}").sample(SEEDS, rounds)
            entries = race(entrants, logits, FILTERS[name], seeds)
            yield {
                "rows": rows,
                "vocab": vocab,
                "batch": batch,
                "filter": name,
                "temperature": TEMPERATURE,
                **FILTERS[name]._asdict(),
                "seeds": seeds,
                "bytes": logits.nbytes,
                "floor_us": 1e6 * logits.nbytes / setting.rates["bytes_per_s"],
                "contenders": entries,
                **speedup(entries, OURS),
            }


def race(
    entrants: Mapping[str, Sampler],
    logits: Tensor,
    chosen: Filter,
    seeds: Sequence[int],
    clock: Clock | None = None,
) -> Cell:
    """Check every contender's ids at every seed, then time those that drew only allowed tokens.

    On a GPU the time is that of a CUDA graph, unless a `clock` is given.
    """
    device, lowest = logits.device, lowest_allowed(logits, *chosen)
    entries: dict[str, Cell] = {name: {} for name in entrants}
    held: list[list[Run]] = []  # a graph reads what these hold
    timed: dict[str, Iterator[Run]] = {}
    for name, entry in entries.items():
        with noting_failure(entry):
            runs = _prepare(entrants[name], logits.clone(), chosen, seeds)
            if not runs:
                entry["offered"] = False
                continue
            held.append(runs)
            least = lowest
            if getattr(entrants[name], "joint", False) and chosen.top_k and chosen.top_p < 1:
                entry["joint"] = True  # a token must pass each filter alone
                least = lowest_allowed(logits, chosen.top_k, 1.0)
                least = least.maximum(lowest_allowed(logits, 0, chosen.top_p))
            if device.type == "cuda" and clock is None:
                entry["graph"] = not timing.waits_for_host(runs[0])
                if entry["graph"]:
                    pool = torch.cuda.graph_pool_handle()  # the seeds' graphs share their scratch memory
                    runs = [timing.capture(run, pool) for run in runs]
            if wrong := sum(count_forbidden(run(), logits, least) for run in runs):
                entry["failure"] = f"wrong: {wrong} of {len(runs) * len(logits)} ids are not allowed tokens"
            timed[name] = iter(runs)
    turn = clock or (lambda run: timing.device_time(run, device, TURN_MS))
    take_turns(timed, entries, len(seeds), lambda runs: turn(next(runs)))
    return entries


def _prepare(sampler: Sampler, logits: Tensor, chosen: Filter, seeds: Sequence[int]) -> list[Run]:
    """A function for each seed, already called once to compile it; none if the filter is not offered."""
    runs = []
    for seed in seeds:
        call = functools.partial(sampler, logits, TEMPERATURE, *chosen, seed)
        made = call()
        if made is NotImplemented:
            return []
        check_tensor("the ids", made() if callable(made) else made, (len(logits),), ID_DTYPES, logits.device)
        runs.append(made if callable(made) else call)
    return runs


def tail_suite(
    device: torch.device, entrants: Mapping[str, Sampler], vocab: int, gaps: Sequence[float], draws: int
) -> Iterator[Cell]:
    """With one logit at 0 and all others at -gap, how many of the draws fall on the others."""
    torch.manual_seed(0)
    seeds = iter(SEEDS)
    batch = (GPU_LOGITS_A_CALL if device.type == "cuda" else CPU_LOGITS_A_CALL) // vocab
    for gap in gaps:
        row = torch.full((vocab,), -float(gap), dtype=torch.float32, device=device)
        row[TOP_TOKEN] = 0
        calls = [(min(batch, draws - done), next(seeds)) for done in range(0, draws, batch)]
        odds = (vocab - 1) * math.exp(-gap)
        expected = draws * odds / (1 + odds)
        entries: dict[str, Cell] = {name: {} for name in entrants}
        for name, entry in entries.items():
            with noting_failure(entry):
                entry |= _count_tail(entrants[name], row, calls, expected)
        yield {
            "gap": gap,
            "vocab": vocab,
            "draws": draws,
            "expected": expected,
            "deviation": math.sqrt(expected / (1 + odds)),
            "contenders": entries,
        }


def _count_tail(sampler: Sampler, row: Tensor, calls: Sequence[tuple[int, int]], expected: float) -> Cell:
    """`calls` holds each call's batch size and seed, the largest batch first."""
    logits = row.repeat(calls[0][0], 1)
    counts = torch.zeros(2, dtype=torch.int64, device=row.device)
    for batch, seed in calls:
        made = sampler(logits[:batch], 1.0, 0, 1.0, seed)
        if made is NotImplemented:
            return {"offered": False}
        ids = made() if callable(made) else made
        check_tensor("the ids", ids, (batch,), ID_DTYPES, row.device)
        valid = (ids >= 0) & (ids < len(row))
        counts += torch.stack([valid & (ids != TOP_TOKEN), ~valid]).sum(dim=1)
    drawn, invalid = counts.tolist()
    return {"drawn": drawn, "ratio": drawn / expected, "invalid": invalid}
