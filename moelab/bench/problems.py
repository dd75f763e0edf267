"""What is timed: shapes, seeded inputs, the three routings, and the float64 answer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.checks import check_int
from moelab.host import on_host
from moelab.reference.experts import activate
from moelab.traces import example_trace


class Shape(NamedTuple):
    name: str
    hidden: int
    width: int
    experts: int
    top_k: int

    @property
    def expert_size(self) -> int:
        """Elements in one expert's gate, up and down matrices."""
        return 3 * self.hidden * self.width


class Problem(NamedTuple):
    """A contender's arguments, in order."""

    x: Tensor  # [T,H]
    gate_up: Any  # [E,2I,H], gate rows first: a Tensor, or in the quantised suites a Quantized
    down: Any  # [E,H,I]
    ids: Tensor  # [T,K] int32, distinct within a row
    weights: Tensor  # [T,K] fp32

    def copy(self) -> "Problem":
        """Each contender gets its own copy of all but the matrices, so it cannot spoil another's."""
        return self._replace(x=self.x.clone(), ids=self.ids.clone(), weights=self.weights.clone())


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("qwen3-30b", 2048, 768, 128, 8),
        Shape("olmoe", 2048, 1024, 64, 8),
        Shape("mixtral", 4096, 14336, 8, 2),
        Shape("dsv3-tp8", 7168, 256, 256, 8),
        Shape("granite", 1024, 512, 32, 8),
        Shape("gpt-oss-20b", 2880, 2880, 32, 4),
        Shape("deepseek-v2-lite", 2048, 1408, 64, 6),
        Shape("qwen3-next", 2048, 512, 512, 10),
        Shape("llama4-scout", 5120, 8192, 16, 1),
        Shape("tiny", 128, 64, 16, 4),
    )
}
ROUTINGS = ("uniform", "recorded", "skewed")


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    parts = text.split(",")
    if len(parts) != 4 or not all(part.strip().isdecimal() for part in parts):
        raise ValueError(f"a shape must be H,I,E,K or one of {', '.join(SHAPES)}, got {text!r}")
    hidden, width, experts, top_k = map(int, parts)
    for letter, size in zip("HIE", (hidden, width, experts), strict=True):
        check_int(f"{letter} in shape {text}", size)
    check_int(f"K in shape {text}", top_k, high=experts)
    return Shape(f"{hidden},{width},{experts},{top_k}", hidden, width, experts, top_k)


def make_matrices(shape: Shape, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Random `gate_up` and `down` that keep activations near unit size, drawn in place on the device."""
    generator = torch.Generator(device).manual_seed(0)
    gate_up = torch.empty(shape.experts, 2 * shape.width, shape.hidden, dtype=dtype, device=device)
    down = torch.empty(shape.experts, shape.hidden, shape.width, dtype=dtype, device=device)
    gate_up.normal_(std=shape.hidden**-0.5, generator=generator)
    down.normal_(std=shape.width**-0.5, generator=generator)
    return gate_up, down


def make_problem(shape: Shape, tokens: int, routing: str, gate_up: Tensor, down: Tensor) -> Problem:
    device = down.device
    generator = torch.Generator(device).manual_seed(tokens)
    x = torch.randn(tokens, shape.hidden, dtype=down.dtype, device=device, generator=generator)
    scores = torch.randn(tokens, shape.top_k, device=device, generator=generator)
    ids = make_ids(shape, tokens, routing).to(device, torch.int32).contiguous()
    return Problem(x, gate_up, down, ids, scores.softmax(dim=1))


@on_host
def make_ids(shape: Shape, tokens: int, routing: str) -> Tensor:
    """[T,K], drawn on the CPU so that every device sees the same routing."""
    generator = torch.Generator().manual_seed(tokens)
    if routing == "uniform":
        loads = torch.ones(shape.experts, dtype=torch.float64)
    elif routing == "skewed":
        loads = 1 / torch.arange(1, shape.experts + 1, dtype=torch.float64)
    else:
        ids, counts = recorded_layer()
        if (len(counts), ids.shape[1]) == (shape.experts, shape.top_k):
            return ids[torch.arange(tokens) % len(ids)]
        # The sorted loads as a staircase, cut into E equal steps: each quantile keeps its share of the work.
        loads = counts.sort().values.repeat_interleave(shape.experts).view(shape.experts, -1).mean(dim=1)
    loads = loads[torch.randperm(shape.experts, generator=generator)]
    return draw_ids(loads, tokens, shape.top_k, generator)


@on_host
def skewed_ids(tokens: int, *, num_experts: int, top_k: int, skew: float) -> Tensor:
    """Seeded ids [T,K]. Expert e's load goes as 1 / (e + 1)^skew, as far as once per token allows.

    A skew of 0 is the benchmarks' uniform routing, and 1 their skewed one.
    """
    check_int("num_experts", num_experts)
    check_int("top_k", top_k, high=num_experts)
    check_int("tokens", tokens, high=2**26 // num_experts)
    if not isinstance(skew, int | float) or not 0 <= skew < float("inf"):
        raise ValueError(f"skew must be a number of at least 0, got {skew!r}")
    loads = torch.arange(1, num_experts + 1, dtype=torch.float64) ** -skew
    return draw_ids(loads, tokens, top_k, torch.Generator().manual_seed(0))


def recorded_layer() -> tuple[Tensor, Tensor]:
    """Ids [T,K] and loads [E] of the example trace's layer of median imbalance."""
    trace = example_trace()
    assert trace.ids is not None
    counts = trace.counts().double()
    layer = counts.std(dim=1).argsort(stable=True)[len(counts) // 2]
    return trace.ids[:, int(layer)].long(), counts[int(layer)]


def draw_ids(loads: Tensor, tokens: int, top_k: int, generator: torch.Generator) -> Tensor:
    """K distinct experts a token, each in proportion to its load, as far as once per token allows.

    Drawing one at a time without replacement would flatten the skew. Systematic sampling keeps it: lay the
    chances end to end, in a random order, on [0,K), and take the experts under u, u + 1, ..., u + K - 1.
    """
    loads = loads + 1e-9 * loads.max()  # so that K experts can be found even if fewer have a load
    full = torch.zeros(len(loads), dtype=torch.bool)
    for _ in range(top_k + 1):
        chance = torch.where(full, 1.0, loads * (top_k - full.sum()) / loads[~full].sum())
        full |= chance >= 1
    order = torch.rand(tokens, len(loads), generator=generator).argsort(dim=1)
    points = torch.rand(tokens, 1, dtype=torch.float64, generator=generator) + torch.arange(top_k)
    found = torch.searchsorted(chance[order].cumsum(dim=1), points, right=True)
    return order.gather(1, found.clamp(max=len(loads) - 1))


def exact_output(problem: Problem) -> Tensor:
    """The answer in float64. One expert is widened at a time, since all of them may not fit."""
    x, gate_up, down, ids, weights = problem
    out = torch.zeros_like(x, dtype=torch.float64)
    for e in ids.unique().tolist():
        rows, slots = torch.where(ids == e)
        h = activate(x[rows].double() @ gate_up[e].double().T, "swiglu")
        out.index_add_(0, rows, weights[rows, slots].double()[:, None] * (h @ down[e].double().T))
    return out
