"""A checkpoint's tensors, checked and brought into the one shape and dtype that `Quantized` keeps."""

from typing import Any

import torch
from torch import Tensor

from moelab.checks import FLOATS, check_tensor
from moelab.quantized.formats import E4M3, FORMATS, LEAST_GLOBAL, scale_values

FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


def check_width(format: str, width: int, name: str) -> None:
    block = FORMATS[format].block
    if FORMATS[format].height == 1 and block and width % block:
        raise ValueError(
            f"{name} must have a width that is a multiple of {block} for {format}, got {width}: pad it with "
            "zeros, or use 'fp8' or 'fp8_block', which take any width"
        )


def check_matrices(name: str, t: Tensor) -> None:
    if t.ndim < 2 or 0 in t.shape:
        hint = f": pass a vector as one row, {name}[None]" * (t.ndim == 1)
        raise ValueError(
            f"{name} must have shape [..., rows, width], none of them 0, got {list(t.shape)}{hint}"
        )


def as_values(format: str, values: Any, scales: Any) -> Tensor:
    form = FORMATS[format]
    dtypes = (torch.uint8, torch.int8, FP4) if form.bits == 4 else (E4M3, torch.uint8)
    check_tensor(f"values of {format}", values, getattr(values, "shape", ()), dtypes)
    values = values.detach().view(torch.uint8).contiguous().view(form.dtype)
    if isinstance(scales, Tensor) and values.shape == (*scales.shape, form.block * form.bits // 8):
        values = values.flatten(-2)  # gpt-oss gives each block's bytes an axis
    check_matrices("values", values)
    check_width(format, values.shape[-1] * 8 // form.bits, "values")
    if form.bits == 8 and not values.is_meta:
        for e, matrix in enumerate(values.view(torch.uint8).view(-1, *values.shape[-2:])):
            if (matrix & 127).max() == 127:
                raise ValueError(f"values{f' of expert {e}' * (values.ndim > 2)} must be finite, got a NaN")
    return values


def as_scales(format: str, values: Tensor, scales: Any) -> Tensor | None:
    form = FORMATS[format]
    if form.scale_dtype is None:
        if scales is not None:
            raise ValueError(
                f"{format} has no block scales: pass a checkpoint's weight scale as global_scale"
            )
        return None
    *leading, rows, width = values.shape
    shape = (*leading, -(-rows // form.height), -(-width * 8 // form.bits // form.block))
    exact = form.scale_dtype != torch.float32
    dtypes = {E4M3: (E4M3, torch.uint8), torch.uint8: (torch.uint8, E8M0)}.get(form.scale_dtype)
    check_tensor(f"scales of {format}", scales, shape, dtypes or (*FLOATS, E8M0), values.device)
    scales = (scales.detach().view(form.scale_dtype) if exact else scales.detach().float()).contiguous()
    _check_scales("scales", scales.flatten(0, -3) if leading else scales, bool(leading))
    return scales


def as_global_scale(format: str, values: Tensor, scale: Any) -> Tensor | None:
    """[..., G], for G equal runs of each matrix's rows."""
    if not FORMATS[format].reach:
        if scale is not None:
            raise ValueError(f"global_scale must be None for {format}, which has block scales only")
        return None
    if scale is None:
        raise ValueError(f"global_scale is missing: {format} needs the checkpoint's scale for each matrix")
    scale, leading = _as_numbers("global_scale", scale, values), values.shape[:-2]
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(leading)
    runs = scale.numel() // leading.numel()
    if scale.shape[: len(leading)] != leading or not runs or values.shape[-2] % runs:
        raise ValueError(
            f"global_scale must have shape {list(leading)}, or one more axis for equal runs of the "
            f"{values.shape[-2]} rows, such as gate and up; got {list(scale.shape)}"
        )
    scale = scale.reshape(*leading, -1).contiguous()
    _check_scales("global_scale", scale, bool(leading))
    return scale


def as_input_scale(format: str, values: Tensor, scale: Any) -> Tensor | None:
    """One number, the largest: a token is quantised once, whichever experts it goes to."""
    if scale is None:
        return None
    if not FORMATS[format].reach:
        raise ValueError(f"input_scale must be None for {format}, whose tokens bring their own scales")
    if isinstance(scale, list | tuple):
        scale = [
            0.0 if own is None else _as_numbers("input_scale", own, values).max().item() for own in scale
        ]
    scale = _as_numbers("input_scale", scale, values)
    each = values.ndim > 2 and scale.numel() != 1
    if not scale.numel() or (each and len(scale) != len(values)):
        expected = f" or one for each of the {len(values)} experts" * (values.ndim > 2)
        raise ValueError(f"input_scale must be one number{expected}, got shape {list(scale.shape)}")
    _check_scales("input_scale", scale, each, zero_is_missing=True)
    return scale.max().clamp(min=LEAST_GLOBAL)


def _as_numbers(name: str, scale: Any, values: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        check_tensor(name, scale, scale.shape)
        return scale.detach().to(values.device, torch.float32)
    try:
        return torch.tensor(scale, dtype=torch.float32, device=values.device)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a number or a tensor, got {type(scale).__name__}") from None


def _check_scales(name: str, scales: Tensor, by_expert: bool, zero_is_missing: bool = False) -> None:
    """An expert at a time, so that there is never an fp32 copy of all the block scales."""
    if scales.is_meta:
        return
    for expert, own in enumerate(map(scale_values, scales if by_expert else [scales])):
        whose = f"{name} of expert {expert}" if by_expert else name
        if len(bad := own[~(own.isfinite() & (own >= 0))]):
            raise ValueError(f"{whose} must be finite and not negative, got {bad[0].item()}")
        if zero_is_missing and not own.all():
            raise ValueError(
                f"{whose} is missing or 0, as when calibration never reached it. Give it one, such as the "
                "largest of the other experts'"
            )
