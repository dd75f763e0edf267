import random
from math import inf, log

import pytest
import torch

import moelab
from tests.sampling.rows import BACKENDS, FAST_BACKENDS, KINDS, assert_filtered, zipf

pytestmark = pytest.mark.usefixtures("poisoned_scratch")
backends = pytest.mark.parametrize("backend", BACKENDS)
FILTERS = [
    {},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.05},
    {"top_k": 40, "top_p": 0.9},
    {"top_k": 40, "top_p": 0.95, "min_p": 0.03},
]


@backends
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_distribution_is_that_of_transformers_warpers(filters, backend, device):
    transformers = pytest.importorskip("transformers")
    logits = zipf(3, 1000)
    warpers = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    scores = transformers.TemperatureLogitsWarper(0.7)(None, logits.double())
    for name, value in filters.items():
        scores = getattr(transformers, warpers[name])(value)(None, scores)
    probs = moelab.sampling_probs(logits.to(device), temperature=0.7, backend=backend, **filters).cpu()
    assert torch.equal(probs > 0, scores > -inf)
    torch.testing.assert_close(probs, scores.softmax(-1).float(), rtol=1e-5, atol=0)


@backends
@pytest.mark.parametrize(
    ("logits", "filters", "expected"),
    [
        ([2, 1, 1, 0], {"top_k": 2}, [0, 1, 2]),  # a tie at the boundary is kept whole
        ([1, 1, 1, 0], {"top_k": 1}, [0, 1, 2]),
        ([1, 1, 1, 0], {"top_p": 0.01}, [0, 1, 2]),
        ([0.0, -0.0, -1], {"top_k": 1}, [0, 1]),
        ([1, 0, 1], {"min_p": 1}, [0, 2]),
        ([0, -inf, 1, -inf], {"top_k": 3}, [0, 2]),
        ([log(0.4), log(0.3), log(0.2), log(0.1)], {"top_p": 1}, [0, 1, 2, 3]),  # ChatRWKV #170
        ([log(0.4), log(0.3), log(0.2), log(0.1)], {"top_p": 0.71}, [0, 1, 2]),
        ([log(0.4), log(0.3), log(0.2), log(0.1)], {"top_k": 2, "top_p": 0.5}, [0]),  # 4/7 is above token 1
        ([log(0.4), log(0.3), log(0.2), log(0.1)], {"temperature": 0.5, "min_p": 0.3}, [0, 1]),
        (list(range(10)), {"top_k": 50}, list(range(10))),  # vllm #14234
        (list(range(10)), {"top_k": 10**30}, list(range(10))),
        ([0, 2, 1], {"top_p": 1e-300}, [1]),
        ([3, 1, 3], {"temperature": 1e-300}, [0, 2]),  # only 0 is greedy
        ([3, 1, 3], {"temperature": 0}, [0]),
        ([3, -inf, 0], {"temperature": 1e300}, [0, 2]),
        ([-3e38, -3e38], {"top_p": 0.5}, [0, 1]),
        ([3e38, -3e38, 2e38], {"top_k": 2}, [0]),
        ([5], {"top_p": 0.5}, [0]),
    ],
)
def test_supports_worked_by_hand(logits, filters, expected, backend, device):
    probs = moelab.sampling_probs(torch.tensor([logits], device=device).float(), backend=backend, **filters)
    assert probs[0].nonzero().flatten().tolist() == expected
    assert probs.sum().item() == pytest.approx(1)


@backends
@pytest.mark.parametrize(
    ("logits", "dtype", "filters"),
    [
        ([8, 9], torch.float16, {"temperature": 1e-4}),  # vllm #2937
        ([0, 2, 1], torch.bfloat16, {"top_p": 1e-4}),  # mlx-lm #1912
    ],
)
def test_a_tiny_parameter_gives_the_top_token(logits, dtype, filters, backend, device):
    logits = torch.tensor([logits] * 3, dtype=dtype, device=device)
    assert moelab.sample(logits, backend=backend, **filters).tolist() == [1] * 3


@backends
def test_greedy_takes_the_lowest_id_even_across_blocks(backend, device):
    logits = torch.randn(3, 4000, device=device).clamp(max=3)
    logits[0, [2500, 2049, 3999]] = logits[1, [3000, 5]] = logits[2, 3999] = 4
    for rows in (slice(3), slice(1)):
        ids, logprobs = moelab.sample(logits[rows], temperature=0, backend=backend, return_logprobs=True)
        assert ids.tolist() == [2049, 5, 3999][rows]
        assert not logprobs.any()


