"""Time moelab's experts, sampler, all-to-all and planner beside torch, the floor and anyone's kernel."""

import argparse
import contextlib
import datetime
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from tqdm import tqdm

from moelab.bench import logits, problems, racing, results, samplers, tables, timing
from moelab.bench.contenders import OWN, load_peers
from moelab.bench.options import DTYPES, Suite, make_suites
from moelab.bench.tables import Results
from moelab.parallel.processes import Processes
from moelab.quantized.formats import FORMATS

TIMEOUT = 120  # seconds that a process waits for the others
PEER_OPTIONS = {
    "--peer": "also run function(x, gate_up, down, ids, weights), or in sampling and tail function(logits, "
    "temperature, top_k, top_p, seed), which returns the output or a function that computes it",
    "--sampler-peer": "eager: also run a sampler, as --peer does in sampling",
    "--memory-peer": "training: a peer whose gradients and memory count, but which is not timed",
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m moelab.bench", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=tables.SUITES, help="default: experts; with --show, all")
    add("--shapes", nargs="+", metavar="SHAPE", help=f"H,I,E,K or one of {', '.join(problems.SHAPES)}")
    add("--tokens", nargs="+", type=int, metavar="T", help="batch sizes; each suite has its defaults")
    add("--routing", nargs="+", choices=problems.ROUTINGS, default=problems.ROUTINGS, help="default: all")
    add("--dtype", choices=DTYPES, help="default: bf16 on a GPU, fp32 on a CPU")
    add("--formats", nargs="+", choices=FORMATS, help="quantized: all by default; quantized_dense: nvfp4")
    add("--rows", nargs="+", choices=logits.ROWS, default=logits.ROWS, help="sampling; default: all")
    add("--filters", nargs="+", choices=logits.FILTERS, default=logits.FILTERS, help="sampling; default: all")
    add("--vocab", type=int, metavar="V", help="sampling and tail; each has its default")
    add("--gaps", nargs="+", type=int, default=[14, 16, 18, 20, 30], help="tail; default: %(default)s")
    add("--draws", type=int, help="tail: draws for each gap (default on a GPU: 1,024,000)")
    add("--ranks", type=int, metavar="R", help="all_to_all: virtual ranks (default: 8; on a CPU 4)")
    add("--only", nargs="+", metavar="NAME", help="sampling and tail: run these contenders and no others")
    add("--rounds", type=int, help="turns that each contender takes in a cell (default: 3; sampling: 9)")
    for option, meaning in PEER_OPTIONS.items():
        add(
            option, action="append", default=[], metavar="MODULE:FUNCTION", help=f"{meaning}; may be repeated"
        )
    add("--out", type=Path, default=Path("moelab-bench.json"), help="default: %(default)s")
    add("--show", nargs="?", const=True, metavar="FILE", help="print a saved run (default: the stored ones)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of moelab's own backends failed or was wrong in any cell."""
    parser = make_parser()
    args = parser.parse_args(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    args.dtype = args.dtype or ("bf16" if device.type == "cuda" else "fp32")
    with _join_torchrun(device) as job:
        leader = job is None or 0 in job.held
        try:
            if args.show is not None:
                if leader:
                    print(_saved_reports(args.show, args.suite))
                return 0
            args.suite = args.suite or ["experts"]
            suites = make_suites(args, device, job)
            if leader:
                _check_out(args.out)
        except (ValueError, OSError) as error:
            parser.error(str(error))

        dtype = DTYPES[args.dtype]
        rates = timing.measure_rates(dtype, device) if leader else {}  # the others may share its device
        setting = racing.Setting(device, dtype, args.rounds or 3, job.roll_call(rates)[0] if job else rates)
        if leader:
            return _measure(suites, setting, args)
        with torch.no_grad():
            list(suites["all_to_all"].run(setting))
        return 0


def _saved_reports(show: str | Literal[True], wanted: list[str] | None) -> str:
    files = sorted(set(results.STORED.values())) if show is True else [Path(show)]
    runs = [results.load_results(file) for file in files]
    if wanted:
        blank: Results = {suite: [] for suite in tables.SUITES if suite not in wanted}
        blank |= {} if "experts" in wanted else {"summary": {}}
        runs = [run | blank for run in runs if any(run[suite] for suite in wanted)]
        if not runs:
            raise ValueError(f"--show found no run of --suite {' '.join(wanted)}")
    return "\n\n".join(map(tables.report, runs))


@contextlib.contextmanager
def _join_torchrun(device: torch.device) -> Iterator[Processes | None]:
    """The job's processes, on NCCL if each has a GPU of its own; None outside torchrun."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield None
        return
    gpus = torch.cuda.device_count()
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    try:
        job = Processes(None, TIMEOUT)
        yield job
        job.roll_call()  # nobody frees a workspace that a peer still reads
    except SystemExit:  # a refusal. After any other error NCCL could wait here for the other ranks.
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def _measure(suites: dict[str, Suite], setting: racing.Setting, args: argparse.Namespace) -> int:
    run = _new_run(setting, args.dtype)
    sampled = suites.keys() & {"eager", *tables.SAMPLER_SUITES}
    if sampled and (version := samplers.flashinfer_version(setting.device)):
        run["versions"]["flashinfer"] = version
    for specs in (args.peer, args.sampler_peer, args.memory_peer):
        for peer in load_peers(specs, "--peer").values():
            run["versions"] |= getattr(peer, "versions", {})
    print(tables.heading(run), flush=True)

    total, done = sum(suite.cells for suite in suites.values()), 0
    with torch.no_grad(), tqdm(total=total, unit="cell", leave=False) as bar:
        for suite in suites:
            for cell in suites[suite].run(setting):
                run[suite].append(cell)
                done += 1
                run |= {"summary": tables.summarize(run["experts"]), "complete": done == total}
                results.save(run, args.out)
                if len(run[suite]) == 1:
                    bar.write(tables.table_head(suite, cell))
                bar.write(tables.table_row(cell, suite))
                sys.stdout.flush()
                bar.update()
    print(*tables.summary_lines(run), f"Saved to {args.out}", sep="\n")
    entries = [pair for suite in suites for cell in run[suite] for pair in cell["contenders"].items()]
    return int(any("failure" in entry or entry.get("invalid") for name, entry in entries if name in OWN))


def _check_out(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"--out must name a file, got {path}")
    if path.exists() and path.stat().st_size:
        try:
            results.load_results(path)
        except ValueError as error:
            raise ValueError(f"--out replaces only an earlier run, and {path} is something else") from error
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"--out must be in a folder that can be written to, got {path}")


def _new_run(setting: racing.Setting, dtype: str) -> Results:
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
        **{suite: [] for suite in tables.SUITES},
    }


if __name__ == "__main__":
    sys.exit(main())
