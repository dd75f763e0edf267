import math
import re
from pathlib import Path

import pytest
import torch

import moelab
from moelab.numerics import counting
from moelab.numerics.exhibits import EXHIBITS, exhibit
from moelab.numerics.predict import reply_cost, sampled_probs, tail_ratio

V, TOP = 131_072, 777
H100_LOG_ERROR = 0.85 * 2**-24
SAMPLERS = (*EXHIBITS, "moelab")


def tail_mass(gap, vocab=V):
    return 1 / (1 + math.exp(gap) / (vocab - 1))


def one_peak(gap, vocab=V, top=TOP):
    return torch.full((vocab,), -float(gap)).index_fill(0, torch.tensor(top), 0)


def deviations(hits, draws, chance):
    return abs(hits - draws * chance) / math.sqrt(draws * chance * (1 - chance) + 1)


@pytest.mark.parametrize(
    ("name", "gap", "flawed"),
    [
        ("gumbel_fp32", 16, True),
        ("gumbel_fp32", 18, True),
        ("gumbel_fp16", 8, True),
        ("gumbel_fp16", 24, True),
        ("gumbel_bf16", 7, True),
        ("gumbel_bf16", 20, True),
        ("gumbel_fp64", 16, False),
        ("flashinfer_before", 20, True),
        ("flashinfer_after", 16, True),
        ("exponential_race", 18, True),
        ("gumbel_log1p", 18, False),
    ],
)
def test_a_race_over_131072_tokens_matches_its_simulation(name, gap, flawed):
    """Of n equal tokens only the luckiest matters, and its word can be drawn directly."""
    sampler, draws = exhibit(name), 300_000
    counts = torch.tensor([TOP, 1, V - 1 - TOP])
    share = -torch.expm1(torch.rand(draws, 3, dtype=torch.float64).log() / counts)
    noise = sampler.noise(sampler.word((share * 2**sampler.bits).long()))
    scores = sampler.score(sampler.weigh(torch.tensor([-gap, 0.0, -gap]), counts), noise)
    hits = int((scores.argmax(1) != 1).sum())
    assert deviations(hits, draws, tail_ratio(name, [gap]).item() * tail_mass(gap)) < 4
    assert (deviations(hits, draws, tail_mass(gap)) > 6) == flawed


@pytest.mark.parametrize(
    ("name", "gap", "top"),
    [
        ("cdf_fp32", 18, TOP),
        ("cdf_fp32", 18, V - 1),
        ("cdf_fp32", 16, 0),
        ("cdf_fp16", 12, TOP),
        ("moelab", 18, TOP),
    ],
)
def test_an_inverse_cdf_matches_its_simulation(name, gap, top):
    draws, sampler = 1_000_000, moelab.sample if name == "moelab" else exhibit(name)
    hits = int((sampler(one_peak(gap, top=top).expand(draws, -1)) != top).sum())
    assert deviations(hits, draws, tail_ratio(name, [gap], top=top).item() * tail_mass(gap)) < 4


@pytest.mark.parametrize("name", SAMPLERS)
def test_every_token_of_a_row_matches_the_sampler_itself(name, device):
    logits = torch.cat([torch.randn(37) + 200, torch.tensor([-math.inf, 195, 192])])[torch.randperm(40)]
    probs, draws = sampled_probs(name, logits.to(device)), 50_000
    sampler = moelab.sample if name == "moelab" else exhibit(name)
    counts = sampler(logits.to(device).expand(draws, -1)).bincount(minlength=40).tolist()
    assert probs.sum().item() == pytest.approx(1, abs=1e-9)
    assert max(map(deviations, counts, [draws] * 40, probs.tolist())) < 4.5
    if name == "gumbel_bf16":  # near 200 it has only whole numbers, so ties decide
        assert max(map(deviations, counts, [draws] * 40, logits.softmax(0).tolist())) > 10


def test_flashinfer_against_figures_derived_separately():
    gaps = [14, 16, 18, 20, 30]
    assert tail_ratio("flashinfer_before", gaps).tolist() == pytest.approx(
        [1, 1.02, 2, 14.5, 3.1e5], rel=0.03
    )
    after = tail_ratio("flashinfer_after", gaps).tolist()
    assert after == pytest.approx([0.87, 0.35, 8e-4, 0, 0], rel=0.03, abs=1e-12)
    spike = tail_ratio("flashinfer_before", [30], vocab=128_256).item() * tail_mass(30, 128_256)
    assert spike == pytest.approx(1 - (1 - 2**-25) ** 128_255, rel=1e-4)


@pytest.mark.parametrize("name", ["gumbel_bf16", "exponential_race", "cdf_fp32", "moelab"])
def test_the_default_device_changes_nothing(name):
    def results():
        cost = reply_cost(name, row[None])
        return torch.cat([tail_ratio(name, [3], vocab=9), sampled_probs(name, row), cost.exact, cost.sampled])

    row = torch.linspace(0, -3, 40)
    counting._atoms.cache_clear()
    with torch.device("meta"):
        elsewhere = results()
    assert torch.equal(elsewhere, results())


