import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

import moelab
from moelab.numerics import EXHIBITS, audit, exhibit, tail_ratio
from moelab.numerics.audit_run import BUDGETS, split_budget

BAD_ROWS = ("NaN row", "+inf row", "all -inf row")


def multinomial(logits):
    return torch.multinomial(logits.softmax(1), 1)


def by_kind(fn):
    """`fn` on expanded rows, which some samplers do far faster. A probe's rows repeat every 2 or 3."""

    def quick(logits):
        ids = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
        for first in range(min(6, len(logits))):
            ids[first::6] = fn(logits[first].expand(len(ids[first::6]), -1))
        return ids

    return quick


def tiny(fn, **options):
    return audit(fn, **{"budget": 1e5, "vocab": 8, "gaps": [3], **options})


def test_torch_passes_just_the_checks_that_had_power():
    report = audit(multinomial, budget=7e6)
    passed = {name for name, verdict in report.verdicts.items() if verdict == "pass"}
    assert passed == {"tail at gap 10", "overflow rows", *BAD_ROWS}
    assert not report.failed and report.verdict == "not enough draws" and not report
    assert all((check.verdict == "pass") == (check.needs <= 7e6) for check in report.checks)
    assert "budget=9.1e9" in report["tail at gap 18"].detail
    tail = report["tail at gap 10"]
    assert tail.expected == pytest.approx(tail.draws / (1 + math.exp(10) / 5505))
    assert 0.5 < tail.interval[0] < tail.observed / tail.expected < tail.interval[1] < 2


def test_a_greedy_sampler_gets_no_pass_from_a_tail_that_it_could_not_have_shown():
    report = audit(lambda logits: logits.argmax(1), budget=1e6)
    assert {report[name].verdict for name in ("tail at gap 20", "far tail")} == {"not enough draws"}
    assert report["far tail"].draws == 0 and "fit, few tokens" in report.failed


def test_a_temperature_one_percent_off_fails_where_the_right_one_passes():
    def verdict(temperature):
        def sampler(logits):
            sums = (logits[0].double() / temperature).softmax(0).cumsum(0)
            return torch.searchsorted(sums, torch.rand(len(logits), dtype=torch.float64))

        return audit(by_kind(sampler), budget=3.3e7, gaps=[20])["fit, few tokens"].verdict

    assert (verdict(1.0), verdict(1.01)) == ("pass", "fail")


def test_moelab_fails_nothing():
    report = audit(moelab.sample, budget=7e6)
    assert not report.failed and report["tail at gap 10"].verdict == "pass"
    unchecked = tiny(lambda logits: moelab.sample(logits, check=False), dtype=torch.bfloat16)
    assert not unchecked.failed and all("with -1" in unchecked[name].detail for name in BAD_ROWS)


@pytest.mark.parametrize("name", ["gumbel_fp16", "gumbel_bf16", "cdf_fp16"])
def test_sixteen_bit_exhibits_fail_on_a_small_budget(name):
    assert "tail at gap 10" in audit(exhibit(name), budget=6.5e6).failed


def one_uniform_for_all(logits):
    return (logits.double().softmax(1).cumsum(1) < torch.rand(())).sum(1)


@pytest.mark.parametrize(
    ("fn", "check"),
    [
        (lambda x: multinomial(x[:1].expand_as(x)), "fit, many tokens"),
        (one_uniform_for_all, "fit, many tokens"),
        (lambda x: multinomial(x.sort(descending=True).values), "fit, many tokens"),
        (lambda x: moelab.sample(x, top_p=0.7), "tail at gap 3"),
        (lambda x: torch.multinomial(x.softmax(1) + 0.01, 1), "far tail"),
        (lambda x: multinomial(x.clamp(min=-20)), "masked tokens"),
        (lambda x: (x.exp() / torch.empty_like(x).exponential_()).argmax(1), "overflow rows"),
        (lambda x: multinomial(x.nan_to_num()), "NaN row"),
        (lambda x: multinomial(x.nan_to_num()), "all -inf row"),
        (lambda x: moelab.sample(x, check=False) % 9, "+inf row"),  # an id of V is no signal
        (lambda x: moelab.sample(x - x.amax() * 0, check=False), "NaN row"),  # it spoils its neighbours
    ],
)
def test_each_fault_fails_its_check(fn, check):
    report = tiny(fn)
    assert check in report.failed and report.verdict == "fail" and not report


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: moelab.sample(x[:, : x.shape[1] // 128 * 128] if x.shape[1] > 128 else x),
        lambda x: moelab.sample(x, top_k=1024),
    ],
)
def test_a_fault_that_needs_a_wide_row_fails_on_a_small_budget(fault):
    assert "fit, wide row" in audit(by_kind(fault), budget=8e6, gaps=[20]).failed


