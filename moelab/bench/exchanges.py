"""Who is timed in the `all_to_all` suite, on what, and how the answer is checked."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.bench import problems, timing
from moelab.bench.indexing import Indexing
from moelab.bench.problems import Shape
from moelab.bench.tables import Cell
from moelab.experts.scheduler import Batch
from moelab.layout import WorkspaceLayout, split
from moelab.parallel.all_to_all import AllToAll
from moelab.parallel.strategies import Strategy
from moelab.routing import Routing


class Tokens(NamedTuple):
    """The held ranks' tokens, one rank after another."""

    x: Tensor
    routing: Routing
    counts: list[int]  # every rank's
    experts: list[range]  # every rank's
    held: range

    def exact_output(self) -> Tensor:
        gains = _gains(self.routing.ids, self.routing.weights.double(), self.experts[-1].stop)
        return self.x * gains.sum(dim=1, keepdim=True)

    def run_experts(self, batches: Sequence[Batch], local_ids: bool) -> list[Tensor]:
        """Stands in for the experts, and is never timed. Its result depends on every payload that came."""
        partials = []
        for rank, batch in zip(self.held, batches, strict=True):
            own = self.experts[rank]
            ids = batch.routing.ids + own.start * local_ids
            gains = _gains(ids, batch.routing.weights, self.experts[-1].stop)
            gain = gains.where((ids >= own.start) & (ids < own.stop), 0).sum(dim=1, keepdim=True)
            out = torch.empty_like(batch.x) if batch.out is None else batch.out
            partials.append(torch.mul(batch.x, gain, out=out))
        return partials


class Exchange(NamedTuple):
    """`dispatch` and `combine` alternate. `compute` leaves the experts' result where `combine` looks."""

    dispatch: Callable[[], list[Batch]]
    compute: Callable[[list[Batch]], object]
    combine: Callable[[], Tensor]

    def round_trip(self) -> Tensor:
        self.dispatch()
        return self.combine()


def make_tokens(
    shape: Shape, tokens: int, ranks: int, held: range, dtype: torch.dtype, device: torch.device
) -> Tokens:
    ids = problems.make_ids(shape, ranks * tokens, "uniform")[held.start * tokens : held.stop * tokens]
    generator = torch.Generator(device).manual_seed(held.start)
    x = torch.randn(len(ids), shape.hidden, dtype=dtype, device=device, generator=generator)
    weights = torch.randn(ids.shape, device=device, generator=generator).softmax(dim=1)
    routing = Routing(ids.to(device, torch.int32).contiguous(), weights)
    return Tokens(x, routing, [tokens] * ranks, split(shape.experts, ranks), held)


def make_layout(shape: Shape, tokens: int, ranks: int, dtype: torch.dtype) -> WorkspaceLayout:
    return WorkspaceLayout(
        ranks=ranks, max_tokens=tokens, hidden=shape.hidden, top_k=shape.top_k, dtype=dtype
    )


def one_sided(tokens: Tokens, all_to_all: AllToAll, staged: bool = False, fp8: bool = False) -> Exchange:
    partials: list[Tensor] = []

    def compute(batches: list[Batch]) -> None:
        outs = tokens.run_experts(batches, local_ids=False)
        if staged:
            partials[:] = partials or map(torch.empty_like, outs)  # a graph keeps their addresses
            for partial, out in zip(partials, outs, strict=True):
                partial.copy_(out)
                out.fill_(torch.nan)

    return Exchange(
        functools.partial(all_to_all.dispatch, tokens.x, tokens.routing, tokens.counts),
        compute,
        lambda: all_to_all.combine(partials if staged else None, fp8=fp8),
    )


def torch_indexing(tokens: Tokens, entry: Cell) -> Exchange:
    """The baseline, in the faster form of each direction. `entry` is told the time of every form."""
    device, times = tokens.x.device, entry.setdefault("forms_us", {})
    baseline = Indexing(tokens.x, tokens.routing, len(tokens.counts), tokens.experts[-1].stop)

    def fastest(*forms: Callable[[], Any]) -> Callable[[], Any]:
        for form in forms:
            form()
            run = timing.capture(form) if device.type == "cuda" else form
            times[form.__name__] = round(timing.device_time(run, device), 2)
        return min(forms, key=lambda form: times[form.__name__])

    compute = functools.partial(tokens.run_experts, local_ids=False)
    dispatch = fastest(baseline.dispatch_by_scatter, baseline.dispatch_by_gather)
    compute(dispatch())
    bag = [baseline.combine_by_bag] if device.type == "cuda" or tokens.x.itemsize == 4 else []
    return Exchange(dispatch, compute, fastest(*bag, baseline.combine_by_gather))


def of_strategy(tokens: Tokens, strategy: Strategy) -> Exchange:
    """What a sharded layer does around its experts, on one real rank."""
    latest: dict[str, Any] = {}

    def dispatch() -> list[Batch]:
        batches, latest["combine"] = strategy.dispatch([Batch(tokens.x, None, tokens.routing)], tokens.counts)
        return batches

    def compute(batches: list[Batch]) -> None:
        latest["partials"] = tokens.run_experts(batches, local_ids=True)

    return Exchange(dispatch, compute, lambda: latest["combine"](latest["partials"])[0])


def _gains(ids: Tensor, weights: Tensor, num_experts: int) -> Tensor:
    """Expert e multiplies its input by 1 + e/E."""
    return weights * (1 + ids.to(weights.dtype) / num_experts)
