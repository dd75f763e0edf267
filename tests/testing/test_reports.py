"""Limits, crashes, the table, and the cases under pytest."""

import html.parser
import re
import subprocess
import sys
import unittest

import numpy as np
import pytest
import torch

import moelab
from moelab._compat import interpreting
from moelab.quantized.formats import FORMATS
from moelab.testing import check_experts, check_routing, experts_cases, routing_cases
from moelab.testing.judge import Judge
from moelab.weights import ACTIVATIONS
from tests.testing import kernels as k

QUICK = k.SMALL | {"max_tokens": 17}
VARIANTS = (
    "biases",
    "interleaved",
    *(f"activation {name}" for name in ACTIVATIONS[1:]),
    *(f"quantized {name}" for name in FORMATS),
)


class Mine(moelab.Backend):
    def __init__(self, fn=k.sound):
        self.fn = fn

    def can_implement(self, x, weights):
        biased = weights.gate_up_bias is not None or weights.down_bias is not None
        if biased or weights.quantized or weights.interleaved or weights.activation != "swiglu":
            return "plain SwiGLU only"

    def run_moe(self, x, scales, routing, weights, *, out=None):
        return self.fn(x, weights.gate_up, weights.down, *routing)


def with_verdict(report, verdict):
    return {name for name, found in report.verdicts.items() if found == verdict} - {"batch invariance"}


def test_a_kernel_with_limits_passes_once_the_settings_suit_it():
    shapes = set()

    @torch.no_grad()
    def picky(x, gate_up, down, ids, weights):
        shapes.add(down.shape[1:])
        assert x.dtype == torch.bfloat16 and ids.dtype == torch.int32, "bf16 and int32 only"
        assert x.shape[1] % 16 == 0, "H must be aligned"
        return k.sound(x, gate_up, down, ids, weights), "and some statistics"

    report = check_experts(picky, **QUICK)
    assert not report and "bf16 and int32 only" in report["plain"].detail
    assert isinstance(report["plain"].error, AssertionError)
    assert {result.verdict for result in report.results[1:]} == {"not run"}

    settings = QUICK | {"dtype": torch.bfloat16, "ids_dtype": torch.int32}
    report = check_experts(picky, **settings)
    assert report and with_verdict(report, "limit") == {"odd widths", "gradients"}
    assert with_verdict(report, "not run") == {name for name in report.verdicts if "gradients:" in name}
    assert shapes == {(16, 32), (17, 33)}
    assert check_experts(picky, **settings, strict=True, only="odd widths").failed == ("odd widths",)


def test_an_exception_on_an_ordinary_input_is_a_failure_and_shrinks_only_to_the_same_one():
    def fragile(x, gate_up, down, ids, weights):
        assert ids.shape[1] == 2, "K must be 2"
        assert len(x) < 20, f"{len(x)} tokens overflow"
        return k.sound(x, gate_up, down, ids, weights)

    report = check_experts(fragile, **k.SMALL, only="*tile edges")
    assert report.failed == ("tile edges", "gradients: tile edges")
    assert report["tile edges"].smallest.startswith("T=20, K=2")


def test_a_backend_must_keep_the_contract_but_may_decline():
    class Aligned(Mine):
        def can_implement(self, x, weights):
            return "H must be aligned" if x.shape[1] % 16 else super().can_implement(x, weights)

    report = check_experts(Aligned(torch.no_grad()(k.reads_expert_minus_one)), **QUICK)
    assert report.failed == ("skipped ids",) and report["skipped ids"].rerun(Mine())
    assert with_verdict(report, "limit") == {"odd widths", "gradients", "out buffer", *VARIANTS}
    assert report["odd widths"].detail == "Declined: H must be aligned"
    assert check_experts(Mine(k.needs_a_token), **QUICK, only="no tokens").failed


def test_neighbours_declined_for_one_reason_share_a_row():
    report = check_experts(Mine(), **QUICK, only=["plain", "out buffer", *VARIANTS])
    (row,) = [line for line in repr(report).splitlines() if "plain SwiGLU only" in line]
    assert all(name in row for name in VARIANTS) and "out buffer" not in row
    assert f"1 passed, {len(VARIANTS) + 1} at a limit" in repr(report)


@pytest.mark.filterwarnings("error")
def test_a_planned_overflow_brings_no_warning_from_numpy():
    def in_numpy(*inputs):
        return k.sound(*inputs, silu=lambda gate: gate / (1 + torch.from_numpy(np.exp(-gate.numpy()))))

    assert check_experts(in_numpy, **QUICK, only="large activations")


