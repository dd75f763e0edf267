import pytest
import torch

from moelab import Routing
from moelab.bench import timing
from moelab.bench.indexing import Indexing
from moelab.parallel import AllToAll, WorkspaceLayout

FORMS = [("dispatch_by_scatter", "combine_by_bag"), ("dispatch_by_gather", "combine_by_gather")]


@pytest.mark.parametrize(("dispatch", "combine"), FORMS)
@pytest.mark.parametrize(
    ("ranks", "tokens", "hidden", "experts", "top_k", "dtype"),
    [
        (4, 9, 16, 16, 4, torch.float32),  # rows of whole 16-byte words
        (3, 5, 7, 7, 5, torch.bfloat16),  # uneven experts, and rows of 14 bytes
        (6, 4, 6, 6, 2, torch.float16),  # more ranks than choices
        (1, 1, 2, 2, 1, torch.float32),
    ],
)
def test_the_baseline_is_the_same_exchange(
    dispatch, combine, ranks, tokens, hidden, experts, top_k, dtype, device
):
    if combine == "combine_by_bag" and device.type == "cpu":
        dtype = torch.float32  # the suite uses it for nothing else there
    count = ranks * tokens
    x = torch.empty(count, hidden, dtype=dtype, device=device)
    routing = Routing(x.new_empty(count, top_k, dtype=torch.int32), torch.rand(count, top_k, device=device))
    layout = WorkspaceLayout(ranks=ranks, max_tokens=tokens, hidden=hidden, top_k=top_k, dtype=dtype)
    ours, baseline = AllToAll(layout, experts, device=device), Indexing(x, routing, ranks, experts)
    for _ in range(2):  # the second step finds the first's bytes in the buffers
        x.normal_()
        routing.ids.copy_(torch.rand(count, experts).argsort(dim=1)[:, :top_k])
        for want, got in zip(
            ours.dispatch(x, routing, [tokens] * ranks), getattr(baseline, dispatch)(), strict=True
        ):
            taken = want.routing.ids[:, 0] >= 0
            assert torch.equal(got.routing.ids, want.routing.ids)
            assert torch.equal(got.routing.weights[taken], want.routing.weights[taken])
            assert torch.equal(got.x[taken], want.x[taken])
            # Whole numbers whose sums are exact in fp32, in any order, and not in the 16-bit types.
            partial = torch.randint(-4000, 4000, want.out.shape, device=device).where(
                taken[:, None], torch.nan
            )
            want.out.copy_(partial)
            got.out.copy_(partial)
        assert torch.equal(getattr(baseline, combine)(), ours.combine())


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 8])
def test_the_baseline_never_waits_for_the_host(ranks):
    ids = torch.rand(4 * ranks, 16, device="cuda").argsort(dim=1)[:, :4].int().contiguous()
    x = torch.randn(4 * ranks, 64, dtype=torch.bfloat16, device="cuda")
    baseline = Indexing(x, Routing(ids, torch.rand(ids.shape, device="cuda")), ranks, 16)
    for forms in FORMS:
        assert not any(timing.waits_for_host(getattr(baseline, form)) for form in forms)
