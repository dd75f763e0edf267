import math

import pytest
import torch

from moelab import numerics
from tests.notebooks.running import run

OWN = {"TOKENS": ["top", "near", "far"], "VOCAB": 64}


@pytest.fixture(scope="module")
def default():
    return run(4)


def test_the_answer_names_lost_tokens_with_their_mass(default):
    assert "' orange' should have 0.0025, and gets 0.0012" in default.answer
    assert "' smoothie' should have 2.7e-05, and gets 0\n" in default.answer
    errors, every = default["errors"], default["every"]
    assert len(errors.never) > len(errors.true) / 2 == 49_152 / 2
    worse = [every[f"gumbel_{bits}"] for bits in ("fp64", "fp32", "fp16", "bf16")]
    for values in ([e.lost_mass for e in worse], [e.true[e.lost[0]] for e in worse]):
        assert values == sorted(values)
    assert all(1e-17 < e.true[e.lost[0]] < 1e-15 for e in (every["moelab"], every["gumbel_fp64"]))


def test_the_trick(default):
    assert "milk wins" in default.text
    assert (default["wins"] / 100_000).tolist() == pytest.approx([0.5, 0.3, 0.1, 0.07, 0.03], abs=0.005)


def test_the_floats_next_to_one(default):
    words = 2**32 - 1 - torch.arange(4096)
    before, after, textbook = default["before"], default["after"], numerics.exhibit("gumbel_fp32")
    assert (before.uniform(words) == 1).sum() == 128 and len(before.uniform(default["high"]).unique()) == 5
    assert textbook.noise(words[0]) == -math.inf
    assert textbook.noise(words[256]) - before.noise(words[256]) == pytest.approx(0.37, abs=0.01)
    assert [float(s.noise(words).max()) for s in (textbook, before, after)] == pytest.approx(
        [16.6, 46.05, 15.6], abs=0.05
    )
    for name, ceiling, ones in [("gumbel_fp16", 7.6, 4096), ("gumbel_bf16", 5.5, 512)]:
        noise = numerics.exhibit(name).noise(2**32 - 1 - 2**14 * torch.arange(1, 4096))
        assert float(noise.max()) == pytest.approx(ceiling, abs=0.05)
        assert noise.isinf().sum() == 2**18 // ones


def test_the_spike(default):
    caught = [line for line in default.text.splitlines() if " wins with " in line]
    assert caught and all(line.endswith("u = 1.00000000; after the fix, token 0") for line in caught)
    assert 2**25 / default["VOCAB"] == 256 and round(math.exp(30) / default["VOCAB"] / 1e6) == 82
    spike = default["spike"]
    assert spike.sampled[spike.invented[:100]].tolist() == pytest.approx([2**-25] * 100, rel=0.01)


def test_the_lost_tail(default):
    ratios = default["ratios"]
    assert max(ratios["flashinfer_after"][20:] + ratios["exponential_race"][20:]) == 0
    assert ratios["gumbel_log1p"][22] > 0.9 and ratios["gumbel_log1p"][24] < 0.5
    assert ratios["gumbel_fp32"][30] > 1 > ratios["gumbel_fp16"][20] > ratios["gumbel_fp32"][20]
    assert ratios["gumbel_bf16"][4] > 0.5 > ratios["gumbel_bf16"][6]
    assert ratios["gumbel_fp16"][6] > 0.5 > ratios["gumbel_fp16"][8]
    assert ratios["moelab"] == pytest.approx([1] * 31, abs=1e-4)
    drawn, predicted, due = (default[name] for name in ("drawn", "predicted", "due"))
    assert abs(drawn - predicted) < 4 * math.sqrt(predicted) < due - predicted
    assert "270 if exact\ncdf_fp32: 0\nmoelab: 270" in default.text


def test_the_things_to_look_for():
    assert numerics.tail_ratio("gumbel_bf16", [2, 5], vocab=16).tolist() == pytest.approx([1, 0.8], abs=0.15)
    narrow, wide = (numerics.tail_ratio("cdf_fp16", [10], vocab=size) for size in (256, 4096))
    assert narrow > 0.8 and wide < 0.3
    row = numerics.example_logits().row("choice")[0]
    cold, warm = (numerics.token_errors("gumbel_bf16", row, temperature=heat) for heat in (0.5, 1))
    assert cold.lost_mass < warm.lost_mass / 5
    assert numerics.token_errors("flashinfer_before", row, temperature=0.7).invented_mass > 1e-3


def test_the_h100(default):
    misses = default["compare"](default["real"])["miss"].abs().groupby(level=0).max()
    assert sorted(misses.index[misses > 4]) == sorted(default["fast"])
    assert default["compare"](default["fast"], log_error=default["log_error"])["miss"].abs().max() < 4
    *_, large = (dict(zip(default["timed"], us, strict=True)) for us in default["times"].values())
    assert min(large, key=large.get) == "moelab" and large["flashinfer-gumbel"] < large["flashinfer"]


def test_a_reply(default):
    bf16, before, after = default["astray"].values()
    assert 0.9 < sum(before) / 6 < sum(after) / 6 < 1.3 and sum(bf16) / 6 > 100
    assert numerics.reply_cost("gumbel_fp16", default["example"].logits).lost > 100
    assert after[-1] > after[1] and before[-1] < before[1]  # the rows "open" and "fact"


def test_cells_can_be_run_again(default):
    default.assert_cells_can_be_run_again()


def test_a_running_sum_on_the_readers_logits():
    logits = torch.tensor([0.0, -1, -6, -7], requires_grad=True)  # fp16 cannot add the last two to 1
    answer = run(4, SAMPLER="cdf_fp16", LOGITS=logits, TEMPERATURE=0.5, **OWN).answer
    *_, far, last = (logits.detach().double() * 2).softmax(0)
    assert f"loses a mass of {far + last:.2g} and invents 0." in answer
    assert f"Never drawn: 2 of 4 tokens\n  'far' should have {far:.2g}, and gets 0\n  id 3 " in answer


def test_the_spike_on_masked_bf16_logits_without_texts():
    logits = torch.tensor([-30, 0, -math.inf], dtype=torch.bfloat16)
    answer = run(4, SAMPLER="flashinfer_before", LOGITS=logits, VOCAB=2).answer
    assert answer.endswith(
        f"Invented: 1 of 3 tokens\n  id 0 should have {math.exp(-30):.2g}, and gets 3e-08\n"
    )


@pytest.mark.parametrize("wrong", [{"SAMPLER": "bf16"}, {"LOGITS": "tea"}], ids=str)
def test_a_wrong_name_gets_the_right_ones(wrong):
    with pytest.raises(ValueError, match="must be one of"):
        run(4, **wrong)
