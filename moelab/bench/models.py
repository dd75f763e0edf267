"""A random Granite 1B (on a CPU, a toy), as transformers runs it and accelerated."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moelab._compat import experts_implementation
from moelab.bench import problems, racing, timing
from moelab.bench.tables import OURS, Cell
from moelab.hf.experts import accelerate


def model_suite(setting: racing.Setting, tokens: Sequence[int]) -> Iterator[Cell]:
    """One eager forward, with no cache."""
    shape, pair = make_granites(
        setting,
        max_position_embeddings=max(tokens),
        tie_word_embeddings=True,
        # Granite's own. They keep attention from making all tokens alike, and so their routes.
        embedding_multiplier=12.0,
        attention_multiplier=0.015625,
        residual_multiplier=0.22,
    )
    config, clock = pair[OURS].config, functools.partial(timing.wall_time, device=setting.device)
    for count in tokens:
        ids = torch.randint(config.vocab_size, (1, count), device=setting.device)
        cell = racing.describe(shape, count) | {"layers": config.num_hidden_layers}
        cell |= race(pair, _logits, ids, setting.rounds, clock)
        yield cell | racing.speedup(cell["contenders"], OURS)


def make_granites(setting: racing.Setting, **options: Any) -> tuple[problems.Shape, dict[str, Any]]:
    """The experts' shape, and the two contenders' copies of one model. `options` go to its config."""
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
        **options,
    )
    torch.manual_seed(0)
    with setting.device:
        stock = AutoModelForCausalLM.from_config(config, dtype=setting.dtype).eval()
    return shape, {OURS: accelerate(copy.deepcopy(stock)), "transformers": stock}


def race(
    pair: Mapping[str, Any],
    job: Callable[[Any, Tensor], object],
    ids: Tensor,
    rounds: int,
    clock: racing.Clock,
) -> Cell:
    """Compare the two models' logits for `ids`, then time `job(model, ids)` on each."""
    entries: dict[str, Cell] = {name: {} for name in pair}
    with racing.noting_failure(entries[OURS]):
        got, want = (_logits(model, ids).float() for model in pair.values())
        entries[OURS]["difference"] = racing.finite(((got - want).norm() / want.norm()).item())
        if entries[OURS]["difference"] is None:
            raise ArithmeticError("the logits are not finite")
    runs = {name: functools.partial(job, model, ids) for name, model in pair.items()}
    racing.take_turns(runs, entries, rounds, clock)
    return {"default": experts_implementation(pair["transformers"].config), "contenders": entries}


def generate(model: Any, prompt: Tensor, new: int, **options: Any) -> None:
    model.generate(prompt, max_new_tokens=new, min_new_tokens=new, do_sample=False, **options)


def _logits(model: Any, ids: Tensor) -> Tensor:
    return model(ids, use_cache=False).logits
