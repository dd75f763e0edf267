"""The suites' names, and a run as text."""

import statistics
from collections.abc import Iterator
from typing import Any

Cell = dict[str, Any]
Results = dict[str, Any]
Row = dict[str, str]  # each column's heading and text

OURS, UNSEEDED, STAGED, FP8 = "moelab", "moelab-unseeded", "moelab-staged", "moelab-fp8"
CHECKED, UNSEEDED_CHECKED = "moelab-checked", "moelab-unseeded-checked"
VARIANTS = (UNSEEDED, STAGED, FP8, CHECKED, UNSEEDED_CHECKED)  # shown, but never counted as peers

# Each suite's title, which its first cell fills in.
SUITES = {
    "experts": "Experts: median us a call; speed-up over the fastest other contender",
    "eager": "No graph, by the wall clock: us a call in the best turn; speed-up over the fastest peer",
    "record": "Recording, by the wall clock: us a call in the best turn; its speed over the unrecorded one",
    "dense": "Dense against grouped: median us a call; speed-up of grouped",
    "model": "Whole model, random weights, no graph: median us a forward; speed-up over transformers",
    "sampling": "Sampling, {vocab:,} logits, temperature {temperature}: median us; speed-up over the peers",
    "tail": "Tail: tokens drawn from the tail (over the number expected); {vocab:,} tokens, {draws:,} draws",
    "all_to_all": "All-to-all: median us; tokens on each rank",
    "training": "Training: median us a forward and backward; speed-up over the fastest other",
    "placement": "Placement, on the CPU: busiest rank over the mean, on held-out steps",
    "quantized": "Quantised experts: median us a call (speed-up over moelab, which is unquantised)",
    "quantized_dense": "Dense against grouped, quantised: median us a call; speed-up of grouped",
}
EXPERT_SUITES, SAMPLER_SUITES = ("experts", "dense", "model"), ("sampling", "tail")

# The keys of a cell that begin its rows.
LABELS = dict.fromkeys(("experts", "dense", "training", "quantized"), ("shape", "tokens", "routing")) | {
    "eager": ("call", "input", "tokens"),
    "record": ("call", "input", "tokens"),
    "model": ("shape", "tokens"),
    "sampling": ("rows", "batch", "filter"),
    "tail": ("gap",),
    "all_to_all": ("shape", "tokens"),
    "placement": ("traffic", "layers", "experts", "ranks", "slots", "steps"),
    "quantized_dense": ("shape", "tokens", "format"),
}
ALIGNMENT = {"shape": "<16", "call": "<16", "input": "<12", "contender": ">28"}


def summarize(cells: list[Cell], by: str = "routing") -> dict[str, Cell]:
    """For each value of `by`: the speed-ups' geometric mean and minimum, and how many cells have one."""
    summary = {}
    for group in dict.fromkeys(cell[by] for cell in cells):
        mine = [cell["speedup"] for cell in cells if cell[by] == group]
        known = [speedup for speedup in mine if speedup is not None]
        summary[group] = {
            "cells": len(mine),
            "compared": len(known),
            "geomean": statistics.geometric_mean(known) if known else None,
            "minimum": min(known, default=None),
        }
    return summary


def report(results: Results) -> str:
    lines = [heading(results)]
    for suite in SUITES:
        if cells := results[suite]:
            lines += [table_head(suite, cells[0]), *(table_row(cell, suite) for cell in cells)]
    return "\n".join([*lines, *summary_lines(results)])


def heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    rates = results["rates"]
    text = (
        f"{results['device']}, {results['date']}; {versions}\n"
        f"Measured ceilings: copy {rates['bytes_per_s'] / 1e9:.0f} GB/s, "
        f"{results['dtype']} GEMM {rates['flops_per_s'] / 1e12:.3g} TFLOP/s"
    )
    if not results["gpu"]:
        text += (
            "\nNo GPU: these CPU times say nothing about the Triton kernels. "
            "`python -m moelab.bench --show` prints the stored GPU runs."
        )
    return text


def table_head(suite: str, cell: Cell) -> str:
    title = SUITES[suite].format(**cell)
    if suite == "all_to_all":
        real = f"processes on {cell['backend']}, no graph, the slowest rank's time"
        title += f"; {cell['ranks']} {'virtual ranks' if cell['backend'] == 'virtual' else real}"
    return f"\n{title}\n" + _line({name: name for name in _rows(cell, suite)[0]}, suite)


def table_row(cell: Cell, suite: str) -> str:
    lines = [_line(row, suite) for row in _rows(cell, suite)]
    return "\n".join([*lines, *(f"    {note}" for note in _notes(cell))])


def _line(row: Row, suite: str) -> str:
    least = 16 if suite in ("tail", "quantized") else 9  # those two add a ratio to each figure
    texts = (format(text, ALIGNMENT.get(name, f">{max(len(name), least)}")) for name, text in row.items())
    return "  ".join(texts).rstrip()