@pytest.mark.parametrize(
    "gaps",
    [
        np.array([3, 4]),
        np.array([4.0, 3.0])[::-1],
        torch.tensor([3, 4]),
        list(torch.tensor([3.0, 4.0])),
        range(3, 5),
    ],
)
def test_gaps_come_in_any_container(gaps):
    report = tiny(multinomial, gaps=gaps, vocab=np.int16(8), budget=np.float32(1e5), seed=np.int64(0))
    assert [check.gap for check in report.checks if check.gap] == [3, 4] and not report.failed
    assert torch.equal(tail_ratio("cdf_fp16", gaps, vocab=8), tail_ratio("cdf_fp16", [3, 4], vocab=8))


def test_the_default_device_changes_nothing():
    with torch.device("meta"):
        report = tiny(exhibit("gumbel_fp32"))
    assert report == tiny(exhibit("gumbel_fp32"))


@pytest.mark.parametrize(
    "convert",
    [
        lambda ids: ids[:, 0].int(),
        lambda ids: ids.numpy().astype(np.uint64),
        lambda ids: ids[:, 0].numpy()[::-1].copy()[::-1],
        lambda ids: ids.tolist(),
        lambda ids: list(ids[:, 0].numpy()),
    ],
)
def test_any_container_of_ids_gives_the_same_report(convert):
    assert tiny(lambda logits: convert(multinomial(logits))).checks == tiny(multinomial).checks


def test_a_sampler_of_single_rows():
    def single(logits):
        (row,) = logits.numpy()
        return int(row.argmax())

    report = tiny(single, batch=1, vocab=64)
    assert report["masked tokens"].draws > 0 and "NaN row" in report.failed
    assert not any("Raised" in check.detail for check in report.checks)


def test_changing_the_input_is_noted_and_does_no_harm():
    def vandal(logits):
        ids = multinomial(logits)
        logits.fill_(math.nan)
        return ids

    report, plain = tiny(vandal, batch=500), tiny(multinomial, batch=500)
    assert report.checks == plain.checks
    assert "in place" in str(report) and "in place" not in str(plain)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: 1 / 0, "Raised ZeroDivisionError: division by zero"),
        (lambda x: None, "Returned a NoneType"),
        (lambda x: (multinomial(x), x), "Returned a tuple"),
        (lambda x: ["a"] * len(x), "Returned a list"),
        (lambda x: multinomial(x).float(), "Returned torch.float32"),
        (lambda x: multinomial(x).T, "of shape [1, "),
        (lambda x: multinomial(x)[1:], "one integer id a row"),
        (lambda x: torch.full((len(x),), 8), "Returned id 8 for a valid row, whose ids are 0 to 7"),
        (lambda x: [-1] * len(x), "Returned id -1"),
    ],
)
def test_a_broken_function_is_reported_and_passes_nothing(fn, words):
    report = tiny(fn)
    assert set(report.verdicts.values()) == {"fail"}
    assert words in report["fit, few tokens"].detail


def test_the_seed_governs_and_the_global_generators_are_left_alone(device):
    def states():
        return torch.cat([torch.get_rng_state(), *torch.cuda.get_rng_state_all()])

    def interrupted(logits):
        multinomial(logits)
        raise KeyboardInterrupt

    before = states()
    first = tiny(multinomial, device=device)
    with pytest.raises(KeyboardInterrupt):
        tiny(interrupted, device=device)
    assert torch.equal(states(), before)
    torch.manual_seed(5)
    assert first == tiny(multinomial, device=device)
    assert first.checks != tiny(multinomial, device=device, seed=1).checks


def test_the_options_reach_the_function(device):
    seen = []

    def spy(logits):
        assert logits.dtype == torch.float16 and logits.device.type == device.type and logits.is_contiguous()
        seen.append(logits.shape)
        return multinomial(logits.float())

    report = tiny(spy, vocab=33, batch=70, dtype=torch.float16, device=device, bad_rows=False)
    assert not report.failed and {report[name].verdict for name in BAD_ROWS} == {"not run"}
    assert max(seen) == (70, 33) and {width for _, width in seen} == {33}
    assert 0.99e5 < sum(shape.numel() for shape in seen) == 33 * sum(c.draws for c in report.checks) <= 1e5


