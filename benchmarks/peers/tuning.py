"""How the peers are tuned: once for each size of problem, on the first routing that comes."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from moelab.bench import timing
from moelab.bench.contenders import Run

Choice = TypeVar("Choice")
_chosen: dict[tuple[object, ...], Any] = {}


def sizes(ids: Tensor, down: Any) -> tuple[int, ...]:
    """T, K, E, H and I."""
    return (*ids.shape, *down.shape)


def best(name: str, size: tuple[int, ...], make: Callable[[Choice], Run], among: Sequence[Choice]) -> Choice:
    """The choice whose run is fastest in a CUDA graph. Those that do not compile or fit are passed over."""
    if (name, size) not in _chosen:
        times = {}
        for index, choice in enumerate(among):
            try:
                times[index] = _microseconds(make(choice))
            except Exception as error:
                if not times and index == len(among) - 1:
                    raise
                print(f"{name} {size}: {choice} failed: {error!r:.200}", file=sys.stderr)
        _chosen[name, size] = choice = among[min(times, key=times.__getitem__)]
        print(f"{name} {size}: {choice}, of {[round(us) for us in times.values()]} us", file=sys.stderr)
    return _chosen[name, size]


def _microseconds(run: Run) -> float:
    device = run().device
    return timing.device_time(timing.capture(run), device, ms=15)


def autotune_for(size: tuple[int, ...], tuners: Iterable[Any], ms: float) -> None:
    """Make a peer's own autotuners, Triton's or QuACK's, choose for this size, in `ms` for each candidate.

    Some leave T out of their keys, and would keep for 8192 tokens what they chose for one.
    """
    from triton.testing import do_bench

    for tuner in tuners:
        tuner.cache = _chosen.setdefault((id(tuner), size), {})
        tuner.cache_results = False  # a choice on disk may have been made on a busy card
        tuner.do_bench = functools.partial(do_bench, warmup=ms / 5, rep=ms)


def forget() -> None:
    """Have every choice made again. Compiled kernels are kept."""
    _chosen.clear()
