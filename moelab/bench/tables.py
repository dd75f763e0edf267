"""The suites' names, and a run as text."""

import statistics
from collections.abc import Iterator
from typing import Any

Cell = dict[str, Any]
Results = dict[str, Any]

OURS, UNSEEDED, STAGED, FP8 = "moelab", "moelab-unseeded", "moelab-staged", "moelab-fp8"
CHECKED, UNSEEDED_CHECKED = "moelab-checked", "moelab-unseeded-checked"
VARIANTS = (UNSEEDED, STAGED, FP8, CHECKED, UNSEEDED_CHECKED)  # shown, but never counted as peers
EXPERT_SUITES = {
    "experts": "Experts: median us a call; speed-up over the fastest other contender",
    "dense": "Dense against grouped: median us a call; speed-up of grouped",
    "model": "Whole model, random weights, no graph: median us a forward; speed-up over transformers",
}
SAMPLER_SUITES = {
    "sampling": "Sampling: median us a call; speed-up over the fastest peer",
    "tail": "Tail: tokens drawn from the tail (over the number expected)",
}
SUITES = EXPERT_SUITES | SAMPLER_SUITES | {"all_to_all": "All-to-all: median us"}
SUITES["training"] = "Training, no graph: median us a forward and backward; speed-up over the fastest other"
SUITES["placement"] = "Placement, on the CPU: busiest rank over the mean, on held-out steps"
QUANTIZED_SUITES = {
    "quantized": "Quantised experts: median us a call (speed-up over moelab, which is unquantised)",
    "quantized_dense": "Dense against grouped, quantised: median us a call; speed-up of grouped",
}
SUITES |= QUANTIZED_SUITES
SUITES["eager"] = "No graph, by the wall clock: us a call in the best turn; speed-up over the fastest peer"
PLACEMENT_SIZES = ("layers", "experts", "ranks", "slots", "steps")
# Of the all_to_all suite's table: an entry's key, its heading and its format.
EXCHANGE_COLUMNS = (
    ("dispatch_us", "dispatch", ".1f"),
    ("dispatch_share", "of copy", ".1%"),
    ("combine_us", "combine", ".1f"),
    ("combine_share", "of copy", ".1%"),
    ("us", "round trip", ".1f"),
    ("eager_us", "no graph", ".1f"),
)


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
            "`python -m moelab.bench --show` prints a stored H100 run."
        )
    return text


def table_head(suite: str, cell: Cell) -> str:
    if suite == "eager":
        return f"\n{SUITES[suite]}\n{'call':<17}{'input':<13}{'tokens':>7}  speed-up"
    if suite == "all_to_all":
        ranks = f"{cell['ranks']} virtual ranks"
        if cell["backend"] != "virtual":
            ranks = f"{cell['ranks']} processes on {cell['backend']}, no graph, the slowest rank's time"
        names = "".join(f"{name:>11}" for _, name, _ in EXCHANGE_COLUMNS)
        return f"\n{SUITES[suite]}; {ranks}\n{'':<15}{names}"
    if suite == "training":
        names = "".join(f"{name:>11}" for name in ("us", "kept MiB", "peak MiB", "error"))
        return f"\n{SUITES[suite]}\n{'':<{2 + max(map(len, cell['contenders']))}}{names}"
    if suite == "placement":
        names = "".join(f"{name:>11}" for name in (*cell["contenders"], "excess cut", "seconds"))
        return f"\n{SUITES[suite]}\n{'traffic':<11}{''.join(f'{key:>8}' for key in PLACEMENT_SIZES)}{names}"
    if suite == "tail":
        names = "".join(f"  {name:>17}" for name in cell["contenders"])
        title = f"{SUITES[suite]}; {cell['vocab']:,} tokens, {cell['draws']:,} draws"
        return f"\n{title}\n{'gap':>4}{'expected':>12}{'+-':>7}{names}"
    if suite == "quantized":
        names = "".join(f"  {name:>15}" for name in cell["contenders"])
        return f"\n{SUITES[suite]}\n{'shape':<17}{'tokens':>7} {'routing':<9}{names}"
    names = "".join(f"  {name:>9}" for name in cell["contenders"])
    if suite == "sampling":
        title = f"{SUITES[suite]}; {cell['vocab']:,} tokens, temperature {cell['temperature']}"
        return f"\n{title}\n{'rows':<10}{'batch':>6} {'filter':<9}{'floor':>7}{names}  speed-up"
    kind = "format" if "format" in cell else "routing"
    return f"\n{SUITES[suite]}\n{'shape':<17}{'tokens':>7} {kind:<9}{'floor':>7}{names}  speed-up"


def table_row(cell: Cell, suite: str = "experts") -> str:
    own = {"tail": _tail_row, "all_to_all": _exchange_rows, "placement": _placement_row}
    own |= {"training": _training_rows, "quantized": _quantized_row, "eager": _eager_row}
    line = own[suite](cell) if suite in own else _timed_row(cell, suite)
    return "\n".join([line, *(f"    {note}" for note in _notes(cell))])


def _eager_row(cell: Cell) -> str:
    times = ", ".join(f"{name} {_time(entry)}" for name, entry in cell["contenders"].items())
    return f"{cell['call']:<17}{cell['input']:<13}{cell['tokens']:>7}{_times(cell['speedup']):>10}  {times}"


