from math import exp, inf

import pytest
import torch
from scipy import stats

import moelab
from tests.sampling.rows import BACKENDS, FAST_BACKENDS, KINDS, kept, zipf

backends = pytest.mark.parametrize("backend", BACKENDS)
fast_backends = pytest.mark.parametrize("backend", FAST_BACKENDS)
DRAWS = 200_000


def fit(ids, probs):
    """The chi-squared test's p-value. Nothing may be drawn outside the support."""
    counts = ids.cpu().bincount(minlength=len(probs))
    assert not counts[probs == 0].any()
    return stats.chisquare(counts[probs > 0], probs[probs > 0] * len(ids)).pvalue


@fast_backends
@pytest.mark.parametrize("filters", [{}, {"top_k": 9}, {"top_p": 0.9}, {"top_k": 30, "min_p": 0.02}], ids=str)
def test_draws_fit_and_a_sampler_two_per_cent_too_warm_does_not(filters, backend, device):
    row = zipf(1, 60).double()
    probs = (row / 0.8).masked_fill(~kept(row, 0.8, **filters), -inf).softmax(-1)[0]
    rows = row.float().to(device).expand(DRAWS, -1)
    assert fit(moelab.sample(rows, temperature=0.8, seed=1, backend=backend, **filters), probs) > 1e-3
    warm = probs.log().float().to(device).expand(DRAWS, -1)
    assert fit(moelab.sample(warm, temperature=1.02, seed=1, backend=backend), probs) < 1e-6


@fast_backends
@pytest.mark.parametrize("varied", ["row", "seed", "offset", "high seed bits", "nothing"])
def test_neighbouring_draws_are_independent(varied, backend, device):
    count, same = torch.arange(DRAWS, device=device), torch.full((DRAWS,), 5, device=device)
    source = {
        "row": {"seed": 5},
        "seed": {"seed": count},
        "offset": {"seed": same, "offset": count},
        "high seed bits": {"seed": count << 32},
        "nothing": {},
    }[varied]
    ids = moelab.sample(torch.zeros(1, 8, device=device).expand(DRAWS, -1), backend=backend, **source)
    assert fit(ids[::2] * 8 + ids[1::2], torch.full((64,), 1 / 64, dtype=torch.float64)) > 1e-3


@fast_backends
def test_a_million_draws_reach_a_tail_19_below_the_top(backend, device):
    """vllm #43150: about 734 of them."""
    row = torch.full((131_073,), -19.0, device=device)
    row[0] = 0
    hits = int((moelab.sample(row.expand(10**6, -1), seed=0, backend=backend) > 0).sum())
    mass = 131_072 * exp(-19)
    assert stats.binomtest(hits, 10**6, mass / (1 + mass)).pvalue > 1e-3


@pytest.mark.parametrize("V", [1, 100, 4500])
@pytest.mark.parametrize("filters", [{}, {"top_k": 50, "top_p": 0.9}], ids=str)
@backends
def test_both_backends_draw_the_same_tokens_with_their_log_probabilities(V, filters, backend, device):
    logits, options = zipf(3, V), {"temperature": 0.8, **filters}
    ids, logprobs = moelab.sample(logits.to(device), seed=9, backend=backend, return_logprobs=True, **options)
    assert ids.dtype == torch.int64 and logprobs.dtype == torch.float32
    assert torch.equal(ids.cpu(), moelab.sample(logits, seed=9, **options))
    expected = (logits.double() / 0.8).masked_fill(~kept(logits, **options), -inf).log_softmax(-1)
    torch.testing.assert_close(logprobs.cpu(), expected[range(3), ids.cpu()].float(), rtol=1e-5, atol=1e-6)


