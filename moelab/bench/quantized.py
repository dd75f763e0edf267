"""Quantised experts against unquantised ones and the peers, and their dense backend against the grouped."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from moelab.bench import contenders, problems, racing
from moelab.bench.contenders import Contender
from moelab.bench.problems import Problem, Shape
from moelab.bench.racing import Entry, Setting
from moelab.bench.tables import OURS, Cell
from moelab.experts import run_experts
from moelab.quantized import Quantized, quantize
from moelab.routing import Routing

# A peer that rounds to bf16 before it quantises gets some other codes: on one token, up to 3e-2. Leaving the
# tokens unquantised gives 4.3e-2.
PEER_TOLERANCE = 3.5e-2
AMAX = (6.0, 24.0)  # the static scales of "fp8", for normal tokens and their activations


def suite(
    setting: Setting,
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    routings: Sequence[str],
    formats: Sequence[str],
    peers: Mapping[str, Contender],
) -> Iterator[Cell]:
    """Each format and each peer gets a "speedup" over the unquantised experts.

    A cell's "peers" has, for each format that has any, the fastest one and moelab's speed-up over it.
    """
    packed, ours = _Packed(), contenders.ours("auto")
    rivals = {format: [name for name in peers if peer_format(peers[name]) == format] for format in formats}
    for cell, problem in racing.grid(setting, shapes, tokens, routings):
        exact = problems.exact_output(problem)
        entrants = {OURS: Entry(ours, problem, exact, racing.TOLERANCE[setting.dtype])}
        entrants |= {format: packed.entry(ours, problem, format) for format in formats}
        for name, peer in peers.items():
            own = entrants[peer_format(peer)]
            tolerance = PEER_TOLERANCE if own.problem.down.input_format else own.tolerance
            entrants[name] = own._replace(contender=peer, tolerance=tolerance)
        entries = racing.race_each(entrants, setting.rounds)
        for name, entry in entries.items():
            if name != OURS and "us" in entry and "us" in entries[OURS]:
                entry["speedup"] = entries[OURS]["us"] / entry["us"]
        against = {
            format: racing.speedup({name: entries[name] for name in (format, *names)}, format)
            for format, names in rivals.items()
            if names
        }
        yield cell | {"contenders": entries, "peers": against}


def peer_format(peer: Contender) -> str:
    return getattr(peer, "format", "fp8_block")


def dense_suite(
    setting: Setting, shapes: Sequence[Shape], tokens: Sequence[int], formats: Sequence[str]
) -> Iterator[Cell]:
    """As `suites.dense_suite`. The floor counts the packed bytes."""
    packed = _Packed()
    for format in formats:
        for cell, problem in racing.grid(setting, shapes, tokens):
            grouped = packed.entry(contenders.ours("triton"), problem, format)
            entrants = {"grouped": grouped, "dense": grouped._replace(contender=contenders.ours("dense"))}
            matrices = grouped.problem.gate_up.nbytes + grouped.problem.down.nbytes
            cell["bytes"] = matrices * cell["touched_experts"] // cell["experts"] + 2 * problem.x.nbytes
            cell["floor_us"] = racing.floor_us(cell["bytes"], cell["flops"], setting.rates)
            cell["format"] = format
            cell["contenders"] = racing.race_each(entrants, setting.rounds)
            yield cell | racing.speedup(cell["contenders"], "grouped")


class _Packed:
    """The matrices of the shape in hand, quantised once in each format."""

    def __init__(self) -> None:
        self.source: torch.Tensor | None = None
        self.found: dict[str, list[Quantized]] = {}

    def entry(self, contender: Contender, problem: Problem, format: str) -> Entry:
        """The answer is the reference's in float64, on the same quantised matrices and tokens."""
        if problem.down is not self.source:
            self.source, self.found = problem.down, {}
        if format not in self.found:
            pairs = zip((problem.gate_up, problem.down), AMAX, strict=True)
            self.found[format] = [quantize(w, format, input_amax=amax) for w, amax in pairs]
        gate_up, down = self.found[format]
        routing = Routing(problem.ids, problem.weights)
        want = run_experts(problem.x.double(), routing, gate_up, down, backend="reference")
        tolerance = racing.TOLERANCE[torch.bfloat16 if down.input_format else problem.x.dtype]
        return Entry(contender, problem._replace(gate_up=gate_up, down=down), want, tolerance)
