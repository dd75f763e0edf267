"""One input: its values, how they lie in memory, and the ways to make it smaller."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

LAYOUTS = ("padded rows", "transposed", "every other column", "unaligned", "broadcast")
_MOST_TRIES, _MOST_PRINTED = 200, 24


@dataclass(frozen=True)
class Problem:
    """`values` are packed and on the CPU, so they outlive the GPU. "grad" is the result's gradient."""

    values: dict[str, Any]
    axes: dict[str, str]  # each tensor's shape letters
    layouts: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def but(self, **values: Any) -> "Problem":
        return replace(self, values=self.values | values)

    def laid_out(self, layout: str, *names: str) -> "Problem":
        """The named tensors, or else all of them, in one of `LAYOUTS`."""
        chosen = [name for name in names or self.axes if name in self.values]
        same = {name: self[name][:1].expand_as(self[name]) for name in chosen if layout == "broadcast"}
        return replace(self.but(**same), layouts=dict.fromkeys(chosen, layout))

    @property
    def sizes(self) -> dict[str, int]:
        found = {"K": self.values.get("top_k", 0)}
        for name in self.axes.keys() & self.values.keys():
            found |= zip(self.axes[name], self[name].shape, strict=True)
        return {letter: found[letter] for letter in "TKEHI" if letter in found}

    def keep(self, letter: str, index: Iterable[int]) -> "Problem":
        """Only these tokens, slots or experts."""
        kept = torch.tensor(list(index), dtype=torch.long, device="cpu")
        cut = (name for name in self.values if letter in self.axes.get(name, ""))
        return self.but(
            **{name: self[name].index_select(self.axes[name].index(letter), kept) for name in cut}
        )

    def place(self, device: torch.device) -> dict[str, Any]:
        """Fresh copies, as the function gets them."""
        return {
            name: _place(value, self.layouts.get(name), device) if name in self.axes else value
            for name, value in self.values.items()
        }

    def __str__(self) -> str:
        parts = [", ".join(f"{letter}={size}" for letter, size in self.sizes.items())]
        for name in (name for name in self.values if name in self.axes):
            t = self[name]
            if 0 < t.numel() <= _MOST_PRINTED and not set(self.axes[name]) & set("HIG"):
                parts.append(f"{name}={show(t)}")
            elif name == "ids" and t.numel() and self.sizes["E"] <= _MOST_PRINTED:
                parts.append(f"rows per expert {[int((t == e).sum()) for e in range(self.sizes['E'])]}")
            elif t.isnan().any():
                parts.append(f"NaN in {name}")
        parts += [f"{name}: {layout}" for name, layout in self.layouts.items()]
        return "; ".join(parts)


def show(t: Tensor) -> str:
    if t.ndim:
        return f"[{', '.join(map(show, t))}]"
    return f"{t.item():.4g}" if t.is_floating_point() else str(t.item())


def _place(t: Tensor, layout: str | None, device: torch.device) -> Tensor:
    """`t` amid NaN, or amid expert 0 if it holds ids, so that a read just outside it is wrong but safe."""
    shape = [max(size, 1) for size in t.shape]
    shape[-1] += {"padded rows": 16, "unaligned": 3, "every other column": shape[-1]}.get(layout or "", 0)
    model = torch.empty(shape, device="meta")
    if layout == "transposed" and t.ndim > 1:
        model = model.mT.contiguous().mT
    strides = list(model.stride())
    strides[-1] *= 2 if layout == "every other column" else 1
    margin = -(-model[0].numel() // 256) * 256
    junk = torch.nan if t.is_floating_point() else 0
    memory = torch.full((model.numel() + 2 * margin,), junk, dtype=t.dtype, device=device)
    view = memory.as_strided(t.shape, strides, margin + (layout == "unaligned")).copy_(t)
    return view[:1].expand_as(view) if layout == "broadcast" else view


Move = Callable[[Problem], Iterable[Problem]]


def shrink(problem: Problem, moves: list[Move], fails: Callable[[Problem], bool]) -> None:
    """Take each step that still `fails`, until none does. The caller keeps the last that did."""
    runs = [2**power for power in reversed(range(problem.sizes["T"].bit_length()))]
    moves = [*(functools.partial(without, "T", run) for run in runs), _packed, *moves]
    tries, start = 0, None
    while start is not problem:
        start = problem
        for move in moves:
            steps = iter(move(problem))
            while (step := next(steps, None)) is not None and (tries := tries + 1) <= _MOST_TRIES:
                if fails(step):
                    problem, steps = step, iter(move(step))


def without(letter: str, run: int, problem: Problem) -> Iterator[Problem]:
    """Drop `run` neighbours along an axis, the last first. A long axis is tried at five places only."""
    size = problem.sizes[letter]
    starts = list(range(size - run, -run, -run)) if run < size else []
    if size > 16 and len(starts) > 5:
        starts = [starts[i * (len(starts) - 1) // 4] for i in range(5)]
    for start in starts:
        yield problem.keep(letter, (i for i in range(size) if not start <= i < start + run))


def _packed(problem: Problem) -> Iterator[Problem]:
    for name in problem.layouts:
        yield replace(
            problem, layouts={other: way for other, way in problem.layouts.items() if other != name}
        )
