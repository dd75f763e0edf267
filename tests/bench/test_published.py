"""The README and the manual quote the stored runs, in which every peer took part."""

import re
from pathlib import Path
from statistics import geometric_mean

import pytest

from moelab.bench import load_results

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGE = re.sub(r"\*\*| \([\w ]+\)", "", (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8"))
FORMATS = ("fp8", "fp8_block", "mxfp8", "nvfp4", "mxfp4")
PEERS = {
    "experts": {"torch", "vllm", "triton_kernels", "flashinfer", "sonicmoe", "deepgemm"},
    "training": {"torch", "sonicmoe", "liger"},
    "quantized": {"vllm", "deepgemm", "triton_kernels"},
    "sampling": {"torch", "vllm", "flashinfer", "flashinfer-gumbel", "flashinfer-cake"},
}


def stored(suite, **allowed):
    cells = load_results(suite=suite)[suite]
    return [cell for cell in cells if all(cell[key] in values for key, values in allowed.items())]


def times(cell, *names):
    return [cell["contenders"][name]["us"] for name in names]


@pytest.mark.parametrize(
    ("suite", "cells"), [("experts", 32), ("training", 8), ("quantized", 16), ("sampling", 30)]
)
def test_no_cell_or_peer_is_missing_or_failed(suite, cells):
    run = load_results(suite=suite)
    assert "H100" in run["device"] and run["complete"] and len(run[suite]) == cells
    for cell in stored(suite):
        assert PEERS[suite] <= cell["contenders"].keys()
        assert not any("failure" in entry for entry in cell["contenders"].values())


@pytest.mark.parametrize("suite", ["experts", "training"])
def test_the_tables_of_the_experts(suite):
    cells = stored(suite)
    for uniform, recorded in zip(cells[::2], cells[1::2], strict=True):
        row = [f"{us:.0f}" for us in times(uniform, "moelab", "torch", uniform["fastest_peer"])]
        assert " | ".join(row + [f"{cell['speedup']:.2f}" for cell in (uniform, recorded)]) in PAGE


def test_the_table_of_memory():
    for cell in stored("training", routing=["uniform"]):
        entries = [cell["contenders"][name] for name in ("moelab", "torch", "sonicmoe", "liger")]
        sizes = [entry[key] for key in ("kept_bytes", "peak_bytes") for entry in entries]
        assert " | ".join(f"{size / 2**20:.0f}" for size in sizes) in PAGE


def test_the_tables_of_the_formats():
    for cell in stored("quantized"):
        entries = [cell["contenders"][name] for name in FORMATS]
        entries += [cell["peers"][name] for name in ("fp8_block", "mxfp4")]
        gains = " | ".join(f"{entry['speedup']:.2f}" for entry in entries)
        assert f"{cell['contenders']['moelab']['us']:.0f} | {gains}" in PAGE
    for tokens in (1, 32, 8192):
        cells = [cell["contenders"] for cell in stored("quantized", tokens=[tokens])]
        means = [f"{geometric_mean(cell[name]['speedup'] for cell in cells):.2f}" for name in FORMATS]
        assert " | ".join(means) in PAGE and "x | ".join(means) in README


def test_the_tables_of_the_samplers():
    for cell in stored("sampling", rows=["zipf"]):
        ours, theirs = times(cell, "moelab", cell["fastest_peer"])
        assert f"{ours:.1f} against {theirs:.1f}: {theirs / ours:.2f}" in PAGE
    tail = [cell["contenders"] for cell in stored("tail")]
    for name in tail[0]:
        assert " | ".join(f"{entries[name]['drawn']:,}" for entries in tail) in PAGE


def test_the_tables_with_no_graph():
    run = load_results(suite="eager")
    assert "H100" in run["device"] and run["complete"] and len(run["eager"]) == 11
    peers = {"run_experts": {"vllm", "triton_kernels", "flashinfer"}, "sample": {"vllm", "flashinfer"}}
    for cell in run["eager"]:
        assert all(times(cell, *peers.get(cell["call"], ())))
        ours, theirs = times(cell, "moelab", cell["fastest_peer"])
        assert f"| {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f} |" in PAGE
        assert f"{theirs / ours:.2f}x" in README
    defaults = [
        times(cell, cell["fastest_peer"], "moelab-unseeded-checked")
        for cell in stored("eager", call=["sample"])
    ]
    assert ", ".join(f"{theirs / ours:.2f}x" for theirs, ours in defaults) in README


def test_the_readmes_headlines():
    rows = [stored("experts", routing=["uniform"], tokens=tokens) for tokens in ([1], [32, 512], [8192])]
    rows += [stored("training", routing=["uniform"])]
    rows += [[cell["peers"][name] for cell in stored("quantized")] for name in ("fp8_block", "mxfp4")]
    for filters in (["none"], ["k50", "p0.9", "k50-p0.9", "k1000"]):
        rows += [stored("sampling", rows=["zipf"], filter=filters)]
    gains = [[cell["speedup"] for cell in row] for row in rows]
    want = [tuple(f"{figure(row):.2f}" for figure in (geometric_mean, min, max)) for row in gains]
    assert re.findall(r"([\d.]+)x, from ([\d.]+)x to ([\d.]+)x", README) == want
