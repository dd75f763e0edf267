import re
from pathlib import Path

import pytest
import torch

import moelab
from moelab.parallel import compare_strategies, cost, count_traffic, fit_time_model
from moelab.parallel.published import TIMINGS, TOKEN_BYTES

MODEL = fit_time_model()


def test_the_timings_give_the_bandwidths_printed_beside_them():
    printed = {
        ("dispatch", 8, 2048, "bf16"): 753.28,
        ("dispatch", 16, 256, "bf16"): 535.84,
        ("dispatch", 64, 4, "bf16"): 15.74,
        ("dispatch", 8, 2048, "nvfp4"): 649.3,
        ("combine", 32, 128, "bf16"): 356.77,
        ("combine", 64, 2048, "bf16"): 631.18,
    }
    times = {t[:4]: t.microseconds for t in TIMINGS}
    for key, gb_per_s in printed.items():
        assert key[2] * 8 * TOKEN_BYTES[key[3]] / times[key] / 1e3 == pytest.approx(gb_per_s, rel=3e-3)


@pytest.mark.parametrize("link", [cost.Link(5, 50, 1), cost.Link(40, 900, 2.2)])
def test_the_fit_recovers_a_known_link(link):
    timings = [t._replace(microseconds=link.microseconds(t.nbytes)) for t in TIMINGS]
    assert cost.fit_link(timings) == pytest.approx(link)
    assert link.microseconds(0) == pytest.approx(link.latency_us)
    assert link.microseconds(link.gb_per_s * 1e9) == pytest.approx(1e6, rel=1e-4)


def test_held_out_timings_cannot_change_the_fit(monkeypatch):
    slow = [
        t if row.fitted else t._replace(microseconds=9e9) for t, row in zip(TIMINGS, MODEL.rows, strict=True)
    ]
    monkeypatch.setattr(cost, "TIMINGS", slow)
    again = fit_time_model()
    assert (again.dispatch, again.combine) == (MODEL.dispatch, MODEL.combine)
    assert sum(row.error < -0.99 for row in again.rows) == 50


@pytest.mark.parametrize("ranks", [8, 64])
def test_a_balanced_trace_is_estimated_as_the_published_row_is(ranks):
    choice = torch.arange(ranks * 64 * 8).view(-1, 1, 8)
    trace = moelab.RoutingTrace.from_ids(choice % ranks * (256 // ranks), 256)
    estimate = MODEL.estimate(count_traffic(trace, ranks=ranks, hidden=7168))
    rows = [row for row in MODEL.rows if (row.ranks, row.tokens) == (ranks, 64)]
    assert estimate[:2] == pytest.approx([row.model_us for row in rows]) and estimate.fitted


def test_the_busiest_link_sets_the_time():
    trace = moelab.RoutingTrace.from_ids(torch.zeros(4000, 1, 1, dtype=torch.int64), 4)

    def estimate(**options):
        return MODEL.estimate(count_traffic(trace, **{"ranks": 4, "hidden": 1000, **options}))

    assert estimate()[:2] == (
        MODEL.dispatch.microseconds(3000 * 2008),
        MODEL.combine.microseconds(3000 * 2000),
    )
    assert estimate(ranks=1).total_us == 0
    half = 3 * 1000 * 2000
    both = MODEL.combine.microseconds(half) + MODEL.dispatch.microseconds(half)
    assert estimate(mode="TEP") == (0, both, False)
    assert "extrapolated" in repr(estimate(comm="two_sided"))


def balanced(ranks):
    """Each token goes to 8 ranks, and all ranks get as many."""
    choice = torch.arange(ranks * 8).view(-1, 1, 8)
    return moelab.RoutingTrace.from_ids(choice % ranks * (256 // ranks), 256)


@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("tokens", [1, 64, 8192])
def test_an_allreduce_costs_what_its_reduce_scatter_and_allgather_do(ranks, tokens):
    compared = compare_strategies(balanced(ranks), ranks=ranks, hidden=7168, tokens=tokens)
    times = dict(zip(*map(compared.to_dict().get, ("strategy", "total_us")), strict=True))
    assert times["TEP allreduce"] == pytest.approx(times["DEP allgather"], rel=0.005)  # less ids and weights
    assert times["DEP two_sided"] == pytest.approx(times["DEP one_sided"] + MODEL.dispatch.latency_us, 1e-3)
    assert "DEP one_sided" in compared.winners
    assert ("TEP allreduce" in compared.winners) == (ranks == 8 or tokens == 1)


@pytest.mark.parametrize(
    ("ranks", "tokens", "hidden", "fitted"),
    [(8, 2048, 7168, True), (4, 64, 7168, False), (8, 2049, 64, False), (8, 2048, 16384, False)],
)
def test_it_says_where_it_extrapolates(ranks, tokens, hidden, fitted):
    compared = compare_strategies(balanced(ranks), ranks=ranks, hidden=hidden, tokens=tokens)
    assert compared.to_pandas()["fitted"].tolist() == [fitted] + [False] * 5
    assert compared.verdict.endswith("for all but DEP one_sided." if fitted else "for all.")


def test_a_comparison_repeats_a_short_trace_and_leaves_out_what_cannot_run():
    trace = moelab.RoutingTrace.from_ids([[[1], [0]], [[1], [1]], [[1], [-1]]], 2, layers=[3, 7])
    compared = compare_strategies(trace, ranks=4, hidden=8, tokens=2, layer=7)
    assert compared.step.ids.flatten().tolist() == [0, 1, -1, 0, 1, -1, 0, 1]
    assert compared.to_dict()["strategy"] == ["DTP allgather", "TTP allreduce"]
    with pytest.raises(ValueError, match="tokens must be between 1 and"):
        compare_strategies(trace, ranks=2, hidden=8, tokens=0)
    with pytest.raises(TypeError, match="fit_time_model"):
        compare_strategies(trace, ranks=2, hidden=8, model=trace)


def test_bad_arguments():
    for ranks in ([], [8, 12]):
        with pytest.raises(ValueError, match=r"some of \[8, 16, 32, 64\]"):
            fit_time_model(ranks=ranks)
    with pytest.raises(TypeError, match="list of integers"):
        fit_time_model(ranks=8)
    with pytest.raises(TypeError, match="count_traffic"):
        MODEL.estimate(1000)


def test_the_page_s_examples_print_what_it_shows(capsys):
    page = (Path(__file__).parents[2] / "docs/all_to_all.md").read_text(encoding="utf-8")
    page = page.partition("\n## Pictures")[0]  # tests/plots runs those
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
