"""Race moelab against all the peers, by default in the cells of the stored runs.

Each job has a process. They compile side by side, and then each tunes and times alone on the card.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from moelab.bench import contenders, logits, options, problems, racing, results, tables

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("experts", "training", "quantized", "sampling", "eager")
SAMPLERS = ["vllm:sample", "flashinfer_samplers:rejection", "flashinfer_samplers:gumbel"]
# SonicMoE and DeepGEMM are far behind these on the GPU alone at the `eager` suite's sizes.
SMALL_BATCH = ["vllm:experts", "triton_kernels:experts", "flashinfer_cute:experts"]
PEERS = {
    "experts": [*SMALL_BATCH, "sonic:experts", "deepgemm:experts"],
    "training": ["sonic:experts", "liger:experts"],
    "quantized": ["vllm:fp8_block", "deepgemm:fp8_block", "triton_kernels:mxfp4"],
    "sampling": [*SAMPLERS, "flashinfer_samplers:cake"],
    "eager": SMALL_BATCH,
}
ADAPTERS = sorted({spec.partition(":")[0] for specs in PEERS.values() for spec in specs})
AT_ONCE = 10  # workers that compile side by side, each with its matrices on the card
# A worker whose log stands still for so many seconds has hung.
COMPILE_PATIENCE, TIMING_PATIENCE = 300.0, 90.0
ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "2",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # the workers fill the cores already
    "TRITON_CACHE_DIR": str(Path.home() / ".triton/cache"),  # or inductor moves it in the middle of a run
    "QUACK_PRINT_AUTOTUNING": "1",
}


class Job(NamedTuple):
    part: str  # whose file gets its cells
    name: str
    options: list[str]  # of `python -m moelab.bench`


def plan(args: argparse.Namespace, gpu: bool) -> Iterator[Job]:
    """The jobs, in the order of their turns. A CPU has no peers."""

    def peers(specs: list[str], option: str = "--peer") -> list[str]:
        kept = [spec for spec in specs if gpu and spec.partition(":")[0] not in args.without]
        return [word for spec in kept for word in (option, f"benchmarks.peers.{spec}")]

    def rounds(default: int) -> list[str]:
        return ["--rounds", str(args.rounds or default)]

    for part in args.parts:
        common = ["--suite", part, *peers(PEERS[part]), *rounds(9 if part == "sampling" else 5)]
        if part == "sampling":
            yield Job(part, part, [*common, "--rows", *args.rows])
            yield Job(part, "tail", ["--suite", "tail", *peers(SAMPLERS)])
        elif part == "eager":
            yield Job(part, part, [*common, *peers(SAMPLERS, "--sampler-peer")])
        else:
            shapes, tokens = options.GPU_GRIDS[part] if gpu else options.CPU_GRID
            routings = args.routing or (["uniform"] if part == "quantized" else ["uniform", "recorded"])
            common += ["--routing", *routings, "--tokens", *map(str, args.tokens or tokens)]
            for shape in dict.fromkeys(args.shapes or shapes):
                yield Job(part, f"{part}-{shape}", [*common, "--shapes", shape])
    if gpu and not (args.shapes or args.tokens):  # the stored files hold these too
        for part, suites in (("experts", ["dense", "model"]), ("quantized", ["quantized_dense"])):
            if part in args.parts:
                yield Job(part, suites[0], ["--suite", *suites, *rounds(3)])


class Worker:
    """A job's process, with its own run and its log in `folder`."""

    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.hung = job, False
        self.out, self.log, self.ready = (folder / f"{job.name}.{end}" for end in ("json", "log", "ready"))
        for stale in (self.out, self.ready):
            stale.unlink(missing_ok=True)
        command = [sys.executable, "-m", "benchmarks.worker", *job.options, "--out", self.out]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0, cwd=ROOT,
                env=ENVIRONMENT | dict(os.environ), start_new_session=True,
            )  # fmt: skip

    def running(self, patience: float) -> bool:
        """Whether it still runs, after ending it if it has hung."""
        if self.process.poll() is None and time.time() - self.log.stat().st_mtime > patience:
            self.hung = True
            self.kill()
        return self.process.poll() is None

    def take_turn(self) -> None:
        self.log.touch()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        while self.running(TIMING_PATIENCE):
            time.sleep(0.05)

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with the compilers that it started
        self.process.wait()
        self.process.stdin.close()
        self.ready.unlink(missing_ok=True)

    def outcome(self) -> str:
        if self.process.returncode == 0:
            return "done"
        how = "hung" if self.hung else f"ended with status {self.process.returncode}"
        return f"FAILED: it {how}. {self.log} ends: {self.log.read_text(errors='replace')[-400:].strip()}"


