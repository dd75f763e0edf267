"""Limits, crashes, the table, and the cases under pytest."""

import html.parser
import re
import subprocess
import sys
import unittest

import pytest
import torch

import moelab
from moelab.testing import check_experts, check_routing, experts_cases, routing_cases
from moelab.testing.judge import Judge
from tests.testing import kernels as k

QUICK = k.SMALL | {"max_tokens": 17}


class Mine(moelab.Backend):
    def __init__(self, fn=k.sound):
        self.fn = fn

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
            return "H must be aligned" if x.shape[1] % 16 else None

    report = check_experts(Aligned(torch.no_grad()(k.reads_expert_minus_one)), **QUICK)
    assert report.failed == ("skipped ids",) and report["skipped ids"].rerun(Mine())
    assert with_verdict(report, "limit") == {"odd widths", "gradients", "out buffer"}
    assert report["odd widths"].detail == "Declined: H must be aligned"
    assert check_experts(Mine(k.needs_a_token), **QUICK, only="no tokens").failed


def test_a_backend_is_held_to_what_it_promises():
    class Boastful(Mine):
        batch_invariant = True

        def supports_moe_output_in_alltoall_workspace(self):
            return True

    only = ("batch invariance", "out buffer")
    assert set(check_experts(Mine(), **QUICK, only=only).verdicts.values()) == {"limit"}
    assert check_experts(Boastful(k.picks_its_precision_by_batch), **QUICK, only=only).failed == only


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


def test_tf32_is_suggested():
    def coarse(x, *rest):
        return k.sound(x.half().float(), *rest)

    assert "TF32" in check_experts(coarse, **QUICK, only="plain")["plain"].detail
    assert check_experts(coarse, **QUICK, only="plain", tolerance=4e-3)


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
    assert verdicts == ["pass"] * 6 + ["crash"] + ["not run"] * (len(verdicts) - 7)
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
        (check_experts, {"hiden": 4}, TypeError, "'hiden'"),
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