@backends
@pytest.mark.parametrize("V", [50, 4100])
def test_each_row_has_its_own_parameters(V, backend, device):
    rows = [
        (1.0, 0, 1.0, 0.0),
        (0.0, 5, 0.5, 0.1),
        (0.7, 5, 1.0, 0.0),
        (1.3, V, 0.6, 0.0),
        (0.9, 20, 0.9, 0.2),
    ]
    names, logits = ("temperature", "top_k", "top_p", "min_p"), zipf(len(rows), V).to(device)
    each = {
        name: torch.tensor(v, device=device) for name, v in zip(names, zip(*rows, strict=True), strict=True)
    }
    probs = moelab.sampling_probs(logits, backend=backend, **each)
    for i, row in enumerate(rows):
        alone = moelab.sampling_probs(
            logits[i : i + 1], backend=backend, **dict(zip(names, row, strict=True))
        )
        assert torch.equal(probs[i], alone[0])
    assert probs[1].argmax() == logits[1].argmax() and probs[1].max() == 1


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dtypes_and_strides(dtype, backend, device):
    whole = zipf(6, 602).to(device, dtype)
    whole[:, 7] = -inf
    for logits in (whole[::3, 1:301], whole[:2, 1::2], whole[:2, :300].T.contiguous().T):
        before = logits.clone()
        probs = moelab.sampling_probs(logits, top_k=200, top_p=0.9, backend=backend)
        assert probs.dtype == torch.float32 and torch.equal(logits, before)
        assert_filtered(probs, logits, top_k=200, top_p=0.9)


def test_float64_logits_keep_their_precision():
    logits = torch.tensor([[1, 1 + 1e-12, 0]], dtype=torch.float64)
    probs = moelab.sampling_probs(logits, top_k=torch.tensor([1]))
    assert probs.dtype == torch.float64 and probs.tolist() == [[0, 1, 0]]
    torch.testing.assert_close(moelab.sampling_probs(logits, temperature=0.3), (logits / 0.3).softmax(-1))


@backends
@pytest.mark.parametrize("kind", KINDS)
def test_hard_rows_that_keep_more_than_the_head(kind, backend, device):
    logits, filters = KINDS[kind](1, 9001).to(device), {"top_k": 7000, "top_p": 0.8}
    assert_filtered(moelab.sampling_probs(logits, backend=backend, **filters), logits, **filters)


@backends
def test_a_row_that_misleads_the_sample_is_still_cut_exactly(backend, device):
    V = 12288
    sampled = torch.arange(V) % (V // 512) < 8
    logits = torch.stack([torch.randn(V) + 50.0 * sampled, torch.randn(V) - 50.0 * sampled]).to(device)
    assert_filtered(moelab.sampling_probs(logits, top_k=6000, backend=backend), logits, top_k=6000)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_random_shapes_and_filters(kind, backend, device):
    choose = random.Random(kind).choice
    sizes = [1, 2, 33, 1000, 4096, 4097] + [32000, 50257, 151936, 2**20] * (device.type == "cuda")
    for V in sizes:
        logits = KINDS[kind](3, V)
        for _ in range(3):
            filters = {
                "temperature": choose([0.05, 0.8, 1.0, 5.0]),
                "top_k": choose([0, 0, 1, 50, 1000, V // 2, V - 1]),
                "top_p": choose([1.0, 0.05, 0.5, 0.9, 0.9999]),
                "min_p": choose([0.0, 0.0, 1e-4, 0.3]),
            }
            each = {name: torch.tensor([value] * 3, device=device) for name, value in filters.items()}
            assert_filtered(
                moelab.sampling_probs(logits.to(device), backend=backend, **each), logits, **filters
            )


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize(("V", "top_p"), [(151936, 0.997), (151936, 0.9999), (2**20, 0.97)])
def test_top_p_weighs_a_tail_that_fp32_would_lose_beside_the_peak(V, top_p, backend, device):
    logits = KINDS["one peak"](1, V).to(device)
    assert_filtered(moelab.sampling_probs(logits, top_p=top_p, backend=backend), logits, top_p=top_p)
