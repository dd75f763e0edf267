"""The clocks and gauges. All times are in microseconds."""

import gc
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from moelab._compat import abandon_capture

REPEAT_MS = 60
FLUSH_BYTES = 2**28  # as in triton.testing.do_bench

Result = TypeVar("Result")


def device_time(run: Callable[[], object], device: torch.device, ms: float | None = None) -> float:
    """On a GPU, the median time between CUDA events, with the L2 cache flushed before each run.

    It repeats for `ms` milliseconds, by default `REPEAT_MS`, after warming up for a sixth of that.
    """
    ms = ms or REPEAT_MS
    if device.type != "cuda":
        return wall_time(run, device, ms)
    from triton.testing import do_bench

    return 1e3 * do_bench(run, warmup=ms / 6, rep=ms, return_mode="median")


def wall_time(run: Callable[[], object], device: torch.device, ms: float | None = None) -> float:
    """The median time on the host's clock from a call until the device has finished it."""
    (once,) = wall_times([run], device, 1)
    return wall_times([run], device, max(5, round(1e3 * (ms or REPEAT_MS) / once)))[0]


def mean_wall_time(run: Callable[[], object], device: torch.device, calls: int, warm_ups: int) -> float:
    """The time a call in a loop that waits for the device only at its end, as a model's layers do."""
    wait = torch.get_device_module(device).synchronize
    for _ in range(warm_ups):
        run()
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return 1e6 * (time.perf_counter() - start) / calls


def device_times(runs: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """As `device_time`, for calls that must follow each other in a cycle: each one's median."""
    calls = min(max(round(1e3 * REPEAT_MS / sum(wall_times(runs, device, 1))), 5), 500)
    if device.type != "cuda":
        return wall_times(runs, device, calls)
    cache = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    events = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in runs] for _ in range(calls)]
    for cycle in events:
        for run, (start, end) in zip(runs, cycle, strict=True):
            cache.zero_()
            start.record()
            run()
            end.record()
    torch.cuda.synchronize()
    by_run = zip(*events, strict=True)
    return [1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs) for pairs in by_run]


def wall_times(runs: Sequence[Callable[[], object]], device: torch.device, calls: int) -> list[float]:
    """As `wall_time`, for a cycle. It is run once and then exactly `calls` times, so ranks keep in step."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + calls):
        for run, own in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            if device.type == "cuda":
                torch.cuda.synchronize()
            own.append(time.perf_counter() - start)
    return [1e6 * statistics.median(own[1:]) for own in times]


def turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Each name once a round, in the order 0, 1, -1, 2, -2, ... from a new leader (a Williams design).

    So a contender follows different ones. At its power limit, a GPU is faster after a light turn.
    """
    for first in range(rounds):
        for step in range(len(names)):
            yield names[(first + (step + 1) // 2 * (1 if step % 2 else -1)) % len(names)]


def peak_bytes(run: Callable[[], object]) -> int:
    """The most GPU memory that one call holds beyond its inputs, its output included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def kept_bytes(forward: Callable[[], Tensor]) -> int:
    """The GPU memory that a forward leaves allocated for its backward, beyond its inputs and its output."""
    gc.collect()  # what is freed during the call would be taken off the figure
    before = torch.cuda.memory_allocated()
    out = forward()
    return torch.cuda.memory_allocated() - before - out.nbytes


def waits_for_host(run: Callable[[], object]) -> bool:
    """Whether a call synchronises. No graph can hold one that does, and finding out so is harmless."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return False


def capture(run: Callable[[], Result], pool: Any = None) -> Callable[[], Result]:
    """`run` as the replay of a CUDA graph. A tensor output is first poisoned, so a replay must write it.

    Where graphs share a memory `pool`, an output holds only until another of them is replayed.
    """
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    stream = torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, pool=pool):
            out = run()
    except Exception as error:
        # A capture that CUDA refuses leaves torch on the side stream, allocating from the graph's pool.
        torch.cuda.set_stream(stream)
        abandon_capture(pool)
        raise RuntimeError(f"cannot be captured in a CUDA graph: {error}") from error
    if isinstance(out, Tensor):
        out.fill_(torch.nan if out.is_floating_point() else -1)

    def replay() -> Result:
        graph.replay()
        return out

    return replay


def measure_rates(dtype: torch.dtype, device: torch.device) -> dict[str, float]:
    """The device's two ceilings, on random data: a large copy (bytes read plus written) and a large GEMM."""
    generator = torch.Generator(device).manual_seed(0)
    elements, sides = (2**29 // dtype.itemsize, (4096, 8192)) if device.type == "cuda" else (2**24, (512,))
    source = torch.randn(elements, dtype=dtype, device=device, generator=generator)
    target = torch.empty_like(source)
    copy_us = min(device_time(lambda: target.copy_(source), device) for _ in range(2))

    def gemm_rate(side: int) -> float:
        a, b = source[: 2 * side * side].view(2, side, side)
        return 2e6 * side**3 / device_time(lambda: a @ b.T, device)

    return {"bytes_per_s": 2e6 * source.nbytes / copy_us, "flops_per_s": max(map(gemm_rate, sides))}
