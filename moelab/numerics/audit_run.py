"""`audit`: split a budget among the probes, call the sampler, and trust nothing that it does."""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from moelab.checks import INTEGERS, check_dtype, check_flags, check_int, check_number
from moelab.numerics.arguments import Gaps, as_gaps
from moelab.numerics.audit_probes import SHORT, Probe, make_probes
from moelab.numerics.audit_stats import LEVEL
from moelab.report import FAIL, NOT_RUN, PASS, UNSURE, Report, Result, one_line
from moelab.sampling.parameters import MAX_VOCABULARY

BUDGETS = {"cpu": 5.5e8, "cuda": 1e11}
_PER_CALL, _MOST_ROWS = {"cpu": 2**20, "cuda": 2**26}, 2**15  # logits and rows in a batch, by default
_MOST_GAPS = 8  # 8 tails at 1.5 LEVEL and six other checks at LEVEL: under one false alarm in 1000
_FLOOR = 0.01  # the part of the budget that an unaffordable probe still gets, so that it can fail
_BAD_ROWS = {"NaN row": math.nan, "+inf row": math.inf, "all -inf row": -math.inf}


@dataclass(frozen=True)
class Check(Result):
    """One verdict of an audit.

    `needs` is the budget from which the check can pass. A check that counts rare tokens has `observed` and
    `expected`. A tail check also has its `gap`, and an exact 99.995% `interval` for their true ratio.
    """

    draws: int = 0
    needs: float = 0
    p_value: float | None = None
    observed: int | None = None
    expected: float | None = None
    gap: float | None = None
    interval: tuple[float, float] | None = None

    def cells(self) -> dict[str, str]:
        return {
            "check": self.name,
            "verdict": self.verdict,
            "draws": f"{self.draws:,}",
            "evidence": self.detail,
        }


