"""The three suites for experts. Each yields one cell, a dict ready for JSON, at a time."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moelab.bench import contenders, problems, timing
from moelab.bench.contenders import Contender, Run
from moelab.bench.problems import Shape
from moelab.bench.racing import (
    Setting,
    describe,
    finite,
    grid,
    noting_failure,
    own_entrants,
    race,
    speedup,
    take_turns,
)
from moelab.bench.tables import OURS, Cell
from moelab.hf.experts import accelerate


def experts_suite(
    setting: Setting,
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    routings: Sequence[str],
    peers: Mapping[str, Contender],
) -> Iterator[Cell]:
    """`run_experts` against torch's grouped GEMM and the peers."""
    entrants = own_entrants(setting)
    for cell, problem in grid(setting, shapes, tokens, routings):
        cell["contenders"] = race({**entrants, **peers}, problem, setting.rounds)
        cell |= speedup(cell["contenders"], OURS)
        if cell["tokens"] == 1 and setting.device.type == "cuda":
            pair = {OURS: entrants[OURS], "torch-eager": contenders.torch_eager}
            cell["no_graph"] = race(pair, problem, setting.rounds, wall=True)
        yield cell


def dense_suite(setting: Setting, shapes: Sequence[Shape], tokens: Sequence[int]) -> Iterator[Cell]:
    """Every expert on every token against the grouped kernels, on uniform routing."""
    entrants = {"grouped": contenders.ours("triton"), "dense": contenders.ours("dense")}
    for cell, problem in grid(setting, shapes, tokens, ["uniform"]):
        cell["contenders"] = race(entrants, problem, setting.rounds)
        yield cell | speedup(cell["contenders"], "grouped")


def model_suite(setting: Setting, tokens: Sequence[int]) -> Iterator[Cell]:
    """One eager forward of a random Granite 1B (on a CPU, a toy), as transformers runs it and accelerated."""
    from transformers import AutoModelForCausalLM, GraniteMoeConfig

    name, layers, vocab = ("granite", 24, 49155) if setting.device.type == "cuda" else ("tiny", 2, 256)
    shape = problems.SHAPES[name]
    config = GraniteMoeConfig(
        hidden_size=shape.hidden,
        intermediate_size=shape.width,
        num_local_experts=shape.experts,
        num_experts_per_tok=shape.top_k,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        vocab_size=vocab,
        max_position_embeddings=max(tokens),
        tie_word_embeddings=True,
        # Granite's own. They keep attention from making all tokens alike, and so their routes.
        embedding_multiplier=12.0,
        attention_multiplier=0.015625,
        residual_multiplier=0.22,
    )
    torch.manual_seed(0)
    with setting.device:
        stock = AutoModelForCausalLM.from_config(config, dtype=setting.dtype).eval()
    fast = copy.deepcopy(stock)
    accelerate(fast)

    def logits(model: Any, ids: Tensor) -> Tensor:
        return model(ids, use_cache=False).logits

    for count in tokens:
        ids = torch.randint(vocab, (1, count), device=setting.device)
        models = {OURS: fast, "transformers": stock}
        runs: dict[str, Run] = {key: functools.partial(logits, model, ids) for key, model in models.items()}
        entries: dict[str, Cell] = {key: {} for key in runs}
        with noting_failure(entries[OURS]):
            want = runs["transformers"]().float()
            entries[OURS]["difference"] = finite(((runs[OURS]() - want).norm() / want.norm()).item())
            del want
            if entries[OURS]["difference"] is None:
                raise ArithmeticError("the logits are not finite")
        take_turns(runs, entries, setting.rounds, lambda run: timing.wall_time(run, setting.device))
        cell = describe(shape, count) | {"layers": layers, "default": stock.config._experts_implementation}
        yield cell | {"contenders": entries} | speedup(entries, OURS)