def _rows(cell: Cell, suite: str) -> list[Row]:
    """A row for each contender where it has several figures, and otherwise one row for them all."""
    entries = cell["contenders"]
    row = {key: str(cell[key]) for key in LABELS[suite]}
    if "floor_us" in cell and suite != "quantized":
        row["floor"] = f"{cell['floor_us']:.1f}"
    if suite in ("eager", "training", "all_to_all"):
        rows = {name: row | {"contender": name} | _figures(entry, suite) for name, entry in entries.items()}
        return [own | {"speed-up": _times(cell["speedup"]) * (name == OURS)} for name, own in rows.items()]
    if suite == "tail":
        row |= {"expected": f"{cell['expected']:.2f}", "+-": f"{cell['deviation']:.1f}"}
    row |= {name: _outcome(entry) for name, entry in entries.items()}
    for format, against in cell.get("peers", {}).items():
        peer = against["fastest_peer"]
        row[f"{format} over its fastest peer"] = _times(against["speedup"]) + f" ({peer})" * bool(peer)
    if suite == "placement":
        row |= {"excess cut": f"{cell['excess_cut']:.1%}", "seconds": f"{entries[OURS]['seconds']:.2f}"}
    if suite not in ("tail", "placement", "quantized"):
        row["speed-up"] = _times(cell["speedup"])
    if suite in ("experts", "dense", "quantized_dense"):
        pair = list(entries.values())[:2]  # ours and torch; the JSON has everyone's
        row["MiB".rjust(13)] = "/".join(_mib(entry, "peak_bytes") for entry in pair)
        row["error".rjust(15)] = "/".join(_figure(entry, "error", ".1e") for entry in pair)
    return [row]


def _figures(entry: Cell, suite: str) -> Row:
    if suite == "all_to_all":
        row = {"round trip": _outcome(entry), "no graph": _figure(entry, "eager_us", ".1f")}
        for phase in ("dispatch", "combine"):
            row[phase] = _figure(entry, f"{phase}_us", ".1f")
            row[f"{phase} of copy"] = _figure(entry, f"{phase}_share", ".1%")
        return row
    row = {"us": _outcome(entry), "error": _figure(entry, "error", ".1e")}
    if suite == "training":
        row |= {"kept MiB": _mib(entry, "kept_bytes"), "peak MiB": _mib(entry, "peak_bytes")}
    return row


def _outcome(entry: Cell) -> str:
    if "score" in entry:
        return f"{entry['score']:.3f}"
    if "drawn" in entry:
        return f"{entry['drawn']} ({entry['ratio']:.3f})"
    if "us" in entry:
        return f"{entry['us']:.1f}" + (f" ({_times(entry['speedup'])})" if "speedup" in entry else "")
    return "failed" if "failure" in entry else "not timed" if "timed" in entry else "-"


def _notes(cell: Cell) -> Iterator[str]:
    no_graph = cell.get("no_graph", {})
    for name, entry in (*cell["contenders"].items(), *no_graph.items()):
        if "failure" in entry:
            yield f"{name}: {entry['failure']}"
        elif "reason" in entry:
            yield f"{name} cannot run: {entry['reason']}"
        elif entry.get("graph") is False:
            yield f"{name} waits for the host, so it was timed without a graph"
        elif entry.get("joint"):
            yield f"{name} measures top-p on the whole row, so it may keep more tokens"
        elif entry.get("invalid"):
            yield f"{name}: {entry['invalid']} ids were outside the vocabulary"
        elif "difference" in entry:
            yield f"logits differ by {entry['difference']:.1e} from those of transformers' {cell['default']}"
    if no_graph:
        yield "wall time without a graph: " + ", ".join(f"{n} {_outcome(e)}" for n, e in no_graph.items())
    if "rows_sent" in cell:
        dispatch, combine = cell["dispatch_bytes"] / 1e6, cell["combine_bytes"] / 1e6
        yield f"dispatch must move {dispatch:.4g} MB, and combine {combine:.4g} MB"


def summary_lines(results: Results) -> list[str]:
    lines = [
        f"{group}: geometric mean {_times(row['geomean'])}, minimum {_times(row['minimum'])}, "
        f"over {row['compared']} of {row['cells']} cells"
        for group, row in (results["summary"] | summarize(results["sampling"], "rows")).items()
    ]
    if lines:
        lines.insert(0, "\nSpeed-up over the fastest other contender")
    return lines if results["complete"] else [*lines, "The run was cut short."]


def _figure(entry: Cell, key: str, form: str) -> str:
    return "-" if entry.get(key) is None else format(entry[key], form)


def _mib(entry: Cell, key: str) -> str:
    return f"{entry[key] / 2**20:.1f}" if key in entry else "-"


def _times(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"
