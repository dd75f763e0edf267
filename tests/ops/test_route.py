"""`route` on both backends, against plain Python arithmetic and the faults that other routers have had."""

import math
import random
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

import moelab
from moelab import checks

SCORES = ["softmax", "sigmoid", "sqrt_softplus"]
# The interpreter computes with numpy, which remarks on the infinities that these tests feed it.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    return request.param


@pytest.fixture
def route(backend, device):
    """`moelab.route` on this backend and device, from lists or tensors, with the result on the CPU."""

    def run(logits, top_k, selection_bias=None, **options):
        logits = torch.as_tensor(logits, device=device)
        if selection_bias is not None:
            selection_bias = torch.as_tensor(selection_bias, device=device)
        routing = moelab.route(logits, top_k, selection_bias=selection_bias, backend=backend, **options)
        return moelab.Routing(routing.ids.cpu(), routing.weights.cpu())

    return run


def by_hand(row, top_k, score, normalize=True, selection_bias=None, groups=1, top_groups=1, scale=1.0):
    """One token, in Python floats."""
    total = sum(map(math.exp, row))
    formula = {
        "softmax": lambda z: math.exp(z) / total,
        "sigmoid": lambda z: 1 / (1 + math.exp(-z)),
        "sqrt_softplus": lambda z: math.sqrt(math.log1p(math.exp(z))),
    }[score]
    scores = [formula(z) for z in row]
    values = [s + b for s, b in zip(scores, selection_bias or [0] * len(row), strict=True)]
    size = len(row) // groups
    members = [range(start, start + size) for start in range(0, len(row), size)]
    members.sort(key=lambda group: -sum(sorted(values[e] for e in group)[-2:]))
    ids = sorted((e for group in members[:top_groups] for e in group), key=lambda e: (-values[e], -row[e]))
    ids = ids[:top_k]
    divisor = sum(scores[e] for e in ids) if normalize else 1
    return ids, [scale * scores[e] / divisor for e in ids]


def assert_by_hand(route, logits, top_k, rtol=1e-5, **options):
    ids, weights = zip(*(by_hand(row, top_k, **options) for row in logits.tolist()), strict=True)
    got = route(logits, top_k, **options)
    assert got.ids.tolist() == list(ids)
    assert_close(got.weights.double(), torch.tensor(weights, dtype=torch.float64), rtol=rtol, atol=0)
    return got


