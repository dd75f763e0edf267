"""The codecs, bit for bit against ml_dtypes, torchao and transformers."""

import numpy as np
import pytest
import torch

from moelab import Quantized, quantize
from tests.quantized.oracles import E2M1, E4M3, FORMATS, rounded

formats = pytest.mark.parametrize("format", FORMATS)


def weights(*shape, dtype=torch.float32):
    """Blocks of many sizes. bf16 numbers often land on a tie."""
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()).to(dtype)


def same_bits(a, b):
    return torch.equal(a.cpu().view(torch.uint8).flatten(), b.cpu().view(torch.uint8).flatten())


@pytest.mark.parametrize(("format", "kind", "top"), [("mxfp4", E2M1, 6.0), ("mxfp8", E4M3, 448.0)])
def test_every_bf16_number_rounds_as_in_ml_dtypes(device, format, kind, top):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    rows = torch.full((int((numbers.abs() <= top).sum()), 32), top)  # so that every scale is 1
    rows[:, 0] = numbers[numbers.abs() <= top]
    packed = quantize(rows.to(device), format).cpu()
    codes = packed.values.view(torch.uint8)[:, 0] & (15 if kind is E2M1 else 255)
    assert np.array_equal(codes.numpy(), rows[:, 0].numpy().astype(kind).view(np.uint8))
    assert np.array_equal(packed.dequantize().numpy(), rows.numpy().astype(kind).astype(np.float32))


@formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_expert_follows_the_recipe(device, format, dtype):
    w = weights(3, 200, 160, dtype=dtype) * torch.tensor([1e-3, 1, 50], dtype=dtype)[:, None, None]
    got = quantize(w.to(device), format).dequantize(torch.float64).cpu()
    reach = {"nvfp4": 6 * 448, "fp8": 448}.get(format)
    for e in range(3):
        scale = w[e].float().abs().max() / reach if reach else None
        assert torch.equal(got[e], rounded(w[e], format, scale, 128 if format == "fp8_block" else 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_the_bytes_are_torchaos(device, format, dtype):
    mx, nv = (pytest.importorskip(f"torchao.prototype.mx_formats.{name}_tensor") for name in ("mx", "nvfp4"))
    w = weights(64, 256, dtype=dtype)
    ours = quantize(w.to(device), format)
    if format == "nvfp4":
        scale = nv.per_tensor_amax_to_scale(w.abs().max())
        scales, values = nv.nvfp4_quantize(w, 16, scale)
        assert ours.global_scale.item() == scale.item()
    else:
        element = torch.float4_e2m1fn_x2 if format == "mxfp4" else torch.float8_e4m3fn
        scales, values = mx.to_mx(w, element, 32, mx.ScaleCalculationMode.RCEIL)
    assert same_bits(ours.values, values) and same_bits(ours.scales, scales)


def test_gpt_oss_blocks_mean_what_they_do_in_transformers():
    theirs = pytest.importorskip("transformers.integrations.mxfp4")
    blocks = torch.randint(256, (2, 6, 3, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (2, 6, 3), dtype=torch.uint8)
    ours = Quantized("mxfp4", blocks, scales)
    assert ours.values.data_ptr() == blocks.data_ptr() and ours.shape == (2, 6, 96)
    want = theirs.convert_moe_packed_tensors(blocks, scales).mT
    assert same_bits(ours.dequantize(torch.bfloat16), want.contiguous())


def test_deepseek_blocks_mean_what_they_do_in_transformers():
    theirs = pytest.importorskip("transformers.integrations.finegrained_fp8").Fp8Dequantize(None)
    values, scales = (100 * torch.randn(256, 384)).clamp(-448, 448).to(torch.float8_e4m3fn), torch.rand(2, 3)
    want = theirs._dequantize_one(values, scales).float()
    assert torch.equal(Quantized("fp8_block", values, scales).dequantize(), want)


@pytest.mark.parametrize(
    ("format", "bits"),
    [("nvfp4", 4.5), ("mxfp4", 4.25), ("mxfp8", 8.25), ("fp8", 8), ("fp8_block", 8 + 2**-9)],
)
def test_it_is_really_packed(format, bits):
    w = weights(4, 256, 128)
    globals_ = 4 * 4 * (format in ("nvfp4", "fp8"))
    assert quantize(w, format).nbytes == w.numel() * bits / 8 + globals_


@formats
@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 1e-24, 3.4e38])
def test_zeros_and_extremes_stay_finite(device, format, size):
    w = torch.empty(2, 4, 64, device=device).uniform_(-1, 1) * size
    w[0, 0, 0], w[0, 1] = size, 0
    got = quantize(w, format).dequantize()
    assert got.isfinite().all() and not got[0, 1].any() and (got.double() - w).abs().max() <= w.abs().max()
    if size > 1 or (size == 1e-24 and format != "fp8_block"):  # whose scales have a floor
        assert (got.double() - w).norm() < 0.2 * w.double().norm()


@formats
def test_the_largest_fp16_number_does_not_round_to_infinity(format):
    assert quantize(torch.full((1, 32), 65504.0).half(), format).dequantize(torch.float16).isfinite().all()


@formats
def test_strides_and_leading_axes_change_nothing(format):
    w = weights(2, 3, 32, 64).requires_grad_()
    want = torch.stack([quantize(matrix, format).dequantize() for matrix in w.flatten(0, 1)])
    assert torch.equal(quantize(w.mT.contiguous().mT, format).dequantize(), want.view(w.shape))
    assert quantize(w.to("meta"), format).shape == w.shape


@pytest.mark.parametrize(
    ("tensor", "format", "options", "message"),
    [
        (torch.ones(2, 24), "nvfp4", {}, "multiple of 16 for nvfp4, got 24"),
        (torch.ones(2, 48), "mxfp8", {}, "multiple of 32 for mxfp8, got 48"),
        (torch.ones(32), "fp8", {}, r"tensor\[None\]"),
        (torch.ones(0, 32), "fp8", {}, "none of them 0"),
        (torch.ones(2, 32), "int4", {}, "format must be one of 'nvfp4'"),
        (torch.ones(2, 32).int(), "fp8", {}, "tensor must have dtype"),
        ([[1.0]], "fp8", {}, "must be a torch.Tensor"),
        (torch.tensor([[[1.0]], [[torch.nan]]]), "fp8", {}, "has nan in matrix 1"),
        (torch.tensor([[1e300]], dtype=torch.float64), "fp8", {}, "finite in fp32"),
        (torch.ones(2, 32), "fp8", {"input_amax": 0}, "input_amax must be finite and above 0"),
        (torch.ones(2, 32), "fp8", {"input_amax": torch.ones(2)}, "input_amax must be one number"),
        (torch.ones(2, 32), "fp8", {"fp4_activations": True}, "needs 'nvfp4' or 'mxfp4'"),
        (torch.ones(2, 32), "nvfp4", {"fp4_activations": True}, "pass input_amax"),
    ],
)
def test_bad_input(tensor, format, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quantize(tensor, format, **options)
