"""Steps of the all-to-all whose right result can be had without it."""

import torch

from moelab import Routing
from moelab.parallel import AllToAll, WorkspaceLayout


def make(device, backend, ranks=3, tokens=5, hidden=24, top_k=3, experts=7, dtype=torch.float32, **options):
    """Everything but the epoch and the flags starts as ones in every bit: NaN, or -1."""
    layout = WorkspaceLayout(
        ranks=ranks, max_tokens=tokens, hidden=hidden, top_k=top_k, dtype=dtype, extra_bytes=160
    )
    exchange = AllToAll(layout, experts, device=device, backend=backend, **options)
    for rank in exchange.held:
        exchange.workspaces[rank][exchange.regions["topk_target_ranks"].offset :] = 255
    return exchange


def draw(exchange, count, seed=0):
    """Ids repeat, and some mean "no expert"."""
    layout, generator = exchange.layout, torch.Generator().manual_seed(seed)
    x = torch.randn(count, layout.hidden, generator=generator).to(exchange.device, layout.dtype)
    ids = torch.randint(-1, exchange.num_experts + 1, (count, layout.top_k), generator=generator)
    weights = torch.rand(ids.shape, generator=generator)
    return x, Routing(ids.to(exchange.device), weights.to(exchange.device))


def scale(x, routing, experts):
    """Expert e multiplies by e + 1. A slot with none of `experts` gives NaN, which nobody may read."""
    ids, weights = routing
    here = (ids >= experts.start) & (ids < experts.stop)
    factor = torch.where(here, weights * (ids + 1), 0).double().sum(dim=1, keepdim=True)
    return torch.where(here.any(dim=1, keepdim=True), factor * x, torch.nan).to(x.dtype)


def expected(exchange, x, routing):
    return scale(x.double(), routing, range(exchange.num_experts)).nan_to_num(0)


def round_trip(exchange, x, routing, counts, in_place=True, fp8=False, scales=None):
    arrived = exchange.dispatch(x, routing, counts, scales=scales)
    partials = [scale(b.x, b.routing, own) for own, b in zip(exchange.experts, arrived, strict=True)]
    if in_place:
        partials = [batch.out.copy_(partial) for batch, partial in zip(arrived, partials, strict=True)]
    return exchange.combine(partials, fp8=fp8)


def assert_right(y, exchange, x, routing):
    """Each partial result is rounded once and so is their sum, and all have one sign."""
    rounding = 2 * max(torch.finfo(y.dtype).eps, torch.finfo(torch.float32).eps)
    torch.testing.assert_close(y.double(), expected(exchange, x, routing), rtol=rounding, atol=2e-7)
