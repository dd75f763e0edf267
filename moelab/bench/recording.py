"""The `record` suite: an accelerated model inside `record` and outside it, by the wall clock."""

import functools
from collections.abc import Callable, Iterator

import torch

from moelab.bench import models, racing, timing
from moelab.bench.tables import OURS, Cell
from moelab.hf.recording import record
from moelab.traces.trace import ids_of

CELLS = 3


def record_suite(setting: racing.Setting) -> Iterator[Cell]:
    gpu = setting.device.type == "cuda"
    granite, pair = models.make_granites(setting)
    model = pair[OURS]
    batch = torch.randint(model.config.vocab_size, (8, 1024 if gpu else 16), device=setting.device)
    new, generate = 32 if gpu else 2, functools.partial(models.generate, model, batch[:1, :16])
    jobs: dict[str, tuple[Callable[[], object], int]] = {
        "forward": (lambda: model.model(batch), batch.numel()),
        "generate": (lambda: generate(new), 15 + new),
        "static generate": (lambda: generate(2 * new, cache_implementation="static"), 15 + 2 * new),
    }

    def recorded(job: Callable[[], object], tokens: int) -> None:
        with record(model) as recording:
            job()
        if len(ids_of(recording.trace)) != tokens:
            raise ValueError(f"expected {tokens} tokens, got {recording.trace!r}")

    for call, (job, tokens) in jobs.items():
        runs: dict[str, Callable[[], object]] = {
            OURS: functools.partial(recorded, job, tokens),
            "unrecorded": job,
        }
        entries: dict[str, Cell] = {name: {} for name in runs}
        racing.take_turns(
            runs, entries, setting.rounds, lambda run: timing.mean_wall_time(run, setting.device, 1, 2)
        )
        yield {"call": call, "input": granite.name, "tokens": tokens, **racing.best_turns(entries)}
