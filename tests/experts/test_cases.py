"""Our own backends on the cases of `moelab.testing`, on each kernel path, with no limit excused."""

import pytest
import torch

from moelab.kernels.experts import tiles
from moelab.testing import check_experts, experts_cases
from moelab.weights import ACTIVATIONS

GPU = torch.cuda.is_available()
SMALL = {"hidden": 16, "width": 16, "num_experts": 3, "tokens": 4, "max_tokens": 1024 if GPU else 33}
USUAL = SMALL | {"device": "cuda" if GPU else "cpu", "bias": True, "strict": True, "backend": True}
BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)
GPT_OSS = {"activation": "swiglu_clamped", "interleaved": True, "width": 40}
OWN_SIZES = [
    "few tokens",
    "small batches",
    "tile edges",
    "many tokens",
    "batch invariance",
    "no tokens",
    "no slots",
    "odd counts",
    "same bits",
]
VARIANTS = ["*biases", "*interleaved", "*activation *", "quantized *"]

every_backend = pytest.mark.parametrize("backend", ["reference", "triton", "dense"])
# "dense" has the backward of "triton" after one more product, so the slow interpreter runs it in few tests.
backwards = pytest.mark.parametrize(
    "backend", ["reference", "triton", pytest.param("dense", marks=pytest.mark.gpu)]
)
paths = pytest.mark.parametrize(
    ("backend", "batch"),
    [
        pytest.param("reference", 4, id="reference"),
        pytest.param("triton", 1, id="matvec"),
        pytest.param("triton", 4, id="unsorted"),
        pytest.param("triton", 70, id="sorted"),
        pytest.param("dense", 4, id="dense-low-tiles"),
        pytest.param("dense", 70, id="dense-high-tiles"),
    ],
    indirect=["batch"],
)


@pytest.fixture
def batch(request, monkeypatch):
    """The interpreter pays by the token, so a few tokens take the path and the tiles of another batch."""
    if GPU and request.param > 4:
        return {"tokens": request.param}
    for name in ("inference_tiling", "dense_tiling"):
        plan = getattr(tiles, name)
        monkeypatch.setattr(
            tiles, name, lambda s, *a, plan=plan, **k: plan(s._replace(tokens=request.param), *a, **k)
        )
    return {}


def names(**selection):
    return pytest.mark.parametrize("name", [case.name for case in experts_cases(backend=True, **selection)])


def run(backend, name, **settings):
    (case,) = experts_cases(only=name, **USUAL | settings)
    case(backend)


@paths
@names(skip=[*OWN_SIZES, *VARIANTS, "many experts", "gradients*", "NaN rows", "out buffer"])
def test_forward(backend, batch, name):
    run(backend, name, **batch)


@pytest.mark.parametrize("backend", ["triton", "dense"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_given_buffer_is_filled(backend, tokens):
    run(backend, "out buffer", tokens=tokens)


@every_backend
@names(only=OWN_SIZES, skip="batch invariance")
def test_forward_at_other_sizes(backend, name):
    run(backend, name, bias=False, tokens=2)


@every_backend
@names(only=VARIANTS)
def test_what_a_layer_may_hand_over(backend, name):
    run(backend, name, num_experts=2, tokens=3)


@backwards
@names(only="*many experts")
def test_many_experts(backend, name):
    run(backend, name, tokens=37 if GPU else 2)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
def test_batch_invariance(backend, dtype):
    sizes = {"hidden": 512, "width": 256, "num_experts": 8, "top_k": 8}
    sizes = sizes if GPU else {"hidden": 32, "num_experts": 2, "max_tokens": 70}
    run(backend, "batch invariance", dtype=dtype, bias=False, **sizes)


@paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16])
def test_dtypes(backend, batch, dtype):
    run(backend, "plain", **batch, dtype=dtype, hidden=48, width=32, bias=False)


@paths
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_right_and_keep_nan(backend, batch, activation):
    run(backend, "NaN rows", **batch, activation=activation, num_experts=2)


@paths
@names(only=["plain", "transposed weights", "row strides"])
def test_interleaved_rows_as_gpt_oss_stores_them(backend, batch, name):
    run(backend, name, **batch, **GPT_OSS, num_experts=2)


@backwards
@names(only="gradients*", skip=[*VARIANTS, "*many experts"])
def test_backward(backend, name):
    run(backend, name, max_tokens=1024 if GPU else 17)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_gradients_in_half_precision(backend, dtype):
    run(backend, "gradients", dtype=dtype, num_experts=2, tokens=3)


@pytest.mark.parametrize("backend", ["dense"])
@names(only=["gradients: no *", "gradients: skipped ids"])
def test_the_dense_backward_on_what_is_missing(backend, name):
    run(backend, name)


@pytest.mark.gpu
def test_the_whole_check_as_a_user_runs_it():
    report = check_experts("triton", device="cuda", dtype=torch.bfloat16, large=True, strict=True)
    assert report, report
