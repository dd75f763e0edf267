import math

import pytest
import torch

from moelab.numerics.audit_run import Check
from moelab.report import Report

plots = pytest.importorskip("moelab.plots")
Figure = pytest.importorskip("matplotlib.figure").Figure
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a glyph that the font lacks

FIVE = torch.tensor([1.0, 4, 8, 2, 1]).log()


def widths(ax):
    return [[bar.get_width() for bar in bars] for bars in ax.containers]


def names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_bars_are_the_probabilities_before_and_after(ax):
    plots.plot_next_token(FIVE, ["a", "$\\bad{$", " 猫\n", "x" * 999], top_p=0.8, ax=ax)
    before, after = widths(ax)
    assert before == pytest.approx([8 / 16, 4 / 16, 2 / 16, 1 / 16, 1 / 16])
    assert after == pytest.approx([8 / 14, 4 / 14, 2 / 14, 0, 0])
    escaped, dollars, long, *rest = names(ax)
    assert [escaped, dollars, *rest] == ["' \\u732b\\n' id 2", "'$\\\\bad{$'", "'a'", "id 4"]
    assert long.startswith("'xxxxxxxx") and long.endswith("x… id 3")
    assert ax.get_title() == "3 of 5 tokens kept, 87.5% of the mass"


def test_a_percentage_stands_at_the_end_of_its_own_bar(ax):
    plots.plot_next_token(FIVE, temperature=2, ax=ax)  # where the model's own bar is the longer
    for text, bar in zip(ax.texts, ax.containers[1], strict=True):
        x, y = text.get_position()
        assert text.get_text() == f"{bar.get_width():.1%}" and x == pytest.approx(bar.get_width(), abs=0.02)
        assert bar.get_y() < y < bar.get_y() + bar.get_height()


def test_a_character_is_escaped_only_if_every_chosen_font_lacks_it(ax):
    text = (
        "\N{SCRIPT SMALL G}"  # of the fonts that come with matplotlib, STIX has it and the default does not
    )
    assert names(plots.plot_next_token(FIVE[:1], [text], ax=ax)) == ["'\\u210a' id 0"]
    with pytest.importorskip("matplotlib").rc_context({"font.family": ["DejaVu Sans", "STIXGeneral"]}):
        assert names(plots.plot_next_token(FIVE[:1], [text], ax=Figure().add_subplot())) == [repr(text)]


def test_the_last_bar_holds_all_the_others(ax):
    plots.plot_next_token(torch.zeros(100, dtype=torch.bfloat16, requires_grad=True), ax=ax)
    assert names(ax)[-1] == "88 others" and widths(ax)[1][-1] == pytest.approx(0.88)


def test_the_curve_ends_at_the_last_token_kept(ax):
    logits = torch.cat([-torch.arange(5000.0) / 1000, torch.tensor([-math.inf])]).flip(0)
    plots.plot_next_token(logits, top_k=3333, view="ranks", ax=ax)
    ranks, probs = ax.lines[1].get_data()
    assert ranks[-1] == 3333 and probs[-1] / probs[0] == pytest.approx(math.exp(-3.332))


def test_speculation_splits_the_target_into_accepted_and_resampled(ax):
    draft, target = torch.tensor([0.5, 0.1, 0.4]), torch.tensor([0.3, 0.6, 0.1])
    plots.plot_speculation(draft, target, drawn=torch.tensor([1, 1, 1, 0]), ax=ax)
    wanted = [[0.1, 0.3, 0.1], [0.5, 0, 0], [0, 0.2, 0.3]]
    torch.testing.assert_close(torch.tensor(widths(ax)).float(), torch.tensor(wanted))
    assert ax.lines[0].get_xdata().tolist() == [0.75, 0.25, 0] and "50.0%" in ax.get_title()


def test_an_audit_gets_a_dot_only_where_it_has_a_verdict(ax):
    found = [(10, "pass", 90, (0.6, 1.3)), (14, "fail", 900, (8, 10)), (20, "not enough draws", 0, (0, 99))]
    checks = [Check(str(g), v, "", observed=n, expected=100, gap=g, interval=i) for g, v, n, i in found]
    plots.plot_audit({"_$\\bad{$": Report("Audit", "mine", tuple(checks))}, ax=ax)
    assert [(line.get_marker(), line.get_ydata()[0]) for line in ax.lines[:-1]] == [("o", 0.9), ("^", 2.5)]
    assert [tuple(bar.get_segments()[0][:, 1]) for bar in ax.collections] == [row[3] for row in found]
    assert ax.get_legend().get_texts()[0].get_text() == "_$\\bad{$"


def test_an_audit_keeps_a_known_samplers_colour_and_gives_it_to_no_other(ax):
    report = Report("Audit", "", (Check("", "pass", "", observed=9, expected=9, gap=4, interval=(0, 2)),))
    plots.plot_audit(dict.fromkeys(["a", "b", "c", "d", "gumbel_fp32", "moelab"], report), ax=ax)
    colors = [line.get_color() for line in ax.lines[:-1]]
    known = plots.plot_tail_ratios([1], {"gumbel_fp32": [1], "moelab": [1]}, ax=Figure().add_subplot())
    assert len(set(colors)) == 6 and colors[4:] == [line.get_color() for line in known.lines[1:]]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: plots.plot_next_token(FIVE[None]), "logits must have shape"),
        (lambda: plots.plot_next_token(FIVE * math.nan), "NaN"),
        (lambda: plots.plot_next_token(FIVE, "abcde"), "tokens must be a list"),
        (lambda: plots.plot_next_token(FIVE, list("abcdef")), "tokens must have at most 5"),
        (lambda: plots.plot_next_token(FIVE, top_p=0), "top_p"),
        (lambda: plots.plot_next_token(FIVE, view="pie"), "view"),
        (lambda: plots.plot_speculation(FIVE, FIVE.softmax(0)), "draft_probs must be at least 0 and sum"),
        (lambda: plots.plot_speculation(*[FIVE.softmax(0)] * 2, drawn=torch.tensor([-1])), "drawn"),
        (lambda: plots.plot_audit([]), "reports must be"),
        (lambda: plots.plot_audit(Report("Audit", "mine", ())), "no tail check"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
