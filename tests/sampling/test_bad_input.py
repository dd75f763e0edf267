from math import inf, nan

import pytest
import torch

import moelab
from tests.sampling.rows import BACKENDS

pytestmark = pytest.mark.usefixtures("poisoned_scratch")
backends = pytest.mark.parametrize("backend", BACKENDS)
BAD_PARAMETERS = [
    ("temperature", -1.0),
    ("temperature", -1e-300),
    ("temperature", inf),
    ("temperature", nan),
    ("top_k", -1),
    ("top_p", 0.0),
    ("top_p", 1 + 1e-12),
    ("top_p", nan),
    ("min_p", -0.1),
    ("min_p", 1.5),
    ("offset", -1),
]


@backends
@pytest.mark.parametrize(
    ("V", "filters"),
    [(1000, {}), (1000, {"top_p": 0.9}), (1000, {"temperature": 0}), (4200, {"top_k": 5})],
    ids=str,
)
def test_an_unusable_row_is_named_or_gives_minus_one(V, filters, backend, device):
    """flashinfer #2456, TensorRT-LLM #18893."""
    clean = torch.randn(5, V, device=device)
    logits = clean.clone()
    logits[1], logits[2, V - 1], logits[3, 4], logits[4] = nan, nan, inf, -inf
    options = {"backend": backend, **filters}
    ids, logprobs = moelab.sample(logits, seed=1, check=False, return_logprobs=True, **options)
    assert ids.tolist() == [int(moelab.sample(clean[:1], seed=1, **options)), -1, -1, -1, -1]
    assert logprobs.isnan().tolist() == [False, True, True, True, True]
    probs = moelab.sampling_probs(logits, check=False, **options)
    assert probs[1:].isnan().all() and probs[0].sum().item() == pytest.approx(1)


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.9}, {"temperature": 0}], ids=str)
def test_a_row_masked_whole_with_the_lowest_number_is_unusable(dtype, filters, backend, device):
    logits = torch.full((2, 50), torch.finfo(dtype).min, dtype=dtype, device=device)
    logits[0, 7] = -30
    assert moelab.sample(logits, check=False, backend=backend, **filters).tolist() == [7, -1]
    with pytest.raises(ValueError, match=r"row 1 is all -inf or finfo\.min"):
        moelab.sampling_probs(logits, backend=backend, **filters)


@backends
@pytest.mark.parametrize("function", [moelab.sample, moelab.sampling_probs])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, nan], "row 1 has NaN at token 1"),
        ([inf, 0], r"row 1 has \+inf at token 0"),
        ([-inf] * 2, "row 1 is all -inf"),
    ],
)
def test_the_error_names_the_row_and_the_cause(row, message, function, backend, device):
    with pytest.raises(ValueError, match=message):
        function(torch.tensor([[0.0, 1], row, [1, 0]], device=device), backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "filters", [{"top_k": 50}, {"top_k": 30_000}, {"top_k": 30_000, "top_p": 0.9}], ids=str
)
def test_random_bytes_as_logits_end_in_a_token_or_minus_one(filters, device):
    logits = torch.randint(-(2**31), 2**31, (300, 60_000), dtype=torch.int32, device=device).view(
        torch.float32
    )
    logits[:100] = logits[:100].nan_to_num()
    logits[100:200] = logits[100:200].nan_to_num(nan=inf)
    ids = moelab.sample(logits, check=False, **filters)
    assert torch.equal(ids[:100], logits[:100].argmax(-1)) and (ids[100:] == -1).all()


@pytest.mark.parametrize(("name", "value"), BAD_PARAMETERS)
def test_a_bad_number_raises_even_unchecked(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, got {value}"):
        moelab.sample(torch.zeros(2, 5), check=False, **{name: value})


@backends
@pytest.mark.parametrize(("name", "value"), BAD_PARAMETERS)
def test_a_bad_entry_is_named_or_gives_minus_one(name, value, backend, device):
    entries = torch.tensor(
        [1, value], dtype=torch.float64 if isinstance(value, float) else None, device=device
    )
    logits, options = torch.eye(2, 5, device=device) * 99, {"backend": backend, name: entries}
    assert moelab.sample(logits, check=False, **options).tolist() == [0, -1]
    with pytest.raises(ValueError, match=f"{name} must be .*, got {value} in row 1"):
        moelab.sample(logits, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logits": [[1.0]]}, TypeError, "logits must be a torch.Tensor"),
        ({"logits": torch.zeros(5)}, ValueError, r"logits\[None\]"),
        ({"logits": torch.zeros(2, 3, 5)}, ValueError, r"logits\[:, -1\]"),
        ({"logits": torch.zeros(2, 5, dtype=torch.int64)}, TypeError, "logits must have dtype"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "between 1 and 1048576 tokens"),
        ({"logits": torch.zeros(1).expand(2, 2**20 + 1)}, ValueError, "got 1048577"),
        ({"top_k": 2.0}, TypeError, "top_k must be an integer"),
        ({"top_k": True}, TypeError, "top_k must be an integer"),
        ({"top_k": torch.ones(2)}, TypeError, "top_k must hold integers"),
        ({"top_p": [0.5, 0.5]}, TypeError, "top_p must be a number or a tensor"),
        ({"top_p": torch.ones(3)}, ValueError, r"top_p must have shape \[2\]"),
        ({"temperature": torch.ones(2, device="meta")}, ValueError, "temperature must be on cpu"),
        ({"seed": 2**64}, ValueError, "seed must be a 64-bit integer"),
        ({"offset": 2**63}, ValueError, "offset must be between"),
        ({"check": "no"}, TypeError, "check must be True or False"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"logits": torch.zeros(2, 5).double(), "backend": "triton"}, ValueError, "not float64"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        moelab.sample(**{"logits": torch.zeros(2, 5)} | options)


@backends
def test_an_empty_batch(backend, device):
    logits = torch.zeros(0, 7, device=device)
    options = {"top_p": torch.ones(0, device=device), "backend": backend}
    ids, logprobs = moelab.sample(logits, return_logprobs=True, **options)
    assert ids.shape == logprobs.shape == (0,) and ids.dtype == torch.int64
    assert moelab.sampling_probs(logits, **options).shape == (0, 7)