@pytest.mark.parametrize("case", range(18))
def test_random_options(route, case):
    rng = random.Random(case)
    groups, size = rng.choice([1, 1, 2, 3, 5, 8]), rng.choice([2, 3, 7, 8, 12])
    top_groups = rng.randint(1, groups)
    assert_by_hand(
        route,
        3 * torch.randn(rng.choice([1, 5, 9]), groups * size),
        rng.randint(1, min(8, top_groups * size)),
        score=SCORES[case % 3],
        normalize=bool(case // 3 % 2),
        selection_bias=(0.3 * torch.randn(groups * size)).tolist() if case >= 6 else None,
        groups=groups,
        top_groups=top_groups,
        scale=rng.choice([1.0, 2.5]),
    )


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "groups", "top_groups"),
    [
        pytest.param(3, 1, 1, 1, 1, id="one expert"),
        pytest.param(3, 11, 11, 1, 1, id="K = E"),
        pytest.param(33, 8, 2, 1, 1, id="one token past a tile"),
        pytest.param(3, 256, 8, 8, 4, id="DeepSeek-V3"),
        pytest.param(2, 1100, 6, 5, 2, id="several warps"),
        pytest.param(2, 4096, 3, 1, 1, id="the kernel's limit"),
    ],
)
def test_shapes(route, tokens, experts, top_k, groups, top_groups):
    options = dict(selection_bias=torch.randn(experts).tolist(), groups=groups, top_groups=top_groups)
    assert_by_hand(route, torch.randn(tokens, experts), top_k, score="sigmoid", **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_logits_are_scored_in_fp32(route, dtype):
    got = assert_by_hand(route, torch.randn(6, 40).to(dtype), 4, score="softmax", normalize=False)
    assert (got.ids.dtype, got.weights.dtype) == (torch.int64, torch.float32)
    assert route(torch.tensor([[nan, -inf, 1, inf]], dtype=dtype), 4).ids.tolist() == [[3, 2, 1, 0]]


@pytest.mark.parametrize("score", SCORES)
def test_float64(score):
    logits = 20 * torch.randn(6, 9, dtype=torch.float64)
    assert_by_hand(moelab.route, logits, 9, rtol=1e-12, score=score)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_no_tokens(route, batch_invariant):
    got = route(torch.empty(0, 8), 3, [0.0] * 8, groups=2, top_groups=1, batch_invariant=batch_invariant)
    assert got.ids.shape == got.weights.shape == (0, 3)


def test_strides(route, device):
    wide, bias = torch.randn(5, 12, device=device), torch.randn(12, device=device)
    for logits in (wide[:, :6], wide[:, 1::2], wide[:, :6].T.contiguous().T, wide[:1, :6].expand(5, 6)):
        got, packed = route(logits, 3, bias[::2]), route(logits.contiguous(), 3, bias[::2].clone())
        assert_close(got, packed, rtol=1e-6, atol=0)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("bias", [None, [0.0] * 4])
class TestOrder:
    def test_ties_go_to_the_lower_id(self, route, score, bias):
        logits = [[1.0, 3, 3, 3], [-0.0, 0.0, -0.0, 0.0], [-1, 0.0, -0.0, 0.0], [-inf, -inf, -inf, -inf]]
        assert route(logits, 2, bias, score=score).ids.tolist() == [[1, 2], [0, 1], [1, 2], [0, 1]]

    def test_saturated_scores_rank_by_logit(self, route, score, bias):
        logits = [[30.0, 50, 40, 500], [-400, -300, -500, 0]]
        assert route(logits, 3, bias, score=score).ids.tolist() == [[3, 1, 2], [3, 1, 0]]

    @pytest.mark.parametrize("normalize", [False, True])
    def test_nan_ranks_last_and_weighs_nothing(self, route, score, bias, normalize):
        logits = torch.tensor([[nan] * 4, [nan, 2, 1, 0], [-nan, -inf, 1, nan], [0, 1, 2, 3]])
        got = route(logits, 3, bias, score=score, normalize=normalize)
        assert got.ids.tolist() == [[0, 1, 2], [1, 2, 3], [2, 1, 0], [3, 2, 1]]
        expected = [[0.0] * 3] + [
            by_hand(row, 3, score, normalize)[1] for row in ([2, 1, 0], [1, -inf, -inf], [0, 1, 2, 3])
        ]
        assert_close(got.weights, torch.tensor(expected))


@pytest.mark.parametrize("score", SCORES)
def test_infinite_logits(route, score):
    got = route([[inf, -inf, inf, -inf], [-inf] * 4], 3, score=score)
    assert got.ids.tolist() == [[0, 2, 1], [0, 1, 2]]
    assert_close(got.weights, torch.tensor([[0.5, 0.5, 0], [0, 0, 0]]))


@pytest.mark.parametrize("score", SCORES)
def test_renormalising_is_exact_where_scores_underflow(route, score):
    assert_close(route([[-120.0] * 6], 4, score=score).weights, torch.full((1, 4), 0.25))
    levels = torch.tensor([-600.0, -120, -88, -40, -17, -5, 0, 17, 40, 90])
    assert_by_hand(route, levels[:, None] + torch.tensor([0.5, -0.5, 1.5, -2]), 4, score=score)


def test_dropped_groups_lose_to_negative_scores_and_to_nan(route):
    options = dict(score="sigmoid", groups=2, top_groups=1)
    assert route([[0.0] * 4], 2, [-0.6, -0.7, -0.9, -1.0], **options).ids.tolist() == [[0, 1]]
    assert route([[0, 0, 0, nan, 2, 3]], 3, **options).ids.tolist() == [[5, 4, 3]]
    assert route([[nan] * 6], 3, **options).ids.tolist() == [[0, 1, 2]]


def test_a_group_is_worth_its_two_best(route):
    logits = [
        [9.0, -9, -9, 1, 1, -9],  # the best expert is in the worse group, and the other's two best tie
        [1, 0, 0, 1, 0, 0],  # equal groups
        [-300, -301, -400, -201, -200, -400],  # both sums underflow to 0
    ]
    assert route(logits, 2, score="sigmoid", groups=2, top_groups=1).ids.tolist() == [[3, 4], [0, 1], [4, 3]]


def test_bias_keeps_its_precision_and_only_selects(route):
    got = route(torch.zeros(1, 2, dtype=torch.bfloat16), 1, [7.00, 7.01], score="sigmoid", normalize=False)
    assert (got.ids.item(), got.weights.item()) == (1, 0.5)


def test_a_bias_that_is_not_finite(route):
    got = route([[0.0] * 4], 4, [nan, -inf, 0, inf])
    assert got.ids.tolist() == [[3, 2, 1, 0]]
    assert_close(got.weights, torch.full((1, 4), 0.25))


@pytest.mark.parametrize("score", SCORES)
def test_special_values_give_the_same_answer_on_both_backends(device, score):
    pytest.importorskip("triton")
    pool = torch.tensor([nan, inf, -inf, 0.0, -0.0, 0.7, -1.9, 300, -300], device=device)
    logits = pool[torch.randint(len(pool), (48, 9))]
    for options in ({}, dict(groups=3, top_groups=2), dict(selection_bias=torch.zeros(9, device=device))):
        got = moelab.route(logits, 5, score=score, backend="triton", **options)
        assert_close(got, moelab.route(logits, 5, score=score, backend="reference", **options))
        assert all(len(set(row)) == 5 for row in got.ids.tolist())


@pytest.mark.parametrize("score", SCORES)
def test_batch_invariant(route, score):
    logits = torch.randn(19, 7)
    together = route(logits, 3, score=score, batch_invariant=True)
    for t in (0, 9, 18):
        alone = route(logits[t : t + 1], 3, score=score, batch_invariant=True)
        assert torch.equal(alone.weights[0], together.weights[t])


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_gradients(route, score, normalize):
    options = dict(score=score, normalize=normalize, scale=2.0)
    exact = torch.randn(3, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: moelab.route(z, 3, **options).weights, exact, fast_mode=True)

    logits, grad = exact.detach().float().requires_grad_(), torch.randn(3, 3)
    weights = route(logits, 3, **options).weights
    assert torch.equal(weights, route(logits.detach(), 3, **options).weights)
    weights.backward(grad)
    moelab.route(exact, 3, **options).weights.backward(grad.double())
    assert_close(logits.grad, exact.grad.float())

    hard = torch.tensor([[nan, 1, 0, -inf], [-inf] * 4, [-200, -201, -300, 200]], requires_grad=True)
    route(hard, 3, **options).weights.backward(grad)
    assert hard.grad.isfinite().all()


def test_compiles_once_for_any_number_of_tokens(backend, device):
    bias = torch.randn(8, device=device)

    def run(logits):
        return moelab.route(
            logits, 2, selection_bias=bias, groups=2, top_groups=1, scale=2.5, backend=backend
        )

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.randn(5, 8, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        logits = torch.randn(11, 8, device=device)
        assert_close(compiled(logits), run(logits), rtol=0, atol=0)


def test_opcheck(backend, device):
    logits = torch.randn(8, 5, device=device, dtype=torch.float16).T
    arguments = (logits, None, 2, "softmax", True, 1, 1, 1.0, backend == "triton", False)
    assert set(torch.library.opcheck(torch.ops.moelab.route, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(logits=[[1.0]]), TypeError, "logits must be a torch.Tensor"),
        (dict(logits=torch.zeros(4)), ValueError, r"logits must have shape \[T, E\]"),
        (dict(logits=torch.zeros(1, 4).long()), TypeError, "logits must have dtype"),
        (dict(top_k=0), ValueError, "top_k must be between 1 and 4"),
        (dict(top_k=5), ValueError, "top_k must be between 1 and 4"),
        (dict(top_k=2.0), TypeError, "top_k must be an integer"),
        (dict(score="tanh"), ValueError, "score must be one of"),
        (dict(normalize="no"), TypeError, "normalize must be True or False"),
        (dict(scale=nan), ValueError, "scale must be finite"),
        (dict(scale="2"), TypeError, "scale must be a number"),
        (dict(selection_bias=torch.zeros(3)), ValueError, r"selection_bias must have shape \[4\]"),
        (dict(selection_bias=torch.zeros(4, device="meta")), ValueError, "selection_bias must be on cpu"),
        (dict(groups=3), ValueError, "groups must split the 4 experts evenly"),
        (dict(groups=4, top_groups=2, selection_bias=torch.zeros(4)), ValueError, "at least 2 in each group"),
        (dict(groups=2, top_groups=3), ValueError, "top_groups must be between 1 and 2"),
        (dict(groups=2, top_groups=1, top_k=3), ValueError, "top_k must be at most the 2 experts"),
        (dict(backend="dense"), ValueError, "backend must be one of"),
        (dict(backend="triton", logits=torch.zeros(1, 4).double()), ValueError, "float64"),
        (dict(backend="triton", logits=torch.zeros(1, 4097)), ValueError, "at most 4096 experts"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        moelab.route(**(dict(logits=torch.zeros(1, 4), top_k=2) | options))


def test_the_kernel_on_a_cpu_asks_for_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(checks, "interpreting", lambda: False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        moelab.route(torch.zeros(1, 4), 2, backend="triton")


@pytest.mark.gpu
def test_auto_uses_the_reference_past_the_kernels_limit():
    logits = torch.randn(3, 5000, device="cuda")
    with pytest.warns(UserWarning, match="at most 4096 experts"):
        assert torch.equal(moelab.route(logits, 2).ids, logits.topk(2).indices)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_int32(transposed):
    tokens, experts = 2**23 + 2**16, 256
    logits = torch.zeros(tokens * experts, device="cuda", dtype=torch.bfloat16)
    logits = logits.view(experts, tokens).T if transposed else logits.view(tokens, experts)
    logits[-1, 255], logits[-1, 7] = 2, 1
    assert moelab.route(logits, 2, backend="triton").ids[-2:].tolist() == [[0, 1], [255, 7]]
