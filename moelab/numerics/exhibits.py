"""Samplers with known flaws, each with the arithmetic of a real one. They are for study, not for use.

Each starts from random integers ("words") and rounds where the original rounds. Logarithms and softmax are
taken in float64 and then rounded, so that the same words give the same token on a CPU and on a GPU.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy
import torch
from torch import Tensor

from moelab.checks import check_choice, check_tensor

_CHUNK = 2**22  # logits at a time, so that a row expanded to a million draws needs little memory


def _rounded(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)` in x's dtype. A 16-bit result is rounded to fp32 on the way, as in torch's kernels."""
    return function(x.double()).to(torch.promote_types(x.dtype, torch.float32)).to(x.dtype)


def _curand(words: Tensor) -> Tensor:
    """cuRAND's fp32 uniform, in (0,1]. The 128 highest words round to exactly 1."""
    return words.float() * 2.0**-32 + 2.0**-33


def _torch_rand(words: Tensor, dtype: torch.dtype) -> Tensor:
    """`torch.rand` on CUDA: cuRAND's uniform, rounded to `dtype`, with 0 in the place of 1."""
    u = words.double() * 2.0**-53 + 2.0**-54 if dtype == torch.float64 else _curand(words).to(dtype)
    return u.masked_fill(u == 1, 0)


def _midpoint(words: Tensor) -> Tensor:
    """vLLM's fp32 uniform: the middle of the word's interval, rounded once."""
    return ((words.double() + 0.5) * 2.0**-32).float()


def _textbook(u: Tensor) -> Tensor:
    return -_rounded(torch.log, -_rounded(torch.log, u))


def _fast_log(u: Tensor, base: float, error: float) -> Tensor:
    """A logarithm that the original takes with fast math, modelled as ln u + `error` for every u below 1."""
    return _rounded(lambda x: (x.log() + error).masked_fill(x == 1, 0) / math.log(base), u)


def _flashinfer_before(u: Tensor, error: float = 0.0) -> Tensor:
    return -math.log(2) * _rounded(torch.log2, 1e-20 - _fast_log(u + 1e-20, 2, error))


def _flashinfer_after(u: Tensor, error: float = 0.0) -> Tensor:
    return -math.log(2) * _rounded(torch.log2, -_fast_log(u * (1 - 2.0**-23), 2, error))


def _exponential(u: Tensor, error: float = 0.0) -> Tensor:
    """`Tensor.exponential_` on CUDA, which never returns 0."""
    return (-_fast_log(u, math.e, error)).masked_fill(u >= 1 - 2.0**-24, 2.0**-24)


def _log1p(u: Tensor) -> Tensor:
    return -_rounded(torch.log, -_rounded(torch.log1p, -u.clamp(max=1 - 2.0**-24)))


def _check_logits(logits: Tensor) -> None:
    check_tensor("logits", logits, ("B", "V"))
    if logits.shape[1] == 0:
        raise ValueError(f"logits must have at least one token, got shape {list(logits.shape)}")


