"""`route` on both backends, against plain Python arithmetic and beyond the cases of `moelab.testing`."""

import math
import random
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

import moelab
from moelab import checks
from moelab.testing.routing_cases import LEVELS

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
        pytest.param(3, 256, 8, 8, 4, id="DeepSeek-V3"),
        pytest.param(2, 1100, 6, 5, 2, id="several warps"),
        pytest.param(2, 4096, 3, 1, 1, id="the kernel's limit"),
    ],
)
def test_shapes(route, tokens, experts, top_k, groups, top_groups):
    options = dict(selection_bias=torch.randn(experts).tolist(), groups=groups, top_groups=top_groups)
    assert_by_hand(route, torch.randn(tokens, experts), top_k, score="sigmoid", **options)


@pytest.mark.parametrize("score", SCORES)
def test_float64(score):
    logits = 20 * torch.randn(6, 9, dtype=torch.float64)
    assert_by_hand(moelab.route, logits, 9, rtol=1e-12, score=score)
    assert_by_hand(moelab.route, torch.tensor(LEVELS, dtype=torch.float64), 4, rtol=1e-12, score=score)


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


def test_a_bias_that_is_not_finite(route):
    got = route([[0.0] * 4], 4, [nan, -inf, 0, inf])
    assert got.ids.tolist() == [[3, 2, 1, 0]]
    assert got.weights.isnan().all()
    assert_close(route([[0.0] * 4], 4, [1, -inf, 0, inf]).weights, torch.full((1, 4), 0.25))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("grouped", [{}, dict(groups=3, top_groups=1, selection_bias=[0.1] * 9)])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_nan_logit_gives_its_token_nan_weights_and_spares_the_rest(
    route, score, normalize, grouped, gradients
):
    logits, options = torch.randn(12, 9), dict(score=score, normalize=normalize, **grouped)
    clean = route(logits, 2, **options)
    logits[:9].fill_diagonal_(nan)
    logits[9] = nan
    ids, weights = route(logits.requires_grad_(gradients), 2, **options)
    assert weights[:10].isnan().all() and ((ids >= 0) & (ids < 9)).all() and (ids[:, 0] != ids[:, 1]).all()
    assert torch.equal(ids[10:], clean.ids[10:]) and torch.equal(weights[10:], clean.weights[10:])


@pytest.mark.parametrize("score", SCORES)
def test_special_values_give_the_same_answer_on_both_backends(device, score):
    pytest.importorskip("triton")
    pool = torch.tensor([nan, inf, -inf, 0.0, -0.0, 0.7, -1.9, 300, -300], device=device)
    logits = pool[torch.randint(len(pool), (48, 9))]
    for options in ({}, dict(groups=3, top_groups=2), dict(selection_bias=torch.zeros(9, device=device))):
        got = moelab.route(logits, 5, score=score, backend="triton", **options)
        assert_close(
            got, moelab.route(logits, 5, score=score, backend="reference", **options), equal_nan=True
        )
        assert all(len(set(row)) == 5 for row in got.ids.tolist())


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_gradients_match_differences_and_leave_the_bits(route, score, normalize):
    options = dict(score=score, normalize=normalize, scale=2.0)
    exact = torch.randn(3, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: moelab.route(z, 3, **options).weights, exact, fast_mode=True)

    logits = exact.detach().float().requires_grad_()
    assert torch.equal(route(logits, 3, **options).weights, route(logits.detach(), 3, **options).weights)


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
        (dict(groups=2), ValueError, "groups=2 needs top_groups"),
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
        moelab.route(torch.zeros(1, 401), 2, backend="triton")  # a signature that has not been checked yet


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


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_the_backward_kernel_and_second_derivatives_match_float64(device, score, normalize):
    logits, grad = 3 * torch.randn(11, 37), torch.randn(11, 3)
    logits[0] -= 60
    logits[1] -= 20
    logits[2, ::2], logits[3, 5], logits[4, 0] = -inf, nan, inf

    def derivatives(z, backend):
        z = z.T.contiguous().T.requires_grad_()
        weights = moelab.route(z, 3, score=score, normalize=normalize, scale=1.5, backend=backend).weights
        (plain,) = torch.autograd.grad(weights, z, grad.to(weights), retain_graph=True)
        (first,) = torch.autograd.grad(weights, z, grad.to(weights), create_graph=True)
        return plain, torch.autograd.grad(first[5:].square().sum(), z)[0][5:]

    got, want = derivatives(logits.to(device), "triton"), derivatives(logits.double(), "reference")
    for ours, right in zip(got, want, strict=True):
        assert ((ours.cpu() - right).norm(dim=1) <= 1e-4 * right.norm(dim=1) + 1e-12).all()