def audit(
    fn: Callable[[Tensor], Any],
    *,
    budget: float | None = None,
    vocab: int | None = None,
    gaps: Gaps = (10, 14, 18, 20),
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    batch: int | None = None,
    bad_rows: bool | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Report[Check]:
    """Test whether `fn` draws from the softmax of each row of logits [B,V], independently.

    `fn` returns B ids, as a tensor or array of shape [B] or [B,1], or a list.

    budget: logits to hand to `fn` in all, so draws times width. By default 5.5e8 on a CPU and 1e11 on CUDA.
    vocab: the width of every row. By default each check has the width that suits it.
    gaps: how far below the top logit to measure the tail. Each step of 1 costs e times the budget.
    batch: the most rows in a call.
    bad_rows: whether to try rows that have no distribution. By default only on a CPU, because on CUDA
        `torch.multinomial` answers them with an assertion that leaves the process without its GPU.
    seed: for torch's generators on the CPU and on `device`, which are afterwards put back as they were.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function from logits to ids, got {type(fn).__name__}")
    if budget is not None:
        check_number("budget", budget, 1e5, 1e14)
    if vocab is not None:
        check_int("vocab", vocab, SHORT, MAX_VOCABULARY)
    check_dtype(dtype)
    if batch is not None:
        check_int("batch", batch)
    check_int("seed", seed, 0)
    device = _as_device(device)
    gaps = as_gaps(gaps, _MOST_GAPS, 1, 30)
    check_int("the number of gaps", len(gaps), 1, _MOST_GAPS)
    bad_rows = device.type == "cpu" if bad_rows is None else bad_rows
    check_flags(bad_rows=bad_rows, progress=progress)
    budget = BUDGETS[device.type] if budget is None else float(budget)
    with torch.device("cpu"):
        probes = make_probes(vocab and int(vocab), sorted(set(gaps)), dtype)
    allotted = split_budget(budget, [probe.cost for probe in probes])
    sampler, checks = _Sampler(fn, device, batch), []
    style: dict[str, Any] = dict(unit=" logits", unit_scale=True, delay=2, leave=False)
    with tqdm(desc="audit", total=budget, disable=not progress, **style) as bar:
        for probe, (logits, needs) in zip(probes, allotted, strict=True):
            with _seeded(device, seed, probe.name):
                checks.append(_run(sampler, probe, logits // probe.rows.shape[1], needs, bar.update))
    for name, value in _BAD_ROWS.items():
        if bad_rows:
            with _seeded(device, seed, name):
                checks.append(Check(name, *_try_bad_row(sampler, value, vocab or SHORT, dtype), draws=1))
        else:
            why = " On CUDA they can trip an assertion that ends the process's use of the GPU."
            checks.append(
                Check(
                    name, NOT_RUN, "NaN and infinite rows need bad_rows=True." + why * (device.type == "cuda")
                )
            )
    notes = ["The sampler changes its input in place. Each call got its own copy."] * sampler.mutates
    settings = f"Budget {_short(budget)} logits, {str(dtype).removeprefix('torch.')} on {device}, seed {seed}"
    settings += ". False alarms: under 1 audit in 1000. Intervals: exact, at 99.995%."
    return Report("Audit", one_line(str(getattr(fn, "__name__", fn))), tuple(checks), tuple(notes), settings)


def split_budget(budget: float, costs: list[int]) -> list[tuple[int, float]]:
    """For each probe, the logits that it gets and a budget that would cover its cost. Cheapest go first."""
    given = [min(cost, int(_FLOOR * budget)) for cost in costs]
    spare, spent, needs = int(budget) - sum(given), 0, [0.0] * len(costs)
    for place, index in enumerate(sorted(range(len(costs)), key=costs.__getitem__), 1):
        extra = min(spare, costs[index] - given[index])
        given[index], spare, spent = given[index] + extra, spare - extra, spent + costs[index]
        enough = spent / (1 - _FLOOR * (len(costs) - place))
        unit = 10 ** (int(math.log10(enough)) - 1)
        needs[index] = float(math.ceil(enough / unit) * unit)
    return [(part + spare * part // spent, need) for part, need in zip(given, needs, strict=True)]


class _Fault(Exception):
    """The sampler gave no usable ids. The message is for the report."""


class _Raised(_Fault):
    pass


class _Sampler:
    def __init__(self, fn: Callable[[Tensor], Any], device: torch.device, batch: int | None) -> None:
        self.fn, self.device, self.batch, self.mutates = fn, device, batch, False

    def draw(self, rows: Tensor, which: Tensor, watch: bool = False) -> Tensor:
        """Ids on the CPU for a fresh copy of `rows[which]`. With `watch`, note whether the copy changes."""
        try:
            rows, picks = rows.to(self.device), which.to(self.device)
            logits = rows.index_select(0, picks)
            with torch.no_grad():
                result = self.fn(logits)
            result = result.cpu() if isinstance(result, Tensor) else result  # where CUDA's errors surface
            self.mutates |= watch and not torch.equal(logits, rows[picks])
        except Exception as error:
            raise _Raised(f"Raised {type(error).__name__}: {one_line(str(error))}") from error
        wanted = f"for {len(which):,} rows, where one integer id a row is expected."
        try:
            ids = torch.as_tensor(result.copy() if isinstance(result, np.ndarray) else result, device="cpu")
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise _Fault(f"Returned a {type(result).__name__} that holds no ids {wanted}") from error
        fits = ids.numel() == len(which) and ids.shape[1:] in ((), (1,))
        if not fits or ids.dtype not in (*INTEGERS, torch.uint64):
            raise _Fault(f"Returned {ids.dtype} of shape {list(ids.shape)} {wanted}")
        return ids.reshape(-1).long()

    def count(self, rows: Tensor, draws: int, advance: Callable[[int], object]) -> Tensor:
        """[R,V]: how often each token was drawn, the rows taking turns."""
        kinds, width = rows.shape
        step = min(self.batch or _MOST_ROWS, max(_PER_CALL[self.device.type] // width, kinds))
        counts = np.zeros(kinds * width, np.int64)
        for start in range(0, draws, step):
            which = np.arange(start, min(start + step, draws)) % kinds
            ids = self.draw(rows, torch.from_numpy(which), watch=start == 0).numpy()
            if len(outside := ids[(ids < 0) | (ids >= width)]):
                raise _Fault(f"Returned id {outside[0]} for a valid row, whose ids are 0 to {width - 1}.")
            np.add.at(counts, which * width + ids, 1)
            advance(len(ids) * width)
        return torch.from_numpy(counts).view(kinds, width)


def _run(
    sampler: _Sampler, probe: Probe, draws: int, needs: float, advance: Callable[[int], object]
) -> Check:
    try:
        counts = sampler.count(probe.rows, draws, advance)
    except _Fault as fault:
        return Check(probe.name, FAIL, str(fault), needs=needs)
    with torch.device("cpu"):
        evidence: dict[str, Any] = probe.judge(counts) if draws else {"detail": "Nothing drawn."}
    if evidence.get("p_value", 1) < LEVEL:
        verdict = FAIL
    elif draws >= probe.draws:
        verdict = PASS
        evidence["detail"] += f" Would catch {probe.flaw}."
    else:
        verdict = UNSURE
        evidence["detail"] += f" Needs {probe.draws:,} draws: budget={_short(needs)}."
    return Check(probe.name, verdict, draws=draws, needs=needs, **evidence)


def _try_bad_row(sampler: _Sampler, value: float, width: int, dtype: torch.dtype) -> tuple[str, str]:
    """A row with no distribution, between two rows that are sure of token 2, must not pass for a draw."""
    rows = torch.zeros(2, width, dtype=dtype, device="cpu")
    rows[0, 2] = 60
    rows[1, slice(None) if value == -math.inf else 5] = value
    which = torch.tensor([1, 0, 0] if sampler.batch in (1, 2) else [0, 1, 0], device="cpu")[: sampler.batch]
    try:
        if (sampler.draw(rows, which * 0) != 2).any():
            raise _Fault("It missed a token that leads by 60.")
    except _Fault as fault:
        return FAIL, f"Fails without the bad row too. {fault}"
    try:
        ids = sampler.draw(rows, which)
    except _Fault as fault:
        return PASS if isinstance(fault, _Raised) else FAIL, str(fault)
    token = int(ids[which == 1])
    if (ids[which == 0] != 2).any():
        return FAIL, "The valid rows beside it got wrong tokens."
    if token < 0:
        return PASS, f"Marked the row with {token}, and sampled the others."
    if value == math.inf and token == 5:
        return PASS, "Drew the token at +inf."
    return FAIL, f"Returned id {token} as if all were well. An error or a negative id is expected."


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int, name: str) -> Iterator[None]:
    """Each check has its own stream, so that its draws do not depend on the others'."""
    seed = int(np.random.SeedSequence([seed, zlib.crc32(name.encode())]).generate_state(1)[0])
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index])
    states = []
    with contextlib.suppress(RuntimeError):  # a GPU that the sampler has killed is reported by `_Sampler`
        for generator in generators:
            states.append(generator.get_state())
            generator.manual_seed(seed)
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):
            for generator, state in zip(generators, states, strict=False):
                generator.set_state(state)


def _as_device(device: torch.device | str) -> torch.device:
    kind, _, index = str(device).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if kind != "cuda" or (index or "0") not in map(str, range(gpus)):
        raise ValueError(f"device must be 'cpu' or one of this machine's {gpus} CUDA GPUs, got {device!r}")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _short(number: float) -> str:
    """As one would type it: 5.5e8."""
    return f"{number:.3g}".replace("e+0", "e").replace("e+", "e")
