"""`quantize`, and the rounding of the tokens that quantised matrices multiply."""

import math
from numbers import Real

import torch
from torch import Tensor

from moelab.checks import check_tensor
from moelab.quantized.fields import check_matrices, check_width
from moelab.quantized.formats import FORMATS, decode, encode, global_scale_for
from moelab.quantized.matrices import Quantized, assemble, cat_bytes, check_recipe


@torch.no_grad()
def quantize(
    tensor: Tensor, format: str, *, input_amax: float | Tensor | None = None, fp4_activations: bool = False
) -> Quantized:
    """Pack matrices [..., N, D], with blocks along D and, where the format has it, a global scale each.

    Args:
        tensor: finite, with any strides. D is a multiple of 16 for "nvfp4", and of 32 for the MX formats.
        format: "nvfp4", "mxfp4", "mxfp8", "fp8" or "fp8_block".
        input_amax: the largest magnitude in the tokens that these matrices will multiply. It sets the static
            scale of "fp8" and "nvfp4" activations; the other formats have none. `quantize_experts` finds it.
        fp4_activations: with an FP4 format, round the tokens to it too: Blackwell's numerics, emulated.
    """
    check_recipe(format, fp4_activations, input_amax is not None, "input_amax")
    check_tensor("tensor", tensor, getattr(tensor, "shape", ()))
    check_matrices("tensor", tensor)
    check_width(format, tensor.shape[-1], "tensor")
    form, input_scale = FORMATS[format], None
    if input_amax is not None:
        amax = torch.tensor(_as_amax(input_amax), device=tensor.device)
        input_scale = global_scale_for(amax, form) if form.reach else None

    matrices, found = tensor.flatten(0, -3) if tensor.ndim > 2 else tensor[None], []
    for e, matrix in enumerate(matrices[:1] if tensor.is_meta else matrices):
        amax = matrix.abs().amax().float()
        if not tensor.is_meta and not amax.isfinite():
            where = f" in matrix {e}" * (tensor.ndim > 2)
            raise ValueError(f"tensor must be finite in fp32 to be quantised, and has {amax.item()}{where}")
        scale = global_scale_for(amax, form) if form.reach else None
        found.append((*encode(matrix, form, scale, form.height), None if scale is None else scale[None]))
    if tensor.is_meta:  # only shapes count, and torch is slow to find them
        found *= len(matrices)
    whole = (
        None if parts[0] is None else cat_bytes(parts).view(*tensor.shape[:-2], *parts[0].shape)
        for parts in zip(*found, strict=True)
    )
    return assemble(format, bool(fp4_activations), *whole, input_scale)


def encode_tokens(x: Tensor, matrices: Tensor | Quantized) -> tuple[Tensor, Tensor | None]:
    """[T,D] as `matrices` multiply it: (values, block scales), or (x, None) if they take it as it is."""
    if not isinstance(matrices, Quantized) or matrices.input_format is None:
        return x, None
    return encode(x, FORMATS[matrices.input_format], matrices.input_scale)


def decode_tokens(
    values: Tensor, scales: Tensor | None, matrices: Tensor | Quantized, dtype: torch.dtype
) -> Tensor:
    if not isinstance(matrices, Quantized) or matrices.input_format is None:
        return values.to(dtype)
    return decode(values, scales, FORMATS[matrices.input_format], matrices.input_scale, dtype=dtype)


def _as_amax(amax: float | Tensor) -> float:
    number = amax.item() if isinstance(amax, Tensor) and amax.numel() == 1 else amax
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"input_amax must be one number, got {type(amax).__name__}")
    if not (math.isfinite(number) and 0 < float(number) <= torch.finfo(torch.float32).max):
        raise ValueError(f"input_amax must be finite and above 0, got {number}")
    return float(number)