def _quantized_row(cell: Cell) -> str:
    line = f"{cell['shape']:<17}{cell['tokens']:>7} {cell['routing']:<9}"
    for name, entry in cell["contenders"].items():
        gain = f" ({_times(entry['speedup'])})" if "speedup" in entry else ""
        line += f"  {_time(entry) + gain:>{max(len(name), 15)}}"
    return line


def _exchange_rows(cell: Cell) -> str:
    lines = [f"{cell['shape']}, {cell['tokens']} token{'s' * (cell['tokens'] != 1)} a rank"]
    if "rows_sent" in cell:
        sizes = (f"{cell[f'{phase}_bytes'] / 1e6:.4g} MB" for phase in ("dispatch", "combine"))
        lines[0] += ": dispatch must move {}, and combine {}".format(*sizes)
    for name, entry in cell["contenders"].items():
        texts = (format(entry[key], form) if key in entry else "-" for key, _, form in EXCHANGE_COLUMNS)
        lines.append(f"  {name:<13}" + "".join(f"{text:>11}" for text in texts))
        if name == OURS and cell["speedup"] is not None:
            lines[-1] += f"  {_times(cell['speedup'])} over {cell['fastest_peer']}"
    return "\n".join(lines)


def _training_rows(cell: Cell) -> str:
    lines = [f"{cell['shape']}, {cell['tokens']} tokens, {cell['routing']}: floor {cell['floor_us']:.0f}"]
    width = max(map(len, cell["contenders"]))
    for name, entry in cell["contenders"].items():
        texts = [_time(entry) if entry.get("timed", True) else "not timed"]
        texts += [
            f"{entry[key] / 2**20:.1f}" if key in entry else "-" for key in ("kept_bytes", "peak_bytes")
        ]
        texts += ["-" if entry.get("error") is None else f"{entry['error']:.1e}"]
        lines.append(f"  {name:<{width}}" + "".join(f"{text:>11}" for text in texts))
        if name == OURS and cell["speedup"] is not None:
            lines[-1] += f"  {_times(cell['speedup'])} over {cell['fastest_peer']}"
    return "\n".join(lines)


def _placement_row(cell: Cell) -> str:
    line = f"{cell['traffic']:<11}" + "".join(f"{cell[key]:>8}" for key in PLACEMENT_SIZES)
    line += "".join(f"{entry['score']:>11.3f}" for entry in cell["contenders"].values())
    return f"{line}{cell['excess_cut']:>11.1%}{cell['contenders'][OURS]['seconds']:>11.2f}"


def _tail_row(cell: Cell) -> str:
    line = f"{cell['gap']:>4g}{cell['expected']:>12.2f}{cell['deviation']:>7.1f}"
    for name, entry in cell["contenders"].items():
        text = f"{entry['drawn']} ({entry['ratio']:.3f})" if "drawn" in entry else _time(entry)
        line += f"  {text:>{max(17, len(name))}}"
    return line


def _timed_row(cell: Cell, suite: str) -> str:
    entries = cell["contenders"]
    if suite == "sampling":
        line = f"{cell['rows']:<10}{cell['batch']:>6} {cell['filter']:<9}{cell['floor_us']:>7.1f}"
    else:
        floor = f"{cell['floor_us']:.0f}" if "floor_us" in cell else "-"
        kind = cell.get("format", cell.get("routing", "own"))
        line = f"{cell['shape']:<17}{cell['tokens']:>7} {kind:<9}{floor:>7}"
    line += "".join(f"  {_time(entry):>{max(9, len(name))}}" for name, entry in entries.items())
    line += f"  {_times(cell['speedup']):>8}"
    pair = list(entries.values())[:2]  # ours and torch; the JSON has everyone's
    if all("peak_bytes" in entry for entry in pair):
        line += "  MiB " + "/".join(f"{entry['peak_bytes'] / 2**20:.1f}" for entry in pair)
    if all(entry.get("error") is not None for entry in pair):
        line += "  error " + "/".join(f"{entry['error']:.1e}" for entry in pair)
    return line


def _notes(cell: Cell) -> Iterator[str]:
    no_graph = cell.get("no_graph", {})
    for name, entry in (*cell["contenders"].items(), *no_graph.items()):
        if "failure" in entry:
            yield f"{name}: {entry['failure']}"
        elif "reason" in entry:
            yield f"{name} cannot run: {entry['reason']}"
        elif entry.get("graph") is False:
            yield f"{name} waits for the host, so it was timed without a graph"
        elif entry.get("invalid"):
            yield f"{name}: {entry['invalid']} ids were outside the vocabulary"
        elif "difference" in entry:
            yield f"logits differ by {entry['difference']:.1e} from those of transformers' {cell['default']}"
    if no_graph:
        yield "wall time without a graph: " + ", ".join(f"{n} {_time(e)}" for n, e in no_graph.items())


def summary_lines(results: Results) -> list[str]:
    lines = [
        f"{group}: geometric mean {_times(row['geomean'])}, minimum {_times(row['minimum'])}, "
        f"over {row['compared']} of {row['cells']} cells"
        for group, row in (results["summary"] | summarize(results["sampling"], "rows")).items()
    ]
    if lines:
        lines.insert(0, "\nSpeed-up over the fastest other contender")
    return lines if results["complete"] else [*lines, "The run was cut short."]


def _time(entry: Cell) -> str:
    if "us" in entry:
        return f"{entry['us']:.1f}"
    return "failed" if entry.get("offered", True) else "-"


def _times(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"