def test_only_rows_that_keep_more_than_their_head_are_read_again(device):
    """Both kinds share a batch, with an unfiltered row and a greedy one."""
    cut, head = (pytest.importorskip(f"moelab.kernels.sampling.{name}") for name in ("cut", "head"))
    logits = torch.cat([zipf(1, 9000), KINDS["flat"](1, 9000), zipf(3, 9000)]).to(device)
    temperature, top_p = torch.tensor([[0.8, 1, 1, 0, 0.5], [0.9, 0.9, 1, 0.9, 0.99]], device=device)
    scratch, stride = cut.find_cuts(logits, (temperature, 1), None, (top_p, 1), None)
    assert (scratch[head.KEPT_AT.value :: stride] > 0).tolist() == [True, False, False, False, True]
    options = {"temperature": temperature, "top_p": top_p, "seed": 4, "return_logprobs": True}
    got, want = (moelab.sample(logits, backend=backend, **options) for backend in ("triton", "reference"))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


@backends
def test_a_row_with_its_own_seed_ignores_its_position_and_its_batch(backend, device):
    logits = torch.randn(5, 2101, device=device)
    seed, offset = (torch.tensor(v, device=device) for v in ([3, 3, -8, 2**40, 0], [0, 1, 2, 3, 2**35]))
    top_k = torch.tensor([0, 0, 500, 0, 900], device=device)
    ids = moelab.sample(logits, top_k=top_k, seed=seed, offset=offset, backend=backend)
    order = torch.tensor([3, 0, 4], device=device)
    moved = moelab.sample(
        logits[order], top_k=top_k[order], seed=seed[order], offset=offset[order], backend=backend
    )
    assert torch.equal(moved, ids[order])
    for i in range(5):
        alone = {"top_k": int(top_k[i]), "seed": int(seed[i]), "offset": int(offset[i])}
        assert moelab.sample(logits[i : i + 1], backend=backend, **alone) == ids[i]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["zipf", "flat", "heavy ties"])
@pytest.mark.parametrize("V", [4096, 151936])
def test_nor_does_its_rounding_depend_on_batch_or_alignment(V, kind, device):
    logits, seed = KINDS[kind](200, V).to(device), torch.arange(200, device=device)
    shifted = torch.nn.functional.pad(logits, (1, 0))[:, 1:]
    for top_p in (1.0, 0.9):
        options = {"temperature": 0.8, "top_p": top_p, "return_logprobs": True}
        ids, logprobs = moelab.sample(logits, seed=seed, **options)
        each = options | {"top_p": torch.full((200,), top_p, device=device)}
        alone = [moelab.sample(shifted[i : i + 1], seed=i, **options) for i in range(200)]
        for other in (moelab.sample(shifted, seed=seed, **each), map(torch.cat, zip(*alone, strict=True))):
            assert all(map(torch.equal, other, (ids, logprobs)))


@backends
def test_torch_s_generator_governs_only_when_there_is_no_seed(backend, device):
    logits = torch.zeros(3, 1000, device=device)

    def twice(**options):
        torch.manual_seed(4)
        return [moelab.sample(logits, backend=backend, **options).tolist() for _ in range(2)]

    first, second = twice()
    assert first != second and twice() == [first, second]
    first, second = twice(seed=2**64 - 1)
    assert (
        first
        == second
        == moelab.sample(
            logits, seed=torch.tensor(2**64 - 1, dtype=torch.uint64, device=device), backend=backend
        ).tolist()
    )
    after = torch.rand(3, device=device)
    torch.manual_seed(4)
    assert torch.equal(after, torch.rand(3, device=device))


@pytest.mark.gpu
@backends
def test_unchecked_calls_never_wait_and_a_graph_s_replays_draw_afresh(backend, device):
    logits, step = torch.randn(16, 20_000, device=device), torch.zeros((), dtype=torch.int64, device=device)
    options = {
        "top_k": torch.full((16,), 5000, device=device),
        "top_p": 0.9,
        "check": False,
        "backend": backend,
    }

    def run():
        probs = moelab.sampling_probs(logits, **options)[:, None].expand(-1, 2, -1)
        seeded = moelab.sample(logits, seed=1, offset=step, **options)
        verified = moelab.verify_draft(seeded[:, None], None, probs, check=False, backend=backend)
        return moelab.sample(logits, **options), seeded, verified.ids

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a wait would end the capture with an error
        outputs = run()
    replays = []
    for value in (0, 0, 1):
        step.fill_(value)
        graph.replay()
        replays.append([out.tolist() for out in outputs])
    fresh, seeded, verified = zip(*replays, strict=True)
    assert fresh[0] != fresh[1] and verified[0] != verified[1] and seeded[0] == seeded[1] != seeded[2]


