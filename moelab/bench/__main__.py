"""Time moelab's expert kernels beside torch's grouped GEMM, the hardware floor and anyone's kernel."""

import argparse
import datetime
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from moelab.bench import contenders, problems, results, suites, timing
from moelab.bench.problems import Shape
from moelab.bench.results import Cell, Results
from moelab.checks import check_int, why_not_triton

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
GPU_GRIDS = {
    "experts": (["qwen3-30b", "olmoe", "mixtral", "dsv3-tp8"], [1, 32, 512, 8192]),
    "dense": (["dsv3-tp8", "granite"], [2**power for power in range(10)]),
    "model": (["granite"], [1, 8192]),
}
CPU_GRID = (["tiny"], [1, 32, 512])
MAX_TOKENS = 2**20

Grids = dict[str, tuple[list[Shape], list[int]]]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m moelab.bench", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=results.SUITES, default=["experts"], help="default: experts")
    add("--shapes", nargs="+", metavar="SHAPE", help=f"H,I,E,K or one of {', '.join(problems.SHAPES)}")
    add("--tokens", nargs="+", type=int, metavar="T", help="batch sizes; each suite has its defaults")
    add("--routing", nargs="+", choices=problems.ROUTINGS, default=problems.ROUTINGS, help="default: all")
    add("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    add("--rounds", type=int, default=3, help="turns that each contender takes in a cell (default: 3)")
    add(
        "--peer",
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="also time function(x, gate_up, down, ids, weights), which returns the output or a function of "
        "no arguments that computes it; may be repeated",
    )
    add("--out", type=Path, default=Path("moelab-bench.json"), help="default: %(default)s")
    add("--show", nargs="?", const=results.STORED, metavar="FILE", help="print a saved run (default: H100)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of moelab's own backends failed or was wrong in any cell."""
    parser = make_parser()
    args = parser.parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    args.dtype = args.dtype or ("bf16" if device.type == "cuda" else "fp32")
    try:
        if args.show is not None:
            print(results.report(results.load_results(args.show)))
            return 0
        check_int("--rounds", args.rounds, high=100)
        grids = _plan(args, device)
        peers = {spec: contenders.load_peer(spec) for spec in args.peer}
        _check_out(args.out)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    dtype, routings = DTYPES[args.dtype], list(dict.fromkeys(args.routing))
    setting = suites.Setting(device, dtype, args.rounds, timing.measure_rates(dtype, device))
    run = _new_run(setting, args.dtype)
    print(results.heading(run), flush=True)

    def cells(suite: str, shapes: list[Shape], tokens: list[int]) -> Iterator[Cell]:
        if suite == "experts":
            return suites.experts_suite(setting, shapes, tokens, routings, peers)
        if suite == "dense":
            return suites.dense_suite(setting, shapes, tokens)
        return suites.model_suite(setting, tokens)

    total = sum(len(s) * len(t) * (len(routings) if n == "experts" else 1) for n, (s, t) in grids.items())
    done = 0
    with torch.no_grad(), tqdm(total=total, unit="cell", leave=False) as bar:
        for suite, grid in grids.items():
            for cell in cells(suite, *grid):
                run[suite].append(cell)
                done += 1
                run |= {"summary": results.summarize(run["experts"]), "complete": done == total}
                results.save(run, args.out)
                if len(run[suite]) == 1:
                    bar.write(results.table_head(suite, cell))
                bar.write(results.table_row(cell))
                sys.stdout.flush()
                bar.update()
    print(*results.summary_lines(run), f"Saved to {args.out}", sep="\n")
    entries = [pair for suite in grids for cell in run[suite] for pair in cell["contenders"].items()]
    return int(
        any("failure" in entry for name, entry in entries if name in (results.OURS, "grouped", "dense"))
    )


def _plan(args: argparse.Namespace, device: torch.device) -> Grids:
    """Each chosen suite's shapes and batch sizes. What cannot run is refused before anything is timed."""
    grids = {}
    for suite in args.suite:
        names, tokens = GPU_GRIDS[suite] if device.type == "cuda" else CPU_GRID
        if suite == "dense" and (reason := why_not_triton(device)):
            raise ValueError(f"--suite dense times Triton kernels, which cannot run: {reason}")
        if suite != "model":
            names = args.shapes or names
        elif importlib.util.find_spec("transformers") is None:
            raise ValueError("--suite model needs transformers: pip install 'moelab[transformers]'")
        shapes = list(dict.fromkeys(map(problems.parse_shape, names)))
        tokens = list(dict.fromkeys(args.tokens or tokens))
        for count in tokens:
            check_int("--tokens", count, high=MAX_TOKENS)
        for shape in shapes:
            _check_fits(shape, max(tokens), DTYPES[args.dtype], device)
        grids[suite] = (shapes, tokens)
    return grids


def _check_fits(shape: Shape, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
    """Counts the matrices, torch's intermediates and the float64 check, so it is a lower bound."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    scratch = tokens * shape.top_k * (shape.hidden + 2 * shape.width)
    needed = dtype.itemsize * (shape.experts * shape.expert_size + scratch)
    needed += 8 * tokens * (2 * shape.hidden + shape.experts)
    if needed > memory:
        raise ValueError(
            f"shape {shape.name} at {tokens} tokens needs at least {needed >> 30} GiB, "
            f"and the {device.type} device has {memory >> 30} GiB"
        )


def _check_out(path: Path) -> None:
    if path.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"--out must name a file, got {path}")
    if path.exists() and path.stat().st_size:
        try:
            results.load_results(path)
        except ValueError as error:
            raise ValueError(f"--out replaces only an earlier run, and {path} is something else") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"--out must be in a folder that can be written to, got {path}")


def _new_run(setting: suites.Setting, dtype: str) -> Results:
    gpu = setting.device.type == "cuda"
    versions = {"torch": str(torch.__version__)}
    for name in ("triton", "transformers"):
        if importlib.util.find_spec(name) is not None:
            versions[name] = importlib.import_module(name).__version__
    return {
        "format": results.FORMAT,
        "version": results.VERSION,
        "device": torch.cuda.get_device_name() if gpu else "CPU",
        "gpu": gpu,
        "date": datetime.date.today().isoformat(),
        "versions": versions,
        "dtype": dtype,
        "rates": setting.rates,
        "complete": False,
        "summary": {},
        **{suite: [] for suite in results.SUITES},
    }


if __name__ == "__main__":
    sys.exit(main())
