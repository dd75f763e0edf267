"""The five quantised formats, and their codecs in plain torch. This is the specification of the bits.

A number is stored as element * block scale * global scale. Blocks run along the last axis.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E2M1_GRID = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by code; bit 3 is the sign
LEAST_AMAX = 1e-4  # of an "fp8_block" block, as in DeepSeek's recipe
LEAST_GLOBAL = 2.0**-118  # below it, the reciprocal of a global scale times a block's would overflow


class Format(NamedTuple):
    bits: int  # of an element: 4 is e2m1, two to a byte with the first in the low half; 8 is e4m3
    block: int  # the elements of a row that share a scale; 0 if there are no blocks
    height: int  # the rows of a matrix that share it. A token never shares its scales.
    scale_dtype: torch.dtype | None  # uint8 is e8m0: code c means 2^(c - 127), and 255 means NaN
    reach: int  # the largest magnitude, in units of the global scale; 0 if there is no global scale

    @property
    def largest(self) -> int:
        return 6 if self.bits == 4 else 448

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits == 4 else E4M3


# A saved `Quantized` names its format by its place here, so add new ones at the end.
FORMATS = {
    "nvfp4": Format(4, 16, 1, E4M3, 6 * 448),
    "mxfp4": Format(4, 32, 1, torch.uint8, 0),
    "mxfp8": Format(8, 32, 1, torch.uint8, 0),
    "fp8": Format(8, 0, 1, None, 448),
    "fp8_block": Format(8, 128, 128, torch.float32, 0),
}


def global_scale_for(amax: Tensor, form: Format) -> Tensor:
    return _over(amax.float(), form.reach).clamp(min=LEAST_GLOBAL)


def encode(
    x: Tensor, form: Format, global_scale: Tensor | None, height: int = 1
) -> tuple[Tensor, Tensor | None]:
    """[N,D] -> (values, block scales). Rounds to nearest-even and saturates. A NaN stays in its block."""
    x, scales = x.float(), None
    if form.block:
        scales = _block_scales(_block_maxima(x, height, form.block), form, global_scale)
    if form.scale_dtype == E4M3:
        assert scales is not None and global_scale is not None
        wide = scales.float()
        x = x * _spread(torch.where(wide > 0, global_scale.reciprocal() / wide, 0), x, height, form.block)
    elif scales is not None:
        x = x / _spread(scale_values(scales), x, height, form.block)
    elif global_scale is not None:
        x = x / global_scale
    return (_to_e2m1(x) if form.bits == 4 else x.clamp(-448, 448).to(E4M3)), scales


def decode(
    values: Tensor,
    scales: Tensor | None,
    form: Format,
    global_scale: Tensor | None,
    height: int = 1,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The inverse of `encode`, in fp32 or fp64. `global_scale` is one number, or one for each row."""
    x = (_from_e2m1(values) if form.bits == 4 else values).to(dtype)
    if scales is not None:
        x = x * _spread(scale_values(scales), x, height, form.block)
    return x if global_scale is None else x * global_scale.reshape(-1, 1)


def scale_values(scales: Tensor) -> Tensor:
    """Block scales as fp32 numbers."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def _block_scales(amax: Tensor, form: Format, global_scale: Tensor | None) -> Tensor:
    if form.scale_dtype == torch.float32:
        return _over(amax.clamp(min=LEAST_AMAX), form.largest)
    least = _over(amax, form.largest)
    if global_scale is not None:
        return (least / global_scale).clamp(max=448).to(E4M3)
    # The next power of two at or above, so that nothing saturates: any mantissa bit carries over.
    code = torch.where(least > 2.0**-127, (least.view(torch.int32) + 0x7FFFFF) >> 23, 0)
    return torch.where(least.isfinite(), code, 255).to(torch.uint8)


def _block_maxima(x: Tensor, height: int, block: int) -> Tensor:
    padded = F.pad(x.abs(), (0, -x.shape[1] % block, 0, -x.shape[0] % height))
    rows, columns = padded.shape
    return padded.reshape(rows // height, height, columns // block, block).amax(dim=(1, 3))


def _spread(scales: Tensor, like: Tensor, height: int, block: int) -> Tensor:
    """One scale a block -> one an element."""
    return scales.repeat_interleave(height, 0).repeat_interleave(block, 1)[: len(like), : like.shape[1]]


def _over(x: Tensor, divisor: int) -> Tensor:
    """On a GPU torch would multiply by a number's reciprocal, and so round unlike on a CPU."""
    return x / x.new_full((), divisor)


def _to_e2m1(x: Tensor) -> Tensor:
    size, codes = x.abs(), (x.signbit() & ~x.isnan()).to(torch.uint8) * 8
    for below in range(7):  # count the midpoints passed; one that is hit goes to the even code
        midpoint = (E2M1_GRID[below] + E2M1_GRID[below + 1]) / 2
        codes += size >= midpoint if below % 2 else size > midpoint
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _from_e2m1(packed: Tensor) -> Tensor:
    """Sign, exponent and mantissa at their places in an fp16 number give the value over 2^14."""
    codes = torch.stack([packed & 15, packed >> 4], dim=2).flatten(1).to(torch.int16)
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16) * 2.0**14
