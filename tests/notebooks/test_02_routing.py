import numpy as np
import pytest
import torch

import moelab
from tests.notebooks.running import run


@pytest.fixture(scope="module")
def done():
    return run(2)


def test_the_cases_by_hand(done):
    plain, biased, grouped = done["cases"].values()
    assert plain.ids.tolist() == [[0, 1], [3, 2], [1, 2], [0, 2]]
    by_hand = torch.tensor([[6 / 8, 2 / 8], [8 / 10, 2 / 10], [3 / 6, 3 / 6], [4 / 7, 3 / 7]])
    torch.testing.assert_close(plain.weights, by_hand)
    assert biased.ids[0].tolist() == [0, 3] and grouped.ids[3].tolist() == [2, 3]
    torch.testing.assert_close(biased.weights[0], torch.tensor([6 / 7, 1 / 7]))


def test_what_it_says_of_the_example(done):
    trace = done["trace"]
    assert (moelab.route(trace.logits.flatten(0, 1), top_k=8).ids == trace.ids.flatten(0, 1)).all()
    shares = {text.labels[0]: f"{text.counts()[0, 20] / len(text.ids):.0%}" for text in done["texts"]}
    assert shares == {"prose": "7%", "russian": "83%"}
    assert done["close"].any(dim=1).float().mean() > 0.5
    assert round(torch.finfo(torch.bfloat16).eps, 3) == 0.008
    lines = done.answer.splitlines()[1:]
    assert [line.split()[0] for line in lines if "100.0%" not in line] == ["deepseek_v3"] and len(lines) == 5
    router = moelab.Router(1, 32, 8, preset="deepseek_v3")
    assert (router.groups, router.top_groups) == (8, 4)


def test_cells_can_be_run_again(done):
    done.assert_cells_can_be_run_again()


def test_on_a_dump_of_ids_and_other_small_cases(tmp_path):
    np.save(path := tmp_path / "ids.npy", np.array([[[0, 1], [4, 2]], [[3, 1], [5, 6]]]))
    small = dict(SCORES=[[1, 2, 3, 4, 5, 6]], TOP_K=1, BIAS={0: 1}, GROUPS=3)
    done = run(2, PATH=path, HINTS=dict(num_experts=7), **small)
    assert [routing.ids.item() for routing in done["cases"].values()] == [5, 0, 5]
    assert done.answer == "In layer 1, token 1 chose experts [5, 6].\n" and "no margins" in done.text


def test_with_a_router_of_one_s_own(tmp_path):
    logits = torch.tensor([[[3.0, 2, 1, 0]], [[0, 1, 2, 3]]])
    moelab.RoutingTrace.from_ids(logits.topk(2).indices, 4, layers=[7], logits=logits).save(tmp_path / "t")
    mine = {"no expert 0": lambda logits: moelab.route(logits - torch.tensor([9, 0, 0, 0]), 2)}
    done = run(2, PATH=tmp_path / "t", LAYER=7, TOKEN=0, PRESETS=[], MY_ROUTERS=mine)
    assert done.answer.splitlines() == [
        "In layer 7, token 0 chose experts [0, 1].",
        "no expert 0   75.0% of its choices are as recorded; weights sum to 1.00",
    ]