# Sampled over true at gaps 14, 18 and 20, from 1,024,000 draws each on an H100.
H100 = {
    "gumbel_fp32": [0.962, 0.076, 0],
    "gumbel_log1p": [1.003, 1.019, 1.085],
    "flashinfer_after": [0.921, 0.025, 0],
    "exponential_race": [1.052, 0.169, 0],
}


@pytest.mark.parametrize("name", H100)
def test_the_h100_agrees_unless_it_takes_a_fast_logarithm(name):
    def worst(**options):
        gaps, draws = [14, 18, 20], 1_024_000
        rows = zip(gaps, H100[name], tail_ratio(name, gaps, **options).tolist(), strict=True)
        return max(
            deviations(seen * draws * tail_mass(g), draws, ratio * tail_mass(g)) for g, seen, ratio in rows
        )

    if name.startswith("gumbel"):
        assert worst() < 3
    else:
        assert worst() > 10 and worst(log_error=H100_LOG_ERROR) < 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "gap"), [("gumbel_fp32", 16), ("gumbel_fp16", 8), ("gumbel_fp16", 20), ("gumbel_bf16", 20)]
)
def test_gumbel_max_in_plain_torch_on_the_gpu(name, gap):
    logits, hits = one_peak(gap).to("cuda", exhibit(name).dtype), 0
    for _ in range(200):
        u = torch.rand(1024, V, dtype=logits.dtype, device="cuda")
        hits += int(((logits - (-u.log()).log()).argmax(1) != TOP).sum())
    assert deviations(hits, 204_800, tail_ratio(name, [gap]).item() * tail_mass(gap)) < 4.5


@pytest.mark.parametrize(
    ("name", "ratios"),
    [
        ("flashinfer_before", [1.062, 1.454, 4.264, 14.97]),
        ("flashinfer_after", [0.9214, 0.5548, 0.02298, 0]),
        ("exponential_race", [1.054, 1.163, 0.1611, 0]),
    ],
)
def test_a_constant_error_stands_in_for_the_real_fast_logarithm(name, ratios):
    """`ratios` were counted with an H100's own lg2.approx in the place of each fast logarithm."""
    found = tail_ratio(name, [14, 16, 18, 20], log_error=H100_LOG_ERROR)
    assert found.tolist() == pytest.approx(ratios, rel=0.03)


@pytest.mark.gpu
def test_torch_multinomial_and_its_logarithm_on_an_h100():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the logarithm's error was measured on sm_90")
    q = torch.empty(2**29, device="cuda").exponential_()
    lowest = q[q < 3.5 * 2**-24].unique() * 2**24
    assert lowest.tolist() == pytest.approx([1, 1.145, 2.153, 3.161], abs=0.002)
    probs = one_peak(16).cuda().softmax(0).repeat(1024, 1)
    hits = sum(int((torch.multinomial(probs, 1) != TOP).sum()) for _ in range(200))
    fast, exact = (tail_ratio("exponential_race", [16], log_error=e).item() for e in (H100_LOG_ERROR, 0))
    assert deviations(hits, 204_800, fast * tail_mass(16)) < 4.5
    assert deviations(hits, 204_800, exact * tail_mass(16)) > 6


def test_where_the_top_token_sits_matters_to_ties_and_to_sums():
    first, last = (tail_ratio("gumbel_bf16", [0], vocab=2, top=top).item() for top in (0, 1))
    assert first < 0.999 and first + last == pytest.approx(2)  # of two equal tokens, the first wins ties
    first, last = (tail_ratio("cdf_fp32", [20], top=top).item() for top in (0, V - 1))
    assert first == 0 and last == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_whole_row_gives_the_same_tail_as_its_three_runs(name):
    probs = sampled_probs(name, one_peak(17, 4096))
    tail = probs[:TOP].sum() + probs[TOP + 1 :].sum()
    assert tail / tail_mass(17, 4096) == pytest.approx(tail_ratio(name, [17], vocab=4096).item(), rel=1e-6)


@pytest.mark.parametrize("name", ["flashinfer_before", "exponential_race"])
def test_pooling_close_logits_changes_little(name, monkeypatch):
    logits = torch.cat([torch.zeros(1), -3 - 25 * torch.rand(90), torch.tensor([-1e30, -math.inf])])
    pooled = sampled_probs(name, logits)
    monkeypatch.setattr(counting, "_EXACT_LEVELS", 100)
    exact = sampled_probs(name, logits)
    assert ((pooled - exact).abs() <= 0.1 * exact.maximum(logits.double().softmax(0))).all()


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_odd_rows_still_give_a_distribution(name, dtype):
    lowest = torch.finfo(dtype).min
    assert sampled_probs(name, torch.tensor([3.0], dtype=dtype)).item() == pytest.approx(1)
    for row in ([lowest, 2.0, -math.inf], [0, 500, *range(-200, 400, 10)], [lowest, 9, *range(-40, 0)]):
        probs = sampled_probs(name, torch.tensor(row, dtype=dtype))
        assert (probs >= 0).all() and probs.sum().item() == pytest.approx(1) and probs[1] > 0.99


