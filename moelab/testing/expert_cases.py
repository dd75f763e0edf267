"""The cases for an experts function, in order. Those that can kill a process come last."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from moelab._compat import interpreting
from moelab.checks import check_flags
from moelab.quantized.formats import FORMATS
from moelab.report import Report
from moelab.testing.case import BASIC, CONVENTION, CORE, EXTRA, GRADIENTS, OPTIONAL, PLAIN, Case, CaseResult
from moelab.testing.expert_inputs import Inputs
from moelab.testing.experts import ExpertsJudge, QuantizedJudge
from moelab.testing.judge import TOLERANCES
from moelab.testing.problem import Problem
from moelab.testing.suite import Names, run_cases, select
from moelab.weights import ACTIVATIONS

FP8_ROUNDING = 0.12  # what is allowed for activations rounded to e4m3, each of which moves by up to 1/16


def check_experts(fn: Any, *, only: Names = None, skip: Names = None, **settings: Any) -> Report[CaseResult]:
    """Try `fn` on every case, and return a table of what passed and the smallest inputs that did not.

    `fn` is a `moelab.Backend`, a built-in backend's name, or a function of
    (x [T,H], gate_up [E,2I,H], down [E,H,I], ids [T,K], weights [T,K]) that returns [T,H], or a
    function of no arguments that does.

    only, skip: names of cases to run, or to leave out, with * as a wildcard.
    device="cpu", dtype=torch.float32, ids_dtype=torch.int64: of the inputs. The routing weights are fp32.
    hidden=128, width=256, num_experts=8, top_k=2, tokens=37: the sizes of all but a few cases.
    max_tokens=1024: the largest batch. One case has this size, and larger inputs are left out.
    activation="swiglu", interleaved=False: what `fn` computes, as in `run_experts`.
    bias=False: whether `fn` also takes gate_up_bias [E,2I] and down_bias [E,H].
    large=False: add a case with offsets past 2^31, for a GPU with about 25 GB free.
    tolerance: the relative error allowed in each row. By default it follows `dtype`.
    strict=False: count limits as failures.
    isolate: on a Linux CPU, run each case in a forked child, so that a crash is only a verdict.
        It is on by default under Triton's interpreter.
    seed=0: for the inputs. torch's own generators are left as they were.
    """
    judge = ExpertsJudge.of({"isolate": interpreting() and not isinstance(fn, str)} | settings)
    sizes = f"H={judge.hidden}, I={judge.width}, E={judge.num_experts}, K={judge.top_k}"
    cases = select(_cases(judge, judge.is_backend(fn)), only, skip)
    return run_cases(fn, judge, cases, skip, f"{judge.activation}, {sizes}")


def experts_cases(
    *, only: Names = None, skip: Names = None, backend: bool = False, **settings: Any
) -> list[Case]:
    """The cases of `check_experts`, for `pytest.mark.parametrize`. Call each with the function.

    `backend` says that they will get a `moelab.Backend` or a backend's name, which has further cases.
    """
    check_flags(backend=backend)
    cases = select(_cases(ExpertsJudge.of(settings), backend), only, skip)
    return [replace(case, backend=backend) for case in cases]


def _cases(judge: ExpertsJudge, backend: bool) -> list[Case]:
    y, dy = Inputs(judge, backward=False), Inputs(judge, backward=True)
    case = functools.partial(Case, judge)

    def back(name: str, *rest: Any) -> Case:
        return case(f"{GRADIENTS}: {name}", *rest)

    promised = CORE if backend else EXTRA  # a Backend that does not promise it declines
    given = f"given (x, gate_up, down, ids, weights{', gate_up_bias, down_bias' * judge.bias}) and "
    expects = f"It is {given * (not backend)}judged by activation={judge.activation!r}"
    if judge.activation != "relu2":
        expects += ", with gate and up rows in turn" if judge.interleaved else ", with the gate rows first"
    cases = [
        case(PLAIN, BASIC, y.plain, "Random tokens and routing.", advice=f"{expects}."),
        case("few tokens", CORE, y.few, "One token, and two."),
        case("small batches", CORE, y.small, "3, 4, 7 and 8 tokens."),
        case("empty experts", CORE, y.empty, "The first, last and other experts get no token."),
        case("tile edges", CORE, y.edges, "An expert's rows end at, and one past, a power of two."),
        case("many tokens", CORE, y.many_tokens, "T=max_tokens."),
        case(
            "large activations", CORE, y.loud, "Gates of up to 120 neither overflow nor meet a stray clamp."
        ),
        case("unwritten memory", CORE, y.ragged, "All that torch allocates starts as NaN.", judge.written),
        case("inputs unchanged", CORE, y.plain, "No input is written to.", judge.unchanged),
        case("held result", CONVENTION, y.several, "A later call leaves it alone.", judge.held),
        case("NaN rows", CORE, y.nan_row, "A NaN token stays NaN, and spoils no other."),
        case("NaN in idle experts", CONVENTION, y.nan_expert, "An expert that gets no token is not read."),
        case("same bits", OPTIONAL, y.crowded, "Every call gives the same bits.", judge.repeatable),
        case("batch invariance", promised, y.batch, "A token alone gets the same bits.", judge.invariant),
        case("odd counts", OPTIONAL, y.odd_counts, "E=11 with K=3, K=E, and a single expert."),
        case(GRADIENTS, CORE, dy.plain, "Of x, the routing weights, the matrices and any biases."),
        back("few tokens", CORE, dy.few, "One token, and two."),
        back("small batches", CORE, dy.small, "3, 4, 7 and 8 tokens."),
        back("empty experts", CORE, dy.empty, "An expert with no token gets exact zeros.", judge.written),
        back("tile edges", CORE, dy.edges, "The rest of a tile is not summed in.", judge.written),
        back("many tokens", CORE, dy.many_tokens, "T=max_tokens."),
        back("large activations", CORE, dy.loud, "Nor does the activation's slope overflow."),
        back("zero weights", CORE, dy.zero_weights, "A routing weight of 0 has a gradient."),
        back("inputs unchanged", CORE, dy.plain, "Nor is the output's gradient written to.", judge.unchanged),
        back("held result", CONVENTION, dy.several, "A later call leaves what it saved alone.", judge.held),
        back("NaN rows", CORE, dy.nan_row, "A NaN gradient reaches only its token's experts."),
        back("same bits", OPTIONAL, dy.crowded, "Every call gives the same bits.", judge.repeatable),
    ]
    risky: list[tuple[str, str, Callable[[Inputs], Iterable[Problem]], str]] = [
        (
            "many experts",
            OPTIONAL,
            Inputs.many_experts,
            "Up to E=264 with K=10, or E=32 for gradients on a CPU.",
        ),
        ("row strides", OPTIONAL, Inputs.padded, "Each input is a slice of a wider tensor."),
        ("transposed weights", OPTIONAL, Inputs.transposed, "The matrices are transposed views."),
        ("repeated ids", CONVENTION, Inputs.repeated, "A token names an expert twice; the weights add."),
        ("no tokens", OPTIONAL, Inputs.nothing, "T=0."),
        ("any strides", OPTIONAL, Inputs.strided, "Column-major, stepped, unaligned and broadcast."),
        ("odd widths", OPTIONAL, Inputs.odd_widths, "H and I are each one larger."),
        ("skipped ids", CONVENTION, Inputs.skipped, "Ids outside [0,E) add nothing, whatever their weight."),
    ]
    if judge.large:
        about = "These tokens repeated to T=40,000, with K=8 and H=7168."
        cases.append(case("offsets past 2^31", OPTIONAL, y.large, about, judge.tiled, shrinks=False))
    if backend:
        about = "It fills a strided `out`."
        cases += [
            case("out buffer", CORE, y.plain, about, judge.into_buffer, backend=True),
            *_variants(judge),
        ]
        risky.insert(0, ("no slots", CORE, Inputs.no_slots, "K=0."))
        risky.insert(0, ("narrow ids", CORE, Inputs.narrow, "int32, int8 and uint8 ids; fp16 weights."))
    for name, level, problems, about in risky:
        probe = judge.written if name in ("no slots", "no tokens", "skipped ids") else judge.right
        cases.append(case(name, level, functools.partial(problems, y), about, probe))
        cases.append(back(name, level, functools.partial(problems, dy), about, probe))
    return cases


def _variants(judge: ExpertsJudge) -> Iterator[Case]:
    """A layer may hand a backend any of these, whatever the check's settings are."""

    def case(name: str, own: ExpertsJudge, problems: Any, about: str) -> Case:
        inputs = functools.partial(problems, Inputs(own, backward=name.startswith(GRADIENTS)))
        advice = "A backend must compute this, or decline it in can_implement."
        return Case(own, name, CORE, inputs, about, advice=advice, backend=True)

    gated = "swiglu" if judge.activation == "relu2" else judge.activation
    reordered = replace(judge, activation=gated, interleaved=not judge.interleaved)
    variants = [
        ("biases", replace(judge, bias=True), Inputs.biased, "Both, each alone, and neither."),
        ("interleaved", reordered, Inputs.plain, "The other order of the gate and up rows."),
    ]
    for name in (name for name in ACTIVATIONS if name != judge.activation):
        own = replace(judge, activation=name, interleaved=judge.interleaved and name != "relu2")
        variants.append((f"activation {name}", own, Inputs.quiet_and_loud, "On usual gates, and large ones."))
    for name, own, problems, about in variants:
        yield from (case(twin, own, problems, about) for twin in (name, f"{GRADIENTS}: {name}"))
    for name, form in FORMATS.items():
        least = FP8_ROUNDING if form.bits == 8 else TOLERANCES[torch.float32]  # the scales are fp32
        own = replace(QuantizedJudge(**vars(judge), format=name), tolerance=max(judge.allowed, least))
        yield case(f"quantized {name}", own, Inputs.quantizable, "Both matrices are Quantized.")