def merge(workers: Sequence[Worker], folder: Path) -> tuple[Path, tables.Results] | None:
    """Save the cells that one part's workers have so far, as one run with the first one's rates."""
    runs = [results.load_results(worker.out) for worker in workers if worker.out.exists()]
    if not runs:
        return None
    run = runs[0] | {suite: [cell for own in runs for cell in own[suite]] for suite in tables.SUITES}
    for cell in (cell for suite in tables.SUITES for cell in run[suite] if "floor_us" in cell):
        cell["floor_us"] = racing.floor_us(cell["bytes"], cell.get("flops", 0), run["rates"])
    run["versions"] = {name: version for own in runs for name, version in own["versions"].items()}
    run["summary"] = tables.summarize(run["experts"])
    run["complete"] = len(runs) == len(workers) and all(own["complete"] for own in runs)
    card, part = re.search(r"\b[A-Z]+\d+|CPU", run["device"]), workers[0].job.part
    suffix = "" if part == "experts" else f"_{part}"
    path = folder / f"{card[0].lower() if card else 'gpu'}{suffix}.json"
    results.save(run, path)
    return path, run


def failures(run: tables.Results) -> Iterator[str]:
    """A line for each contender that failed. Without a peer, a cell's speed-up may be too high."""
    for suite in tables.SUITES:
        for name in dict.fromkeys(name for cell in run[suite] for name in cell["contenders"]):
            if cells := [cell for cell in run[suite] if "failure" in cell["contenders"].get(name, ())]:
                where = " ".join(str(cells[0][key]) for key in tables.LABELS[suite])
                why = cells[0]["contenders"][name]["failure"]
                yield f"FAILED: {name} in {len(cells)} cells of {suite}, first at {where}: {why:.200}"


def run_jobs(jobs: Sequence[Job], folder: Path) -> int:
    """Returns 1 if a worker or a contender failed."""
    start, workers, failed = time.monotonic(), [], False
    (folder / "jobs").mkdir(parents=True, exist_ok=True)

    def say(text: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {text}", flush=True)

    def save(part: str) -> tuple[Path, tables.Results] | None:
        return merge([worker for worker in workers if worker.job.part == part], folder)

    try:
        say(f"compiling {len(jobs)} jobs, whose logs are in {folder / 'jobs'}")
        waiting = sorted(jobs, key=lambda job: job.name != "sampling")  # its nvcc builds take longest
        compiling: list[Worker] = []
        while waiting or compiling:
            if waiting and len(compiling) < AT_ONCE:
                workers.append(Worker(waiting.pop(0), folder / "jobs"))
                compiling.append(workers[-1])
            time.sleep(0.1)
            for worker in list(compiling):
                if (ready := worker.ready.exists()) or not worker.running(COMPILE_PATIENCE):
                    compiling.remove(worker)
                    say(f"{worker.job.name}: {'compiled' if ready else worker.outcome()}")
        workers.sort(key=lambda worker: jobs.index(worker.job))
        for worker in workers:
            if worker.ready.exists():
                worker.take_turn()
                say(f"{worker.job.name}: {worker.outcome()}")
                save(worker.job.part)
    finally:
        for worker in workers:
            worker.kill()
        for part in dict.fromkeys(job.part for job in jobs):
            if saved := save(part):
                path, run = saved
                lines = list(failures(run))
                failed |= bool(lines)
                say("\n".join([f"saved {path}", *map(str.strip, tables.summary_lines(run)), *lines]))
    if broken := [worker.job.name for worker in workers if worker.process.returncode]:
        say(f"FAILED: {', '.join(broken)}")
    return int(failed or bool(broken))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    add, grids = parser.add_argument, "experts, training and quantized"
    add("out", type=Path, metavar="OUT_DIR")
    add("parts", nargs="*", metavar="PART", default=PARTS, help=f"default: all of {', '.join(PARTS)}")
    add("--shapes", nargs="+", metavar="SHAPE", help=grids)
    add("--tokens", nargs="+", type=int, metavar="T", help=grids)
    add(
        "--routing",
        nargs="+",
        choices=problems.ROUTINGS,
        help="default: uniform, recorded (quantized: uniform)",
    )
    add(
        "--rows",
        nargs="+",
        choices=logits.ROWS,
        default=["zipf", "flat"],
        help="sampling; default: zipf, flat",
    )
    add("--rounds", type=int, help="each contender's turns in a cell (default: 5; sampling: 9; dense: 3)")
    add("--without", nargs="+", choices=ADAPTERS, default=[], help="leave these adapters out")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    args.parts = list(dict.fromkeys(args.parts))
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"PART must be one of {', '.join(PARTS)}, got {unknown[0]!r}")
    jobs = list(plan(args, gpu := torch.cuda.is_available()))
    try:
        for shape in args.shapes or ():
            problems.parse_shape(shape)
        options.check_counts(args)
        if args.out.is_file() or any(args.out.glob("*.json")):
            raise ValueError(f"OUT_DIR must be a folder with no run in it, got {args.out}")
        for spec in {word for job in jobs for word in job.options if word.startswith("benchmarks.peers.")}:
            contenders.load_peers([spec], "the peer")
        args.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if not gpu:
        print("No GPU: the peers are left out, and these CPU times say nothing about the kernels.")
    return run_jobs(jobs, args.out.resolve())


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *unused: sys.exit(1))  # so that it saves, and ends its workers
    sys.exit(main())
