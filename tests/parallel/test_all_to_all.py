"""The protocol on virtual ranks: the reference against arithmetic, and the kernels against its bytes."""

import copy
import time
import warnings

import pytest
import torch

from moelab import Routing
from moelab.parallel import AllToAll, all_to_all
from tests.parallel.exchanges import assert_right, draw, make, round_trip

both = pytest.mark.parametrize("backend", ["reference", "triton"])


def alone(exchange, rank):
    """What a process that holds only `rank` would have."""
    own = copy.copy(exchange)
    own.held, own.experts, own._placed = range(rank, rank + 1), [exchange.experts[rank]], {}
    own._missing, own._last_combine = exchange._missing.clone(), exchange._last_combine.clone()
    return own


@both
def test_a_case_to_check_by_hand(device, backend):
    exchange = make(device, backend, ranks=2, tokens=3, hidden=1, top_k=2, experts=4)
    x = torch.tensor([[10.0], [20.0], [30.0]], device=device)
    ids = torch.tensor([[2, 3], [0, 2], [1, 9]], device=device)
    first, second = exchange.dispatch(x, Routing(ids, torch.ones(3, 2, device=device)), [2, 1])

    def seen(rank, name):
        return exchange.view(rank, name).tolist()

    assert seen(0, "topk_target_ranks")[:2] == [[1, -1], [0, 1]]
    assert seen(0, "topk_send_indices")[:2] == [[0, -1], [0, 1]]
    assert [seen(r, "send_counters") for r in range(2)] == [[1, 2], [1, 0]]
    assert [seen(r, "recv_counters") for r in range(2)] == [[1, 1], [2, 0]]
    assert [seen(r, "local_token_counter") for r in range(2)] == [2, 1]
    assert first.routing.ids.tolist() == [[0, 2], [-1, -1], [1, -1], [-1, -1]]
    assert first.x.nan_to_num(-1).flatten().tolist() == [20, -1, 30, -1]
    assert second.x.nan_to_num(-1).flatten().tolist() == [10, 20, -1, -1]
    assert (seen(1, "epoch"), seen(1, "dispatch_flags"), seen(1, "combine_flags")) == (1, [1, 1], [0, 0])
    assert exchange.combine([first.x, 2 * second.x]).flatten().tolist() == [20, 60, 30]
    assert (seen(1, "epoch"), seen(1, "dispatch_flags"), seen(1, "combine_flags")) == (2, [1, 1], [2, 2])


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(
    ("sizes", "steps"),
    [
        ({}, [(5, 0, 2), (0, 0, 0), (1, 1, 1), (2, 4, 5)]),  # uneven experts; steps shrink, vanish and grow
        ({"ranks": 1, "top_k": 1, "hidden": 1, "experts": 1}, [(3,)]),
        ({"ranks": 2, "top_k": 22, "hidden": 1100, "experts": 40, "dtype": torch.float16}, [(2, 1)]),  # tiles
        ({"ranks": 5, "top_k": 6, "hidden": 33, "experts": 5, "dtype": torch.float16}, [(1, 2, 0, 1, 1)]),
        pytest.param(
            {"ranks": 8, "tokens": 2100, "top_k": 8, "hidden": 7168, "experts": 256, "dtype": torch.bfloat16},
            [(2100, 1, 0, 1025, 128, 129, 7, 2048), (128,) * 8],
            marks=pytest.mark.gpu,
        ),
        pytest.param(
            {"ranks": 64, "top_k": 10, "hidden": 2880, "experts": 200, "dtype": torch.bfloat16},
            [tuple(rank % 6 for rank in range(64))],
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_the_kernels_leave_the_reference_s_bytes(device, backend, sizes, steps):
    twins = make(device, "reference", **sizes), make(device, backend, **sizes)
    for number, counts in enumerate(steps):
        x, routing = draw(twins[0], sum(counts), number)
        scales = torch.rand(len(x), 3, device=device).half() if number % 2 == 0 else None
        want, got = (round_trip(e, x, routing, counts, number % 2 == 1, scales=scales) for e in twins)
        assert_right(want, twins[0], x, routing)
        assert torch.equal(got, want)
        assert all(map(torch.equal, twins[0].workspaces, twins[1].workspaces))


@both
def test_slots_run_on_across_chunks_of_tokens(device, backend):
    exchange = make(device, backend, ranks=2, tokens=300, hidden=1, top_k=17, experts=200)
    ids = torch.randint(-2000, 200, (300, 17), device=device)
    exchange.watch = lambda phase: 1 / 0  # the other phases would take the interpreter too long
    with pytest.raises(ZeroDivisionError):
        exchange.dispatch(torch.ones(300, 1, device=device), Routing(ids, ids.float()), [300, 0])
    targets, slots = exchange.view(0, "topk_target_ranks"), exchange.view(0, "topk_send_indices")
    for target in range(2):
        tokens = (ids // 100 == target).any(dim=1)
        assert torch.equal((targets == target).sum(dim=1), tokens.long())
        assert slots[targets == target].tolist() == list(range(int(tokens.sum())))


def test_64_ranks(device):
    exchange, counts = make(device, "auto", ranks=64, tokens=2, top_k=8, experts=100), [2, 0, 1, 2] * 16
    x, routing = draw(exchange, sum(counts))
    assert_right(round_trip(exchange, x, routing, counts), exchange, x, routing)


@both
def test_the_sum_is_a_pairwise_tree_in_fp32(device, backend):
    exchange = make(device, backend, ranks=4, tokens=1, hidden=2, top_k=4, experts=4, dtype=torch.float16)
    ids = torch.tensor([[0, 1, 2, 3]], device=device)
    x = torch.ones(1, 2, dtype=torch.float16, device=device)
    terms = [[2**15, 2048], [2**-14, 1], [-(2**15), 1], [2**-14, 0]]
    for batch, term in zip(exchange.dispatch(x, Routing(ids, ids.float()), [1, 0, 0, 0]), terms, strict=True):
        batch.out[0] = torch.tensor(term)
    # Left to right would give 2^-14 in the first column, and fp16 sums 2048 in the second.
    assert exchange.combine().tolist() == [[0, 2050]]


@both
def test_packed_payloads_and_any_strides_or_integer_type(device, backend):
    exchange = make(device, backend, ranks=2, top_k=2, experts=4)
    packed = torch.randint(0, 256, (13, 3), dtype=torch.uint8, device=device).T
    scales = torch.randn(3, 9, device=device).to(torch.float8_e4m3fn)[:, 1:6]
    weights = torch.rand(3, 4, device=device).double()[:, ::2]
    for dtype, nothing in ((torch.uint8, 255), (torch.int64, 2**32)):  # 2^32 would wrap to expert 0
        ids = torch.tensor([[3, nothing, 0], [nothing, 2, 0], [2, 3, 0]], dtype=dtype, device=device)[:, :2]
        first, second = exchange.dispatch(packed, Routing(ids, weights), [3, 0], scales=scales)
        assert torch.equal(second.x[:3], packed) and torch.equal(second.scales[:3].float(), scales.float())
        assert second.routing.ids[:3].tolist() == [[3, -1], [-1, 2], [2, 3]]
        assert torch.equal(second.routing.weights[:3], weights.float()) and (first.routing.ids == -1).all()
        exchange.combine()


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp8_combine_rounds_and_saturates_every_value_as_torch_does(device, backend, in_place, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(4, 2**14)
    exchange = make(device, backend, ranks=2, tokens=2, hidden=2**14, top_k=2, experts=2, dtype=dtype)
    ids = torch.tensor([[0, 1]] * 4, device=device)
    arrived = exchange.dispatch(x, Routing(ids, ids.float()), [2, 2])
    y = exchange.combine([batch.out.copy_(batch.x) if in_place else batch.x for batch in arrived], fp8=True)
    want = 2 * x.float().clamp(-448, 448).to(torch.float8_e4m3fn).to(dtype)
    torch.testing.assert_close(y, want, rtol=0, atol=0, equal_nan=True)
    assert y.nan_to_num(0).max() == 896


@both
@pytest.mark.parametrize("epoch", [2**31 - 2, -2])
def test_the_epoch_wraps_round(device, backend, epoch):
    exchange = make(device, backend, ranks=2, timeout=0.05)
    for rank in range(2):
        for name in ("epoch", "dispatch_flags", "combine_flags"):
            exchange.view(rank, name).fill_(epoch)
    x, routing = draw(exchange, 2)
    assert_right(round_trip(exchange, x, routing, [1, 1]), exchange, x, routing)
    with pytest.raises(RuntimeError, match="from rank 1 "):  # an old flag does not pass for a new one
        alone(exchange, 0).dispatch(x, routing, [2, 0])


@both
def test_a_missing_peer_is_named_and_never_waited_for_again(device, backend):
    exchange = alone(make(device, backend, ranks=64, experts=64, tokens=1, timeout=0.2), 1)
    exchange.view(1, "dispatch_flags").fill_(1)[[0, 63]] = 0
    x, routing = draw(exchange, 1)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"from rank 0 and rank 63 within"):
            exchange.dispatch(x, routing, [0, 1] + [0] * 62)
        exchange.timeout = 3600
    assert exchange.view(5, "dispatch_flags")[1] == 1


@both
def test_without_checks_a_missing_peer_gives_nan_and_then_the_error(device, backend):
    exchange = alone(make(device, backend, ranks=2, timeout=0.2, check=False), 0)
    exchange.view(0, "dispatch_flags")[1] = 1
    x, routing = draw(exchange, 2)
    exchange.dispatch(x, routing, [2, 2])[0].out.zero_()
    exchange.synchronize()
    start = time.monotonic()
    assert exchange.combine().isnan().all() and time.monotonic() - start >= 0.2
    with pytest.raises(RuntimeError, match="from rank 1 within"):
        exchange.synchronize()


@both
def test_a_larger_step_leaves_alone_what_a_slow_peer_has_yet_to_pull(device, backend):
    exchange = make(device, backend, ranks=2, hidden=64, timeout=0.05)
    x, routing = draw(exchange, 5)
    routing.ids.fill_(6)
    fast = alone(exchange, 0)
    fast.view(0, "dispatch_flags")[1], fast.view(0, "combine_flags")[1] = 1, 2
    round_trip(fast, x[:1], Routing(*(part[:1] for part in routing)), [1, 1])
    outbox = fast.view(1, "combine").fill_(7)
    with pytest.raises(RuntimeError, match="rank 1"):
        fast.dispatch(x, routing, [5, 0])
    assert (outbox == 7).all()
    inbox = fast.regions["activations"]
    assert 0 < outbox.data_ptr() - fast.workspaces[1].data_ptr() < inbox.offset + inbox.nbytes // 2


@both
@pytest.mark.parametrize("theirs", [[2, 2], [3, 3]])
def test_a_peer_that_counts_the_tokens_otherwise_is_named(device, backend, theirs):
    exchange = make(device, backend, ranks=2, timeout=0.05)
    first, second = alone(exchange, 0), alone(exchange, 1)
    exchange.view(1, "dispatch_flags")[0] = 1  # so that the two can take turns
    second.dispatch(*draw(exchange, theirs[1]), theirs)
    if theirs == [2, 2]:
        assert (first.dispatch(*draw(exchange, 2), [2, 2])[0].routing.ids != -1).any()
    else:
        with pytest.raises(RuntimeError, match=r"rank 1 .* tokens_per_rank"):
            first.dispatch(*draw(exchange, 2), [2, 2])


def test_mistakes_raise_before_anything_is_sent(device):
    exchange = make(device, "auto", ranks=2, tokens=64)
    x, routing = draw(exchange, 65)
    before = torch.stack(exchange.workspaces)
    for error, message, call in [
        (ValueError, "rank 1 has 65 tokens.* 64", lambda: exchange.dispatch(x, routing, [0, 65])),
        (RuntimeError, "combine must follow a dispatch", exchange.combine),
        (ValueError, "x has 65 tokens.* 64", lambda: exchange.dispatch(x, routing, [0, 64])),
        (ValueError, r"x must have shape \[65, 24\]", lambda: exchange.dispatch(x[:, :9], routing, [1, 64])),
        (ValueError, "list of 2 integers", lambda: exchange.dispatch(x, routing, [65])),
        (ValueError, "extra_bytes", lambda: exchange.dispatch(x, routing, [1, 64], scales=x.repeat(1, 9))),
        (
            ValueError,
            "routing.ids",
            lambda: exchange.dispatch(x, Routing(*(p[:, :2] for p in routing)), [1, 64]),
        ),
        (ValueError, "num_experts must be between 2", lambda: AllToAll(exchange.layout, 1)),
        (ValueError, "timeout", lambda: AllToAll(exchange.layout, 2, timeout=float("inf"))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert torch.equal(torch.stack(exchange.workspaces), before)
    arrived = exchange.dispatch(x, routing, [1, 64])
    before = torch.stack(exchange.workspaces)
    with pytest.raises(RuntimeError, match="dispatch must not follow dispatch"):
        exchange.dispatch(x, routing, [1, 64])
    with pytest.raises(ValueError, match=r"partials must have shape \[128, 24\]"):
        exchange.combine([arrived[0].x, x])
    assert torch.equal(torch.stack(exchange.workspaces), before)
    assert exchange.combine([batch.x for batch in arrived]).isfinite().all()


def test_a_workspace_beyond_the_memory_is_refused(device):
    with pytest.raises(ValueError, match="GiB"):
        make(device, "auto", ranks=64, tokens=2**16, hidden=7168, experts=64)


@pytest.mark.parametrize("backend", ["triton"])
def test_what_the_interpreter_gets_wrong_is_refused(device, backend):
    if device.type == "cuda":
        pytest.skip("the kernels are compiled here")
    with pytest.raises(ValueError, match="bf16"):
        make(device, backend, dtype=torch.bfloat16)
    exchange = make(device, backend, ranks=1)
    with pytest.raises(ValueError, match="fp8"):
        round_trip(exchange, *draw(exchange, 1), [1], fp8=True)


def test_tensorrt_llm_s_schedule_switch_warns_once(monkeypatch):
    all_to_all._warn_of_block_policy.cache_clear()
    monkeypatch.setenv("TLLM_MOE_A2A_ONE_BLOCK_PER_TOKEN", "0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make("cpu", "reference"), make("cpu", "reference")
    assert len(caught) == 1 and "has no effect" in str(caught[0].message)