@pytest.mark.gpu
@pytest.mark.parametrize("B", [1, 3, 40])
@pytest.mark.parametrize("filters", [{}, {"top_k": 50}, {"top_p": 0.9}], ids=str)
def test_kernels_that_overlap_in_a_graph_see_each_step_s_own_inputs(B, filters, device):
    rows = torch.cat([zipf(24, 151936), KINDS["flat"](24, 151936)])[torch.randperm(48)].to(device)
    logits, offset = rows[:B].clone(), torch.zeros((), dtype=torch.int64, device=device)

    def decode(wait):
        offset.zero_()
        for step in range(8):
            torch.mul(rows[step : step + B], 1.5, out=logits)
            offset.add_(1)
            wait()
            for batch in (logits, logits[:1].expand(B, -1)):
                yield moelab.sample(batch, seed=1, offset=offset, check=False, **filters)
            wait()

    expected, graph = torch.stack(list(decode(torch.cuda.synchronize))), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ids = torch.stack(list(decode(lambda: None)))
    for _ in range(200):
        graph.replay()
        assert torch.equal(ids, expected)


@backends
@pytest.mark.parametrize(("V", "k"), [(200, 30), (9000, 30), (9000, 6000)])  # the last outgrows the head
def test_an_expanded_row_draws_as_its_copies_do(V, k, backend, device):
    rows = zipf(1, V).to(device).expand(3, -1)
    for top_k in (k, torch.tensor([1, k, 0], device=device)):
        options = {"top_k": top_k, "seed": 2, "backend": backend, "return_logprobs": True}
        assert all(
            map(torch.equal, moelab.sample(rows, **options), moelab.sample(rows.contiguous(), **options))
        )


@backends
def test_it_compiles_into_one_graph_for_all_values(backend, device):
    logits = zipf(2, 100).to(device)

    def step(logits, offset, share):
        options = {"temperature": share, "top_k": offset + 20, "top_p": share, "backend": backend}
        probs = moelab.sampling_probs(logits, **options)[:, None].expand(-1, 2, -1)
        ids, logprobs = moelab.sample(logits, seed=3, offset=offset, return_logprobs=True, **options)
        return probs, ids, logprobs, *moelab.verify_draft(ids[:, None], None, probs, seed=3, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if logits.is_cuda else "aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for values in ((2, 0.9), (3, 0.8), (4, 0.7), (5, 0.6)):
            assert all(map(torch.equal, compiled(logits, *values), step(logits, *values)))
    with pytest.raises(ValueError, match="row 0 has NaN"):
        compiled(logits * torch.nan, 5, 0.5)


@backends
def test_the_ops_pass_opcheck(backend, device):
    logits, kernel, one = (
        torch.randn(2, 9, device=device),
        backend == "triton",
        torch.tensor(1, device=device),
    )
    probs, ids = logits.softmax(-1)[None], one.view(1, 1)
    for op, arguments in (
        (torch.ops.moelab.sample, (logits, "temperature seed offset", [one, one, one])),
        (torch.ops.moelab.sampling_probs, (logits, "temperature top_k", [one, one])),
        (torch.ops.moelab.verify_draft, (ids, probs[:, :1], probs, one, one)),
    ):
        assert set(torch.library.opcheck(op, (*arguments, True, kernel)).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_rows_past_two_billion_logits(device):
    logits = torch.zeros(2100, 2**20, dtype=torch.bfloat16, device=device)
    tokens = torch.randint(2**20, (2100,), device=device)
    logits[range(2100), tokens] = 60
    assert torch.equal(moelab.sample(logits), tokens) and torch.equal(moelab.sample(logits, top_k=1), tokens)
