"""The `all_to_all` suite: virtual ranks against torch indexing, or real ranks against the collectives."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from moelab.bench import exchanges, timing
from moelab.bench.exchanges import Exchange, Tokens
from moelab.bench.problems import Shape
from moelab.bench.racing import TOLERANCE, Setting, describe, judge, noting_failure, speedup
from moelab.bench.tables import FP8, OURS, STAGED, Cell
from moelab.layout import split
from moelab.parallel import strategies
from moelab.parallel.all_to_all import AllToAll
from moelab.parallel.processes import Processes

FP8_TOLERANCE = 4e-2  # rounding to e4m3 gives about 2.7e-2
CALLS = 20  # in a turn on real ranks

Turn = Callable[[], dict[str, float]]


def virtual_suite(
    setting: Setting, shapes: Sequence[Shape], counts: Sequence[int], ranks: int
) -> Iterator[Cell]:
    for shape, count in itertools.product(shapes, counts):
        yield _virtual_cell(setting, shape, count, ranks)


def _virtual_cell(setting: Setting, shape: Shape, count: int, ranks: int) -> Cell:
    device, layout = setting.device, exchanges.make_layout(shape, count, ranks, setting.dtype)
    tokens = exchanges.make_tokens(shape, count, ranks, range(ranks), setting.dtype, device)
    entries: dict[str, Cell] = {name: {} for name in (OURS, "torch", STAGED, FP8)}
    turns: dict[str, Turn] = {}
    traffic: Cell = {}
    for name, entry in entries.items():
        with noting_failure(entry):
            if name == "torch":
                exchange = exchanges.torch_indexing(tokens, entry)
            else:
                all_to_all = AllToAll(layout, shape.experts, device=device)
                if name == FP8 and (reason := all_to_all._why_not_fp8()):
                    entry |= {"offered": False, "reason": reason}
                    continue
                exchange = exchanges.one_sided(tokens, all_to_all, name == STAGED, name == FP8)
            tolerance = FP8_TOLERANCE if name == FP8 else TOLERANCE[setting.dtype]
            turns[name] = _check_virtual(exchange, tokens, tolerance, entry)
            if name == OURS:
                traffic = least_bytes(tokens, _rows_sent(all_to_all))
    _take_turns(turns, entries, setting.rounds)
    for entry, phase in itertools.product((entries[OURS], entries["torch"]), ("dispatch", "combine")):
        if traffic and "us" in entry:
            rate = 1e6 * traffic[f"{phase}_bytes"] / entry[f"{phase}_us"]
            entry[f"{phase}_share"] = rate / setting.rates["bytes_per_s"]
    cell = describe(shape, count) | {"ranks": ranks, "backend": "virtual", **traffic, "contenders": entries}
    return cell | speedup(entries, OURS)


def _check_virtual(exchange: Exchange, tokens: Tokens, tolerance: float, entry: Cell) -> Turn:
    """Judge the very graphs that will be timed, and return what times them."""
    device, want = tokens.x.device, tokens.exact_output()
    exchange.compute(batches := exchange.dispatch())
    exchange.combine()
    dispatch, combine, round_trip = exchange.dispatch, exchange.combine, exchange.round_trip
    if device.type == "cuda":
        dispatch = timing.capture(dispatch)
        combine, round_trip = map(timing.capture, (combine, round_trip))

    def spoil() -> None:
        for batch in batches:
            batch.x.fill_(torch.nan)

    spoil()
    exchange.compute(dispatch())
    entry |= judge(combine(), want, tolerance)
    for _ in range(2):  # the second computes on what the first round trip sent
        exchange.compute(batches)
        spoil()
        entry |= judge(round_trip(), want, tolerance)

    def turn() -> dict[str, float]:
        there, back = timing.device_times([dispatch, combine], device)
        times = {"dispatch_us": there, "combine_us": back, "us": timing.device_time(round_trip, device)}
        if device.type == "cuda":
            times["eager_us"] = timing.wall_time(exchange.round_trip, device)
        return times

    return turn


def real_suite(
    setting: Setting, shapes: Sequence[Shape], counts: Sequence[int], peers: Processes
) -> Iterator[Cell]:
    """Every rank runs this, makes the same calls, and yields the same cells. An exception ends the job."""
    device, dtype, ranks = setting.device, setting.dtype, peers.size
    obstacle = peers.why_no_shared_memory(device)
    for shape, count in itertools.product(shapes, counts):
        tokens = exchanges.make_tokens(shape, count, ranks, peers.held, dtype, device)
        common = peers, split(shape.experts, ranks), max(counts)  # one workspace serves every count
        ours = strategies.OneSided(*common, shape.hidden, dtype, False, {"check": False})
        ways = {
            OURS: ours,
            "two_sided": strategies.TwoSided(*common),
            "allgather": strategies.AllGather(*common),
        }
        entries: dict[str, Cell] = {name: {} for name in ways}
        if obstacle:
            entries[OURS] |= {"offered": False, "reason": obstacle}
            del ways[OURS]
        turns = {
            name: _check_real(exchanges.of_strategy(tokens, way), tokens, peers, entries[name])
            for name, way in ways.items()
        }
        _take_turns(turns, entries, setting.rounds)
        cell = describe(shape, count) | {"ranks": ranks, "backend": str(torch.distributed.get_backend())}
        if ours.latest is not None:
            ours.latest.synchronize()
            cell |= least_bytes(tokens, sum(peers.roll_call(_rows_sent(ours.latest))))
        yield cell | {"contenders": entries} | speedup(entries, OURS)


def _check_real(exchange: Exchange, tokens: Tokens, peers: Processes, entry: Cell) -> Turn:
    exchange.compute(exchange.dispatch())
    verdicts = peers.roll_call(judge(exchange.combine(), tokens.exact_output(), TOLERANCE[tokens.x.dtype]))
    entry |= max(verdicts, key=lambda verdict: ("failure" in verdict, verdict["error"] or 0))

    def slowest(*runs: Callable[[], object]) -> list[float]:
        peers.roll_call()  # start together
        own = timing.wall_times(runs, tokens.x.device, CALLS)
        return [max(times) for times in zip(*peers.roll_call(own), strict=True)]

    def turn() -> dict[str, float]:
        dispatch, combine = slowest(exchange.dispatch, exchange.combine)
        return {"dispatch_us": dispatch, "combine_us": combine, "us": slowest(exchange.round_trip)[0]}

    return turn


def least_bytes(tokens: Tokens, rows_sent: int) -> Cell:
    """What any exchange must read and write, over all ranks. `rows_sent` counts tokens once a target."""
    rows, activations = sum(tokens.counts) + rows_sent, tokens.x[0].nbytes
    return {
        "rows_sent": rows_sent,
        "dispatch_bytes": rows * (activations + sum(part[0].nbytes for part in tokens.routing)),
        "combine_bytes": rows * activations,
    }


def _rows_sent(all_to_all: AllToAll) -> int:
    return sum(int(all_to_all.view(rank, "send_counters").sum()) for rank in all_to_all.held)


def _take_turns(turns: Mapping[str, Turn], entries: Mapping[str, Cell], rounds: int) -> None:
    taken: dict[str, list[dict[str, float]]] = {name: [] for name in turns if "failure" not in entries[name]}
    for name in timing.turns(list(taken), rounds):
        taken[name].append(turns[name]())
    for name, times in taken.items():
        for key in times[0]:
            each = entries[name][f"rounds_{key}"] = [round(turn[key], 2) for turn in times]
            entries[name][key] = statistics.median(each)