def test_a_backend_fails_what_it_neither_computes_nor_declines():
    class Careless(Mine):
        def can_implement(self, x, weights):
            return None

    report = check_experts(Careless(), **QUICK, skip="gradients*")
    assert report.failed == VARIANTS
    assert all("decline it in can_implement" in report[name].detail for name in VARIANTS)


def test_a_declined_input_does_not_excuse_the_next():
    class Forgetful(Mine):
        def can_implement(self, x, weights):
            return None if weights.gate_up_bias is None else "it has no biases"

    result = check_experts(Forgetful(), **QUICK, only="biases")["biases"]
    assert result.verdict == "fail" and "down_bias" in result.inputs and "gate_up_bias" not in result.inputs


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fault", [None, "one expert's matrices", "a fifth too much"])
def test_a_quantized_case_tells_right_from_wrong(name, fault):
    class Unpacking(moelab.Backend):
        def run_moe(self, x, scales, routing, weights, *, out=None):
            gate_up, down = (matrices.dequantize(x.dtype) for matrices in (weights.gate_up, weights.down))
            down = {None: down, "one expert's matrices": down[:1].expand_as(down)}.get(fault, 1.2 * down)
            return k.sound(x, gate_up, down, *routing)

    assert bool(check_experts(Unpacking(), **QUICK, only=f"quantized {name}")) == (fault is None)


@pytest.mark.parametrize("answer", [True, False])
def test_can_implement_must_give_a_reason_or_none(answer):
    backend = Mine()
    backend.can_implement = lambda x, weights: answer
    assert "can_implement must return None" in check_experts(backend, **QUICK)["plain"].detail


def test_cases_for_a_function_refuse_a_backend_and_the_reverse():
    for backend, fn in ((False, Mine()), (True, k.sound)):
        (case,) = experts_cases(**QUICK, only="plain", backend=backend)
        with pytest.raises(TypeError, match=rf"experts_cases\(backend={not backend}\)"):
            case(fn)


def test_a_wrong_plain_case_stops_the_rest_and_names_the_settings():
    for report, setting in (
        (check_experts(k.swaps_gate_and_up, **QUICK), "activation='swiglu', with the gate rows first"),
        (check_routing(k.forgets_to_renormalise), "normalize=True"),
    ):
        assert report.failed == ("plain",) and setting in report["plain"].detail
        assert {result.verdict for result in report.results[1:]} == {"not run"}


def test_a_wrong_signature_is_told_the_arguments():
    detail = check_experts(k.sound, **QUICK, bias=True)["plain"].detail
    assert "were given. It is given (x, gate_up, down, ids, weights, gate_up_bias, down_bias)" in detail
    assert "were given. It is given (logits, top_k)" in check_routing(lambda logits: None)["plain"].detail


@pytest.mark.parametrize(
    "arrange",
    [
        lambda weights, ids, logits: (weights, ids, logits),
        lambda weights, ids, logits: (logits, ids, weights),
        lambda weights, ids, logits: (weights, ids, logits.softmax(dim=1)),
        lambda weights, ids, logits: (ids, weights, torch.zeros_like(ids)),
    ],
)
@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_routers_other_results_are_ignored(arrange, factor):
    def router(logits, top_k):
        weights, ids = logits.softmax(dim=1).topk(top_k)
        return arrange(factor * weights, ids, logits)

    for name in ("plain", "odd counts", "gradients"):
        assert bool(check_routing(router, normalize=False, only=name)) == (factor == 1)


def test_max_tokens_is_the_largest_batch():
    seen = set()

    def counting(x, *rest):
        seen.add(len(x))
        return k.sound(x, *rest)

    assert check_experts(counting, hidden=16, width=16, max_tokens=20, skip="gradients*") and max(seen) == 20
    assert check_experts(counting, **k.SMALL, max_tokens=1500, only="many tokens") and max(seen) == 1500


def test_a_backend_is_held_to_what_it_promises():
    class Boastful(Mine):
        batch_invariant = True

        def supports_moe_output_in_alltoall_workspace(self):
            return True

    only = ("batch invariance", "out buffer")
    assert set(check_experts(Mine(), **QUICK, only=only).verdicts.values()) == {"limit"}
    report = check_experts(Boastful(k.picks_its_precision_by_batch), **QUICK, only=only)
    assert report.failed == only and "return `out` itself" in report["out buffer"].detail