def test_a_masked_first_token_is_drawn_when_every_noise_is_minus_infinity():
    probs = sampled_probs("gumbel_bf16", torch.tensor([-math.inf, 0.0]))
    assert probs[0].item() == pytest.approx(2**-9, rel=1e-4)


@pytest.mark.parametrize("top", [0, TOP, V - 1])
def test_ours_is_exact_until_its_integers_run_out(top):
    near, far = tail_ratio("moelab", [0, 14, 20, 30], top=top), tail_ratio("moelab", [50], top=top)
    assert near.tolist() == pytest.approx([1] * 4, abs=1e-5) and far.item() == 0


def test_reply_cost_counts_tokens_after_the_temperature():
    logits = torch.stack([one_peak(15, 1000), one_peak(1, 1000)])
    cost = reply_cost("flashinfer_before", logits, temperature=0.5, tokens=2000)
    spikes = 1000 * 999 * 2**-25
    assert cost.beyond(30) == pytest.approx((spikes, 1000 * tail_mass(30, 1000)), rel=1e-3)
    assert cost.beyond(31) == (0, 0) and cost.beyond(0) == pytest.approx((2000, 2000))
    assert cost.lost == pytest.approx(spikes, rel=0.01) and "of 2,000 tokens" in repr(cost)
    assert reply_cost("moelab", logits, temperature=0.5).lost < 1e-9


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tail_ratio("gumbel", [1]), ValueError, "name must be one of"),
        (lambda: tail_ratio("moelab", torch.tensor(18)), ValueError, r"gaps must have shape \[G\]"),
        (lambda: tail_ratio("moelab", 18), TypeError, "gaps must be a sequence"),
        (lambda: tail_ratio("moelab", "18"), TypeError, "gaps must be a sequence"),
        (lambda: tail_ratio("moelab", [math.nan]), ValueError, "gaps must be between"),
        (lambda: tail_ratio("moelab", [-1]), ValueError, "gaps must be between"),
        (lambda: tail_ratio("moelab", [1] * 2000), ValueError, "at most 1,024"),
        (lambda: tail_ratio("moelab", [1], vocab=2**21), ValueError, "vocab"),
        (lambda: tail_ratio("moelab", [1], vocab=5, top=5), ValueError, "top"),
        (lambda: tail_ratio("moelab", [1], log_error=1e-8), ValueError, "log_error must be 0 except"),
        (
            lambda: tail_ratio("exponential_race", [1], log_error=0.87),
            ValueError,
            "log_error must be between",
        ),
        (lambda: sampled_probs("moelab", torch.zeros(0)), ValueError, "tokens a row"),
        (lambda: sampled_probs("moelab", torch.zeros(1, 3)), ValueError, r"shape \[V\]"),
        (lambda: sampled_probs("cdf_fp32", torch.tensor([0, math.nan])), ValueError, "NaN"),
        (lambda: sampled_probs("gumbel_fp16", torch.tensor([0, 1e5])), ValueError, "finite in torch.float16"),
        (lambda: reply_cost("moelab", torch.tensor([[0.0], [-math.inf]])), ValueError, "row 1"),
        (lambda: reply_cost("moelab", torch.zeros(0, 3)), ValueError, "rows"),
        (lambda: reply_cost("moelab", torch.zeros(1, 3), temperature=math.nan), ValueError, "temperature"),
        (lambda: reply_cost("moelab", torch.zeros(1, 3), temperature="1"), TypeError, "temperature"),
        (lambda: reply_cost("moelab", torch.zeros(1, 3), tokens=0), ValueError, "tokens"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_manual_has_a_working_example_and_current_ratios():
    page = (Path(__file__).parents[2] / "docs/sampling.md").read_text(encoding="utf-8")
    exec(re.search(r"## The exhibits\n\n```python\n(.*?)```", page, re.DOTALL)[1], {})
    rows = re.findall(r"^\| `(\w+)` \|((?: [\d.,]+ \|){7})$", page, re.MULTILINE)
    assert [name for name, _ in rows] == list(SAMPLERS)
    for name, cells in rows:
        printed = [float(cell) for cell in cells.replace(",", "").split("|")[:6]]
        found = tail_ratio(name, [8, 14, 16, 18, 20, 30]).tolist()
        assert found == pytest.approx(printed, rel=0.003, abs=0.0051), name
