"""Who is timed. A contender takes a `Problem`'s tensors and returns the output, or a function that does."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab._compat import grouped_mm
from moelab.bench.problems import Problem
from moelab.bench.tables import OURS, VARIANTS
from moelab.experts import run_experts
from moelab.quantized.formats import FORMATS
from moelab.routing import Routing

Contender = Callable[..., Any]
Run = Callable[[], Tensor]

OWN = (OURS, *VARIANTS, "grouped", "dense", *FORMATS)  # the names under which moelab itself takes part


def ours(backend: str) -> Contender:
    def set_up(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Run:
        return functools.partial(run_experts, x, Routing(ids, weights), gate_up, down, backend=backend)

    return set_up


def torch_eager(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The experts on torch's grouped GEMM: sort the pairs, multiply twice, unsort and add."""
    chosen, order = torch.sort(ids.view(-1))
    every_expert = torch.arange(down.shape[0], dtype=ids.dtype, device=ids.device)
    stops = torch.searchsorted(chosen, every_expert, side="right", out_int32=True)
    rows = x[order // ids.shape[1]]
    gate, up = grouped_mm(rows, gate_up.transpose(1, 2), offs=stops).chunk(2, dim=1)
    y = grouped_mm(F.silu(gate) * up, down.transpose(1, 2), offs=stops)
    place = torch.empty_like(order).scatter_(0, order, torch.arange(ids.numel(), device=ids.device))
    return (y[place.view(ids.shape)] * weights.unsqueeze(2)).sum(dim=1).to(x.dtype)


def torch_compiled(*problem: Tensor) -> Run:
    """The same, with all that surrounds the GEMMs fused by `torch.compile` for exactly these sizes."""
    return functools.partial(_compile(tuple((t.shape, t.dtype) for t in problem)), *problem)


@functools.lru_cache(maxsize=1)
def _compile(sizes: object) -> Contender:
    """One compilation serves every routing of one size. The reset keeps us from dynamo's recompile limit."""
    torch.compiler.reset()
    return torch.compile(torch_eager, dynamic=False, fullgraph=True)  # fullgraph: raise, never run eagerly


def load_peers(specs: list[str], option: str) -> dict[str, Contender]:
    """Each "module:function" by its name. These attributes of a function are optional:

    label: its name in tables, plots and files, in place of the spec.
    versions: {project: version}, which the run records.
    format: what the `quantized` suite packs its matrices in, by default "fp8_block".
    joint: true of a sampler that measures top-p on the whole row, and not on what top-k keeps.
    """
    peers: dict[str, Contender] = {}
    for spec in dict.fromkeys(specs):
        peer = _load_peer(spec, option)
        name = str(getattr(peer, "label", spec))
        if name in peers or name in (*OWN, "torch", "torch-eager"):
            raise ValueError(f"{option} {spec} has the label {name!r}, which another contender has")
        peers[name] = peer
    return peers


def _load_peer(spec: str, option: str) -> Contender:
    module, _, name = spec.partition(":")
    if not module or not name:
        raise ValueError(f"{option} must be module:function, got {spec!r}")
    try:
        function = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise ValueError(f"{option} {spec} could not be loaded: {type(error).__name__}: {error}") from error
    if not callable(function):
        raise ValueError(f"{option} {spec} must be a function, got {type(function).__name__}")
    return function


def prepare(contender: Contender, problem: Problem) -> Run:
    """Do a contender's set-up, and return what is timed."""
    made = contender(*problem)
    return made if callable(made) else functools.partial(contender, *problem)
