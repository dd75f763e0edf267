"""`Quantized`: packed matrices with their scales, and the recipe for the tokens that they multiply."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moelab.checks import check_choice, check_dtype, check_flags
from moelab.quantized import fields
from moelab.quantized.formats import FORMATS, decode

PER_MATRIX = ("values", "scales", "global_scale")  # these have the leading axes
TENSORS = (*PER_MATRIX, "input_scale")
STATE_VERSION = 1


class Quantized(nn.Module):
    """Matrices [..., N, D] in a packed format, from `quantize` or from a checkpoint's own tensors.

    It is a module so that it moves with its layer and is in its `state_dict`. Casts leave it as it is.
    An index on the first axis picks experts. Contiguous tensors are kept, not copied.

    Args:
        format: "nvfp4", "mxfp4", "mxfp8", "fp8" or "fp8_block".
        values: e4m3 [..., N, D], or uint8 [..., N, D/2] with the first e2m1 of a pair in the low half.
            gpt-oss's [..., N, D/32, 16] will do.
        scales: the block scales, row by row and not swizzled. None for "fp8".
        global_scale: for "nvfp4" and "fp8", what multiplies a whole matrix: [...], or [..., 2] if the gate
            and the up rows each have their own.
        input_scale: for "nvfp4" and "fp8", the static global scale of the tokens. Of one for each expert,
            the largest is kept.
        fp4_activations: with an FP4 format, round the tokens to it too: Blackwell's numerics, emulated.
    """

    format: str
    fp4_activations: bool
    values: Tensor
    scales: Tensor | None
    global_scale: Tensor | None
    input_scale: Tensor | None

    def __init__(
        self,
        format: str,
        values: Tensor,
        scales: Tensor | None = None,
        *,
        global_scale: Tensor | float | None = None,
        input_scale: Tensor | float | Sequence[Tensor | float | None] | None = None,
        fp4_activations: bool = False,
    ) -> None:
        check_recipe(format, fp4_activations, input_scale is not None, "input_scale")
        values = fields.as_values(format, values, scales)
        self._hold(
            format,
            bool(fp4_activations),
            values,
            fields.as_scales(format, values, scales),
            fields.as_global_scale(format, values, global_scale),
            fields.as_input_scale(format, values, input_scale),
        )

    @classmethod
    def stack(cls, experts: Sequence["Quantized | tuple[Quantized, Quantized]"]) -> "Quantized":
        """[E,N,D] from each expert's matrix, or [E,2I,H] from each one's (gate, up), with no requantising."""
        if not isinstance(experts, list | tuple) or not experts:
            raise TypeError(f"experts must be a list that is not empty, got {type(experts).__name__}")
        rows = [own if isinstance(own, list | tuple) else (own,) for own in experts]
        for e, parts in enumerate(rows):
            if not parts or not all(isinstance(part, Quantized) and part.ndim == 2 for part in parts):
                raise TypeError(f"expert {e} must be one Quantized matrix [N,D], or (gate, up), got {parts}")
            first = rows[0][0]
            if len(parts) != len(rows[0]) or any(_kind(part) != _kind(first) for part in parts):
                raise ValueError(f"expert {e} must be made as expert 0's {first} is, got {parts}")
        if len(rows[0]) > 1 and len(first) % FORMATS[first.format].height:
            raise ValueError(
                f"gate and up must have a multiple of 128 rows for {first.format}, or their blocks would not "
                f"line up when they are joined; got {len(first)}"
            )

        def joined(name: str) -> Any:
            if getattr(first, name) is None:
                return None
            whole = cat_bytes([getattr(part, name) for parts in rows for part in parts])
            return whole.unflatten(0, (len(rows), -1))

        given: list[Any] = [[part.input_scale for part in parts] for parts in rows]
        calibrated = any(scale is not None for own in given for scale in own)
        each = [None if any(scale is None for scale in own) else max(own) for own in given]
        values, scales, global_scale = map(joined, PER_MATRIX)
        input_scale = fields.as_input_scale(first.format, values, each) if calibrated else None
        return assemble(first.format, first.fp4_activations, values, scales, global_scale, input_scale)

    def map_experts(self, move: Callable[[Tensor], Tensor]) -> "Quantized":
        """With `move` done to the leading axes of each tensor that has them."""
        moved = (t if t is None else by_bytes(move, t) for t in self.tensors[:3])
        return assemble(self.format, self.fp4_activations, *moved, self.input_scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The numbers that are stored, rounded to `dtype`. One beyond its range becomes its largest."""
        check_dtype(dtype)
        if self.ndim > 2:  # a matrix at a time, which bounds the scratch memory
            out = torch.empty(self.shape, dtype=dtype, device=self.device)
            for e in range(len(self)):
                out[e] = self[e].dequantize(dtype)
            return out
        form, scale = FORMATS[self.format], self.global_scale
        if scale is not None:
            scale = scale.repeat_interleave(len(self) // len(scale))
        x = decode(
            self.values, self.scales, form, scale, form.height, torch.promote_types(dtype, torch.float32)
        )
        return x.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)

    @property
    def input_format(self) -> str | None:
        """The format of the tokens that these matrices multiply; None if they are not quantised."""
        if FORMATS[self.format].bits == 4:
            return self.format if self.fp4_activations else None
        return "fp8_block" if self.format == "fp8" and self.input_scale is None else self.format

    @property
    def tensors(self) -> list[Tensor | None]:
        """In the order of `TENSORS`, as `assemble` takes them."""
        return list(self._buffers.values())

    @property
    def shape(self) -> torch.Size:
        *leading, width = self.values.shape
        return torch.Size([*leading, width * 8 // FORMATS[self.format].bits])

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self.tensors if t is not None)

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> "Quantized":
        if requires_grad:
            raise RuntimeError("quantised matrices are frozen: to train them, use dequantize()'s result")
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "fp4_activations":
            check_recipe(self.format, value, self.input_scale is not None, "input_scale")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, experts: int | slice | Sequence[int] | Tensor) -> "Quantized":
        if self.ndim < 3 or isinstance(experts, tuple):
            raise IndexError(
                "a Quantized takes one index, which picks whole matrices: dequantize() it for more"
            )
        return self.map_experts(lambda t: t[experts])

    def extra_repr(self) -> str:
        tokens = f"{self.input_format} activations" if self.input_format else "weights only"
        tokens += " (Blackwell's numerics, emulated)" * self.fp4_activations
        return f"{self.format}, {list(self.shape)}, {self.nbytes:,} bytes, {tokens}"

    def get_extra_state(self) -> Tensor:
        """A tensor, so that safetensors can hold it."""
        recipe = [STATE_VERSION, list(FORMATS).index(self.format), self.fp4_activations]
        return torch.tensor(recipe, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.fp4_activations = bool(state[2])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """The recipe for the tokens comes with the state, so a layer needs no calibration to load it."""
        if (recipe := state.get(f"{prefix}_extra_state")) is not None:
            if recipe[0] != STATE_VERSION or recipe[1] >= len(FORMATS):
                raise ValueError(
                    f"{prefix}_extra_state has version {recipe[0]} and format number {recipe[1]}, and we "
                    f"read version {STATE_VERSION} and formats 0 to {len(FORMATS) - 1}: upgrade moelab"
                )
            if (format := list(FORMATS)[recipe[1]]) != self.format:
                raise ValueError(f"{prefix}values is {format}, and cannot be loaded into {self.format}")
            found: Any = {name: state.get(prefix + name) for name in TENSORS}
            saved = Quantized(format, **found, fp4_activations=bool(recipe[2]))
            if saved.shape != self.shape:
                raise ValueError(f"{prefix}values must hold {list(self.shape)}, got {list(saved.shape)}")
            for name, new in zip(TENSORS, saved.tensors, strict=True):
                if getattr(new, "shape", None) != getattr(self._buffers[name], "shape", None):
                    self._buffers[name] = None if new is None else torch.empty_like(new, device=self.device)
                if new is not None:
                    state[prefix + name] = new  # in our dtype, since torch would cast and not reinterpret
        super()._load_from_state_dict(state, prefix, *args)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Quantized":
        """`.half()` and `.to(dtype)` cast whatever is floating point, so they are shown integers."""
        for name, t in self._buffers.items():
            if t is not None:
                bits = t.view(torch.uint8 if t.itemsize == 1 else torch.int32)
                moved = fn(bits)
                if moved.dtype != bits.dtype:  # `.type()` casts integers too
                    moved = bits.to(moved.device)
                self._buffers[name] = moved.view(t.dtype)
        return self

    def _hold(self, format: str, fp4_activations: bool, *tensors: Tensor | None) -> None:
        super().__init__()
        self.__dict__.update(format=format, fp4_activations=fp4_activations)
        self._buffers.update(zip(TENSORS, tensors, strict=True))


def assemble(format: str, fp4_activations: bool, *tensors: Tensor | None) -> Quantized:
    """A `Quantized` from tensors that are already right: in the order of `TENSORS`, and unchecked."""
    made = Quantized.__new__(Quantized)
    made._hold(format, fp4_activations, *tensors)
    return made


def _kind(w: Quantized) -> tuple[Any, ...]:
    """What the matrices of one stack must have in common."""
    return w.format, w.fp4_activations, w.shape, w.device, getattr(w.global_scale, "shape", None)


def check_recipe(format: str, fp4_activations: bool, calibrated: bool, argument: str) -> None:
    check_choice("format", format, FORMATS)
    check_flags(fp4_activations=fp4_activations)
    if fp4_activations and FORMATS[format].bits != 4:
        raise ValueError(
            f"fp4_activations needs 'nvfp4' or 'mxfp4', got {format!r}, which has FP8 activations"
        )
    if fp4_activations and FORMATS[format].reach and not calibrated:
        raise ValueError(f"fp4_activations in {format} need a static global scale: pass {argument}")


def cat_bytes(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which refuses fp8 under a CPU's autocast."""
    return torch.cat([t.view(torch.uint8) if t.itemsize == 1 else t for t in parts]).view(parts[0].dtype)


def by_bytes(move: Callable[[Tensor], Tensor], t: Tensor) -> Tensor:
    """`move(t)`, contiguous. Not every torch kernel that only moves data takes fp8."""
    return move(t.view(torch.uint8) if t.itemsize == 1 else t).contiguous().view(t.dtype)
