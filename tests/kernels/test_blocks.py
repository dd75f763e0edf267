import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from moelab._compat import interpreting  # noqa: E402
from moelab.kernels.experts.blocks import dot  # noqa: E402


@triton.jit
def multiply(a, b, out, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)
    tl.store(out + at, dot(tl.load(a + at), tl.load(b + at)))


@pytest.mark.skipif(not interpreting(), reason="a GPU has its own order of summation")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_interpreted_product_is_rounded_once_wherever_its_row_is(dtype):
    a, b = torch.randn(2, 32, 32, dtype=dtype)
    want, got = (a.double() @ b.double()).float(), torch.empty(32, 32)
    for shift in (0, 5):
        multiply[(1,)](a.roll(shift, 0), b, got, 32)
        assert torch.equal(got, want.roll(shift, 0))