@dataclasses.dataclass(frozen=True, repr=False)
class Race:
    """Every token draws its own noise, and the highest score wins. A tie goes to the lowest id."""

    name: str
    dtype: torch.dtype
    uniform: Callable[[Tensor], Tensor]  # words -> u
    transform: Callable[..., Tensor]  # u -> noise
    luckiest: int = 2**32 - 1  # the word that scores highest
    step: int = -1  # scores fall in this direction from it, wrapping round
    bits: int = 32
    divides: bool = False  # the score is probability / noise, not logit + noise

    def __call__(self, logits: Tensor) -> Tensor:
        _check_logits(logits)
        ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
        rows = max(1, _CHUNK // logits.shape[1])
        for part, out in zip(logits.detach().split(rows), ids.split(rows), strict=True):
            words = torch.randint(2**self.bits, part.shape, device=part.device)
            out.copy_(self.score(self.weigh(part), self.noise(words)).argmax(1))
        return ids

    def __repr__(self) -> str:
        return f"exhibit({self.name!r})"

    def noise(self, words: Tensor) -> Tensor:
        return self.transform(self.uniform(words))

    def with_log_error(self, error: float) -> "Race":
        """For those in `FAST_MATH`."""
        return dataclasses.replace(self, transform=functools.partial(self.transform, error=error))

    def word(self, rank: Tensor) -> Tensor:
        """The word at each place in the order of luck, where place 0 scores highest."""
        return (self.luckiest + self.step * rank) & (2**self.bits - 1)

    def weigh(self, logits: Tensor, counts: Tensor | None = None) -> Tensor:
        """What meets the noise. `counts` says how many tokens each logit stands for."""
        if not self.divides:
            return logits.to(self.dtype)
        weights = (logits.double() - logits.amax(-1, keepdim=True)).exp()
        return (weights / (weights if counts is None else weights * counts).sum(-1, True)).to(self.dtype)

    def score(self, weights: Tensor, noise: Tensor) -> Tensor:
        return weights / noise if self.divides else weights + noise


@dataclasses.dataclass(frozen=True, repr=False)
class RunningSum:
    """Inverse CDF: the first token at which a sum, rounded after every addition, reaches u times its end."""

    name: str
    dtype: torch.dtype

    def __call__(self, logits: Tensor) -> Tensor:
        _check_logits(logits)
        words = torch.randint(2**32, (len(logits),), device=logits.device)
        if len(logits) and logits.stride(0) == 0:
            return self.pick(self.sums(logits[:1]), words[None])[0]
        rows = max(1, _CHUNK // logits.shape[1])
        parts = zip(logits.split(rows), words[:, None].split(rows), strict=True)
        return torch.cat([self.pick(self.sums(part), mine)[:, 0] for part, mine in parts])

    def __repr__(self) -> str:
        return f"exhibit({self.name!r})"

    def sums(self, logits: Tensor) -> Tensor:
        """[B,V] fp32. numpy adds in order and in the array's dtype; torch.cumsum does neither everywhere."""
        probs = logits.detach().double().softmax(1).float().to(self.dtype)
        sums = numpy.add.accumulate(probs.cpu().numpy(), axis=1)
        return torch.from_numpy(sums).to(logits.device, torch.float32).contiguous()

    def pick(self, sums: Tensor, words: Tensor) -> Tensor:
        """sums [B,V] and words [B,N] -> ids [B,N]."""
        return torch.searchsorted(sums, _curand(words) * sums[:, -1:]).clamp(max=sums.shape[1] - 1)


def _gumbel(name: str, dtype: torch.dtype, ones: int, bits: int = 32) -> Race:
    """The `ones` highest words round to 1, which `torch.rand` turns into 0: they are the unluckiest."""
    return Race(
        name, dtype, lambda words: _torch_rand(words, dtype), _textbook, 2**bits - 1 - ones, bits=bits
    )


_ALL: tuple[Race | RunningSum, ...] = (
    _gumbel("gumbel_fp32", torch.float32, 128),
    _gumbel("gumbel_fp16", torch.float16, 2**20 + 128),
    _gumbel("gumbel_bf16", torch.bfloat16, 2**23 + 128),
    _gumbel("gumbel_fp64", torch.float64, 1, bits=53),
    Race("flashinfer_before", torch.float32, _curand, _flashinfer_before),
    Race("flashinfer_after", torch.float32, _curand, _flashinfer_after),
    Race("exponential_race", torch.float32, _curand, _exponential, divides=True),
    Race("gumbel_log1p", torch.float32, _midpoint, _log1p, luckiest=0, step=1),
    RunningSum("cdf_fp32", torch.float32),
    RunningSum("cdf_fp16", torch.float16),
)
EXHIBITS = tuple(sampler.name for sampler in _ALL)
FAST_MATH = ("flashinfer_before", "flashinfer_after", "exponential_race")


def exhibit(name: str) -> Race | RunningSum:
    """The sampler called `name`, one of `EXHIBITS`: a function from logits [B,V] to ids [B] int64.

    It draws from torch's generator for the logits' device. Like its original, it does not look for NaN.
    Those that give each token its own noise also have `uniform(words)` and `noise(words)`, which map int64
    words in [0, 2**bits) to the uniform and to the noise, and `bits`.
    """
    check_choice("name", name, EXHIBITS)
    return _ALL[EXHIBITS.index(name)]
