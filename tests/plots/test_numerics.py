import pytest
import torch

from moelab.numerics.predict import reply_cost

pytest.importorskip("matplotlib")
plots = pytest.importorskip("moelab.plots.numerics")

NAME = r"$\broken{$"  # raises if it is ever parsed as mathtext


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_ratios_are_drawn_as_given_and_the_scale_holds_them(ax):
    plots.plot_tail_ratios([10, 20], {NAME: [1, 0], "_spike": torch.tensor([1, 5000.0])}, ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [[1, 1], [1, 0], [1, 5000]]
    assert labels(ax) == ["exact", NAME, "_spike"]
    assert ax.get_ylim()[0] < 0 and ax.get_ylim()[1] > 5000


def test_measured_counts_join_the_sampler_that_they_test(ax):
    def cell(gap, expected, drawn):
        contenders = {"torch.multinomial": {"drawn": drawn}, "flashinfer-gumbel": {"failure": "absent"}}
        return {"gap": gap, "draws": 10**9, "expected": expected, "contenders": contenders}

    run = {"device": NAME, "tail": [cell(18, 400, 100), cell(30, 0.01, 1)]}
    plots.plot_tail_ratios([18], {"exponential_race": [0.1], "flashinfer_after": [0]}, measured=run, ax=ax)
    ((points, _, (bars,)),) = ax.containers
    assert points.get_xydata().tolist() == [[18, 0.25]]
    assert bars.get_segments()[0][:, 1] == pytest.approx([0.2, 0.3])
    assert labels(ax)[-1] == "measured" and NAME in ax.get_title()


def test_a_reply_shows_exact_and_sampled_tokens_by_gap(ax):
    logits = torch.tensor([[0, -25.5]])
    plots.plot_reply_cost([reply_cost("flashinfer_before", logits)], ax=ax)
    exact, sampled = (patch.get_data().values for patch in ax.patches)
    assert exact[25] == pytest.approx(1000 * logits.softmax(1)[0, 1].item())
    assert sampled[25] == pytest.approx(1000 * 2**-25) and ax.get_xlim()[1] > 26


def test_the_noise_has_its_ceiling_or_its_spike(ax):
    highest = {"gumbel_bf16": 5.5, "flashinfer_before": 46.05, "exponential_race": 16.6, "gumbel_log1p": 22.9}
    plots.plot_noise(list(highest), ax=ax)
    assert labels(ax) == ["exact", *highest]
    assert [max(line.get_ydata()) for line in ax.lines] == pytest.approx([22.9, *highest.values()], abs=0.05)
    assert [line.get_ydata()[0] for line in ax.lines] == pytest.approx(
        [1.25, 1.25, 0.88, 1.25, 1.25], abs=0.02
    )


def test_bad_arguments():
    costs = [reply_cost("moelab", torch.tensor([[0.0, -gap]])) for gap in (1, 2)]
    for call, error, message in [
        (
            lambda: plots.plot_tail_ratios([1, 2], {"a": [1]}),
            ValueError,
            r"ratios\['a'\] must have shape \[2\]",
        ),
        (lambda: plots.plot_tail_ratios([1], [1]), TypeError, "ratios must be a dict"),
        (lambda: plots.plot_tail_ratios("1", {"a": [1]}), TypeError, "gaps"),
        (lambda: plots.plot_tail_ratios([1], {"a": [1]}, measured={"tail": []}), ValueError, "tail suite"),
        (lambda: plots.plot_noise("gumbel_fp32"), TypeError, "names must be a list"),
        (lambda: plots.plot_noise(["cdf_fp32"]), ValueError, "give each token a noise"),
        (lambda: plots.plot_reply_cost(costs[0]), TypeError, "costs must be a list"),
        (lambda: plots.plot_reply_cost(costs), ValueError, "share their logits"),
    ]:
        with pytest.raises(error, match=message):
            call()
