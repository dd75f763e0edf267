"""One process of `benchmarks.reproduce`: `python -m benchmarks.worker OPTION...`

The options are those of `python -m moelab.bench`. It compiles what they need while other workers do the same,
makes a `.ready` file beside its `--out`, waits for a line on its input, and then runs the benchmark.
"""

import argparse
import contextlib
import functools
import gc
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator

import torch
import torch._inductor.config
from torch._inductor.utils import clear_caches

from benchmarks.peers import tuning
from moelab import quantize
from moelab.bench import __main__ as bench
from moelab.bench import contenders, problems, quantized, racing, training
from moelab.bench.contenders import Contender
from moelab.quantized.formats import FORMATS

Step = tuple[str, Callable[[], object]]
GPU = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda"), torch.bfloat16) if GPU else (torch.device("cpu"), torch.float32)


def call_once(args: argparse.Namespace, contender: Contender, format: str | None) -> None:
    """At each T, with no oracle and no graph, whose memory all the workers could not have at once."""
    shape, train = problems.parse_shape(args.shapes[0]), args.suite == ["training"]
    matrices = problems.make_matrices(shape, DTYPE, DEVICE)
    cases = [problems.make_problem(shape, tokens, "uniform", *matrices) for tokens in args.tokens]
    if format:
        pairs = zip(matrices, quantized.AMAX, strict=True)
        matrices = [quantize(matrix, format, input_amax=amax) for matrix, amax in pairs]
        cases = [case._replace(gate_up=matrices[0], down=matrices[1]) for case in cases]
    for case in cases:
        release_memory()
        with torch.set_grad_enabled(train):
            leaves = [getattr(case, name).requires_grad_() for name in training.LEAVES if train]
            out = contenders.prepare(contender, case)()
            if train:
                torch.autograd.grad(out, leaves, torch.randn_like(out))


def compile_steps(args: argparse.Namespace, argv: list[str]) -> Iterator[Step]:
    peers = contenders.load_peers(args.peer, "--peer")
    if args.suite[0] in ("experts", "training", "quantized"):
        if args.suite == ["quantized"]:
            entrants = [("moelab", contenders.ours("auto"), format) for format in (None, *FORMATS)]
            entrants += [(name, peer, quantized.peer_format(peer)) for name, peer in peers.items()]
        else:
            own = racing.own_entrants(racing.Setting(DEVICE, DTYPE, 1, {}))
            entrants = [(name, contender, None) for name, contender in (own | peers).items()]
        random.Random().shuffle(entrants)  # so that workers share the work, through the disk caches
        for name, contender, format in entrants:
            yield f"{name} {format or ''}", functools.partial(call_once, args, contender, format)
        return
    rehearsal = [*argv, "--rounds", "1", "--out", str(args.out.with_suffix(".rehearsal"))]
    if args.suite == ["sampling"] and (slow := [name for name in peers if name.startswith("flashinfer")]):
        from benchmarks.peers.flashinfer_samplers import start_building

        yield "FlashInfer's builds", start_building
        others = ["moelab", "moelab-unseeded", *(name for name in peers if name not in slow)]
        yield "the Triton samplers", functools.partial(bench.main, [*rehearsal, "--only", *others])
        rehearsal += ["--only", *slow]
    yield "a rehearsal", functools.partial(bench.main, rehearsal)


def attempt(step: Callable[[], object]) -> None:
    """A step that fails is left to the timed run, which compiles what is missing and reports what fails."""
    for _ in range(4):
        try:
            step()
            return
        except Exception as error:
            traceback.print_exc()
            if "out of memory" not in str(error):
                return
        release_memory()
        time.sleep(5)  # the other workers' peaks pass


def release_memory() -> None:
    gc.collect()
    if GPU:
        torch.cuda.synchronize()  # after an illegal access this raises, and ends the worker
        torch.cuda.empty_cache()


def main(argv: list[str]) -> int:
    args, start = bench.make_parser().parse_args(argv), time.monotonic()
    if args.suite == ["tail"]:  # it counts and does not time, so it need not be alone
        return bench.main(argv)
    torch._inductor.config.autotune_local_cache = False
    for name, step in compile_steps(args, argv):
        print(f"[{time.monotonic() - start:4.0f} s] compiling {name}")
        attempt(step)
        release_memory()
    args.out.with_suffix(".rehearsal").unlink(missing_ok=True)
    with contextlib.suppress(ImportError):
        import transformers  # noqa: F401 (a run reports its version, and the card would wait for the import)
    # What was tuned on a shared card is tuned again: the peers' choices, and inductor's.
    tuning.forget()
    torch.compiler.reset()
    clear_caches()
    release_memory()
    args.out.with_suffix(".ready").touch()
    return bench.main(argv) if sys.stdin.readline() else 1


if __name__ == "__main__":
    status = main(sys.argv[1:])
    sys.stdout.flush()
    os._exit(status)  # the next worker waits for this one, and Python takes seconds to shut down