def test_the_smallest_input_repeats_the_fault_with_its_strides():
    result = check_experts(k.ignores_the_ids_stride, **QUICK, only="row strides")["row strides"]
    assert [name for name, t in result.inputs.items() if not t.is_contiguous()] == ["ids"]
    assert torch.equal(k.ignores_the_ids_stride(*result.inputs.values()), result.got)
    torch.testing.assert_close(k.sound(*result.inputs.values()), result.expected.float())

    result = check_experts(k.skips_zero_weights, **QUICK, only="gradients: zero weights").results[0]
    *rest, weights = result.inputs.values()
    k.sound(*rest, weights.requires_grad_()).backward(result.grad)
    torch.testing.assert_close(weights.grad, result.expected.float())


@pytest.mark.parametrize("result", [None, torch.ones(3), (), torch.ones(9, 16).long()])
def test_a_result_of_the_wrong_form_is_named(result):
    assert check_experts(lambda *_: result, **QUICK)["plain"].detail.startswith("Returned ")
    assert check_routing(lambda *_: result)["plain"].detail.startswith("Returned ")


def test_a_function_may_return_its_run_as_a_benchmarks_peer_does():
    assert check_experts(lambda *inputs: lambda: k.sound(*inputs), **QUICK, only="plain")


def test_tf32_is_suggested_on_a_gpu(device):
    def coarse(x, *rest):
        return k.sound(x.half().float(), *rest)

    settings = QUICK | {"device": device, "only": "plain"}
    report = check_experts(coarse, **settings)
    assert report.failed and ("TF32" in report["plain"].detail) == (device.type == "cuda")
    assert check_experts(coarse, **settings, tolerance=4e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_interpreters_bf16_is_named(dtype):
    result = check_experts(k.swaps_gate_and_up, **QUICK, dtype=dtype, only="plain")["plain"]
    assert ("computes bf16 wrongly" in result.detail) == (dtype == torch.bfloat16 and interpreting())


@pytest.mark.parametrize("tokens", [9, 4], ids=["at-once", "while-shrinking"])
def test_a_dead_gpu_keeps_the_table_so_far(monkeypatch, tokens):
    death = []
    monkeypatch.setattr(Judge, "why_dead", lambda self: next(iter(death), None))

    def deadly(x, *rest):
        assert not death
        if x.isnan().any() and len(x) <= tokens:
            death.append("an illegal memory access was encountered")
        return k.hides_nan(x, *rest)

    report = check_experts(deadly, **QUICK)
    verdicts = list(report.verdicts.values())
    before = list(report.verdicts).index("NaN rows")
    assert verdicts == ["pass"] * before + ["crash"] + ["not run"] * (len(verdicts) - before - 1)
    assert not report and "killed the CUDA context: an illegal" in report["NaN rows"].detail
    assert report["NaN rows"].inputs["x"].isnan().any() and "skip=['*NaN rows']" in repr(report)
    death.clear()
    assert check_experts(deadly, **QUICK, skip=["NaN rows", "gradients*", "skipped ids"])


@pytest.mark.gpu
def test_a_gpu_that_really_dies():
    script = """
import os
from moelab.testing import check_experts
from tests.testing import kernels as k
deadly = lambda x, gate_up, down, ids, weights: k.sound(x, gate_up, down, ids, weights) + 0 * down[ids].sum()
report = check_experts(deadly, device="cuda", only=["plain", "*skipped ids"], **k.SMALL)
print("verdicts:", *report.verdicts.values(), report["skipped ids"].inputs["ids"].device, flush=True)
os._exit(0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "verdicts: pass crash not run cpu" in done.stdout, done.stderr


def test_the_callers_state_is_neither_used_nor_changed():
    def run(seed=0):
        only = ["unwritten memory", "gradients: few tokens"]
        return repr(check_experts(k.halves_the_routers_gradient, **QUICK, only=only, seed=seed))

    state, first = torch.get_rng_state(), run()
    assert torch.equal(torch.get_rng_state(), state) and not torch.are_deterministic_algorithms_enabled()
    torch.manual_seed(1)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.device("meta"), torch.autocast("cpu")):
        with mode:
            assert run() == first
            assert check_routing(k.router, only=["ties", "gradients"])
    assert run(seed=1).replace("seed 1", "seed 0") != first


def test_the_table_keeps_a_users_text_as_text():
    def hostile(*_):
        raise ValueError("<script>alert(1)</script> $x$ \\(y\\) \x1b[31m\n" + "z" * 5000)

    hostile.__name__ = "<b>&"
    report = check_routing(hostile, only=["plain", "ties"])
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert "script" not in tags and "<b>&" in texts[0] and "<script>alert(1)</script> $x$" in "".join(texts)
    assert all(text.count("$") < 2 for text in texts)
    assert "\x1b" not in repr(report) and len(repr(report)) < 800
    styles = re.findall(r'style="([^"]*color[^"]*)"', report._repr_html_())
    assert styles and all("background-color:" in style and ";color:" in style for style in styles)


def test_cases_raise_or_skip_and_have_readable_ids(tmp_path):
    (case,) = routing_cases(only="tie order")
    case(k.router)
    with pytest.raises(unittest.SkipTest, match=r"logits=\[\[3, 3\]\]"):
        case(k.prefers_the_higher_id)
    with pytest.raises(AssertionError, match=r"logits=\[\[3, 3\]\]"):
        routing_cases(only="tie order", strict=True)[0](k.prefers_the_higher_id)
    ids = [case.__name__ for case in experts_cases(backend=True)]
    assert len(set(ids)) == len(ids) and "gradients-tile-edges" in ids


@pytest.mark.parametrize("case", experts_cases(**QUICK, only="gradients: tile edges"))
def test_pytest_names_a_case_unasked(case, request):
    assert request.node.name.endswith("[gradients-tile-edges]")
    with pytest.raises(unittest.SkipTest, match="No backward"):
        case(torch.no_grad()(k.sound))


@pytest.mark.parametrize(
    ("check", "options", "error", "message"),
    [
        (check_experts, {"fn": Mine}, TypeError, "an instance of moelab.Backend"),
        (check_experts, {"fn": "cuda"}, ValueError, "fn must be one of 'reference'"),
        (check_experts, {"skip": ["tiles"]}, ValueError, "each name in skip must be one of .*'tile edges'"),
        (check_experts, {"device": "cuda:99"}, ValueError, "device must be 'cpu' or one of"),
        (check_experts, {"dtype": "bf16"}, TypeError, "dtype must be"),
        (check_experts, {"ids_dtype": torch.uint8}, TypeError, "ids_dtype must be"),
        (check_experts, {"top_k": 9}, ValueError, "top_k must be between 1 and 8"),
        (check_experts, {"hidden": 4}, ValueError, "hidden must be at least 16"),
        (check_experts, {"tolerance": 1.0}, ValueError, "tolerance must be"),
        (check_experts, {"activation": "relu2", "interleaved": True}, ValueError, "needs a gated"),
        (check_experts, {"hiden": 4}, TypeError, "'hiden' is no setting. They are .*hidden"),
        (check_experts, {"tokens": 50, "max_tokens": 20}, ValueError, "tokens=50 is over max_tokens=20"),
        (check_experts, {"max_tokens": 10**12}, ValueError, "the case at max_tokens=1000000000000"),
        (check_routing, {"fn": 3}, TypeError, r"fn must be a function of \(logits, top_k\)"),
        (check_routing, {"groups": 3}, ValueError, "groups must split"),
        (
            check_routing,
            {"selection_bias": torch.zeros(8)},
            TypeError,
            "selection_bias must be True or False",
        ),
    ],
)
def test_bad_arguments(check, options, error, message):
    with pytest.raises(error, match=message):
        check(**{"fn": k.sound} | options)


def test_a_report_in_which_nothing_passed_is_false():
    assert not check_experts(k.sound, only=[]) and not check_experts(
        k.needs_a_token, **QUICK, only="no tokens"
    )


def test_a_router_with_two_candidates_for_its_weights_is_asked_which():
    def twice(logits, top_k):
        ids, weights = moelab.route(logits, top_k)
        return ids, 2 * weights, weights

    report = check_routing(twice)
    assert report.failed == ("plain",) and "Entries [1, 2]" in report["plain"].detail


def test_scores_beside_the_weights_hide_no_fault_at_k_equal_to_e():
    def with_scores(logits, top_k, factor):
        ids, weights = moelab.route(logits, top_k)
        scores = logits.softmax(dim=1).gather(1, ids) if top_k == logits.shape[1] else logits.softmax(dim=1)
        return scores, ids, weights * (factor if top_k == logits.shape[1] else 1)

    assert check_routing(lambda z, k: with_scores(z, k, 1), only="odd counts")
    assert check_routing(lambda z, k: with_scores(z, k, 2), only="odd counts").failed == ("odd counts",)


def test_a_compiled_function_is_checked_compiled_in_every_case():
    def wrong_when_compiled(logits, top_k):
        ids, weights = moelab.route(logits, top_k)
        return ids, weights * 2 if torch.compiler.is_compiling() and len(logits) == 1024 else weights

    torch.compiler.reset()
    compiled = torch.compile(wrong_when_compiled, dynamic=False, backend="eager")
    assert check_routing(compiled, only="tile edges").failed == ("tile edges",)