def test_the_budget_that_a_check_asks_for_is_enough():
    rng = np.random.default_rng(0)
    for _ in range(100):
        costs = (10 ** rng.uniform(3, 12, rng.integers(6, 14))).astype(int).tolist()
        for index, (_, needs) in enumerate(split_budget(1e5, costs)):
            for budget in (needs, 3 * needs):
                given = [part for part, _ in split_budget(budget, costs)]
                assert given[index] >= costs[index] and sum(given) <= budget


def test_a_samplers_words_stay_text():
    def hostile(logits):
        raise ValueError("<script>alert(1)</script> $x$ \x1b[31m" + "y" * 10_000)

    hostile.__name__ = "<img src=x>"
    report, tags, texts, parser = tiny(hostile), set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert not tags & {"script", "img"} and "<script>alert(1)</script> $x$" in "".join(texts)
    assert all(text.count("$") < 2 for text in texts)
    assert "\x1b" not in str(report) and len(str(report)) < 4000
    with pytest.raises(KeyError, match="far tail"):
        report["tail"]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("budget", value, ValueError) for value in (10, 1e15, 10**400, math.nan)),
        *(("vocab", value, ValueError) for value in (7, 2**20 + 1)),
        *(("gaps", value, ValueError) for value in ([], [0], [31], range(1, 10), np.ones((2, 2)))),
        *(("device", value, ValueError) for value in ("meta", "cuda:99", "gpu", None)),
        *((name, "18", TypeError) for name in ("fn", "budget", "gaps", "dtype", "bad_rows", "progress")),
        ("batch", 0, ValueError),
        ("seed", -1, ValueError),
    ],
    ids=lambda value: f"{value!s:.12}",
)
def test_bad_arguments_are_named(name, value, error):
    with pytest.raises(error, match=f"{name} must"):
        audit(**{"fn": multinomial, name: value})


def test_the_manuals_example_runs_and_its_budgets_are_the_reports():
    page, scope = (Path(__file__).parents[2] / "docs/sampling.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"## Auditing a sampler.*?```python\n(.*?)```", page, re.DOTALL)[1], scope)
    listed = {name: float(n) for name, n in re.findall(r"^\| `(.*?)` .* (\S+e\d+) \|$", page, re.MULTILINE)}
    needs = {check.name: check.needs for check in scope["report"].checks if check.needs > 1e5}
    assert listed == needs and sorted(needs.values())[-3] <= BUDGETS["cpu"]
    assert max(needs.values()) <= BUDGETS["cuda"]


@pytest.mark.gpu
def test_moelab_passes_every_check_on_a_gpu():
    report = audit(moelab.sample, device="cuda", bad_rows=True)
    assert set(report.verdicts.values()) == {"pass"} and report, report


@pytest.mark.gpu
def test_torch_multinomial_loses_the_tail_on_a_gpu():
    report = audit(multinomial, device="cuda", budget=1e10)
    assert report["tail at gap 18"].interval[1] < 0.6, report
    assert report["fit, few tokens"].verdict == "pass" and report["NaN row"].verdict == "not run"


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXHIBITS)
def test_flawed_exhibits_fail_on_a_gpu(name):
    """The log1p form's flaw starts at a gap of 23, some 1e12 logits away."""
    fn = by_kind(exhibit(name)) if name.startswith("cdf") else exhibit(name)  # they sum on the CPU
    report = audit(fn, device="cuda", budget=5e9, gaps=[10, 18])
    assert bool(report.failed) == (name not in ("gumbel_fp64", "gumbel_log1p")), report
    assert not any("Raised" in check.detail for check in report.checks), report


@pytest.mark.gpu
def test_an_assertion_on_the_gpu_still_gives_a_report():
    code = (
        "import torch; from moelab.numerics import audit\n"
        "fn = lambda logits: torch.multinomial(logits.softmax(1), 1)\n"
        "print(audit(fn, device='cuda', budget=1e6, bad_rows=True))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "all -inf row" in done.stdout and "Raised" in done.stdout, done.stderr[-2000:]
