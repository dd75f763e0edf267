import math

import pytest
import torch

import moelab
from tests.notebooks.running import run


@pytest.fixture(scope="module")
def default():
    return run(5)


def test_five_tokens_are_as_by_hand(default):
    table = [[64, 16, 4, 1, 1], [8, 4, 0, 0, 0], [8, 4, 2, 1, 1], [8, 4, 2, 0, 0], [8, 4, 0, 0, 0]]
    for probs, weights in zip(default["probs"].values(), table, strict=True):
        assert probs == pytest.approx([weight / sum(weights) for weight in weights], abs=1e-6)


def test_the_filters_on_real_rows(default):
    top_k, top_p, _ = default["kept"].values()
    assert top_k == [50] * 6 and min(top_p) == 1 and max(top_p) > 1000
    _, by_mass, by_ratio = (
        moelab.sampling_probs(default["row"][None], temperature=2, **rule).count_nonzero()
        for rule in default["rules"].values()
    )
    assert by_mass > 100 * by_ratio and "keep 4 of 49,152 tokens" in default.answer


def test_speculation_gives_the_target(default):
    verified = default["verified"]
    assert (verified.ids[:, 0].bincount(minlength=40) / 50_000 - default["p"]).abs().max() < 0.01
    assert verified.accepted.float().mean() == pytest.approx(default["rate"], abs=0.01)
    for measured, predicted in default["yields"].values():
        assert measured == pytest.approx(predicted, rel=0.03)


def test_the_audits(default):
    report = default["report"]
    assert {"fit, many tokens", "NaN row"} <= set(report.failed) and report["fit, few tokens"]
    assert "my_sampler fails: fit, many tokens" in default.answer
    verdicts = {name: audit["tail at gap 10"].verdict for name, audit in default["reports"].items()}
    assert list(verdicts.values()) == ["fail", "fail", "fail", "pass", "pass"], verdicts


def test_the_spike_fails_the_far_tail_at_the_quoted_budget():
    assert (
        "far tail" in moelab.numerics.audit(moelab.numerics.exhibit("flashinfer_before"), budget=2.4e8).failed
    )


def test_cells_can_be_run_again(default):
    default.assert_cells_can_be_run_again()


def test_a_correct_sampler_and_the_readers_logits():
    logits = torch.tensor([8.0, 4, 2, 1, 1, 0]).log().requires_grad_()
    own = {"LOGITS": logits, "TOKENS": list("abc"), "TOP_K": 0, "TOP_P": 0.8, "MIN_P": 0, "DRAFT_NOISE": 0}
    done = run(5, my_sampler=moelab.sample, BUDGET=1e6, **own)
    assert "keep 3 of 6 tokens, 87.5% of the mass" in done.answer and "probability 100%" in done.answer
    assert "my_sampler fails nothing. A pass needs BUDGET = " in done.answer


def test_greedy_settings_and_a_greedy_sampler():
    logits = torch.tensor([0.0, 2], dtype=torch.bfloat16)
    done = run(5, my_sampler=lambda logits: logits.argmax(1), LOGITS=logits, TEMPERATURE=0, BUDGET=1e6)
    assert f"keep 1 of 2 tokens, {1 / (1 + math.exp(-2)):.1%} of the mass" in done.answer
    assert "my_sampler fails: fit, few tokens" in done.answer
