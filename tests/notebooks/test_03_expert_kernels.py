import json
import math
import re
from collections import Counter

import numpy as np
import pytest

from moelab import bench
from tests.notebooks.running import run


@pytest.fixture(scope="module")
def default():
    return run(3)


def test_the_sort_and_the_padding(default):
    assert default["tiny"].order.tolist() == [1, 4, 3, 0, 2, 5, 7, 6]
    assert "Same as run_experts: True" in default.text
    assert (default["trace"].top_k, default["trace"].num_experts) == (8, 32)
    tiles, padding = zip(*((cost.tiles, cost.padding) for cost in default["costs"].values()), strict=True)
    assert list(tiles) == sorted(set(tiles), reverse=True) and list(padding) == sorted(set(padding))
    few = bench.tile_cost(default["tiles_of"](default["batch"][:2]), hidden=1024, width=512)
    assert few.padding > 0.9 and few.worst_us == few.read_us
    assert default.answer.startswith("256 tokens make 2,048 useful rows of 3,200 computed")


def test_the_claims_about_stored_times(default):
    for name in ("grouped_gemm", "find_tile", "compute_tile", "matmul"):
        assert f"def {name}(" in default[name].data.replace("def _", "def ")
    assert default["results"]["experts"][0]["routing"] == "uniform"
    assert [
        n for n, ratio in zip(default["tokens"], default["ratios"]["B200"], strict=True) if ratio < 1
    ] == [64, 128]
    assert all(
        cell["speedup"] > 1 for cell in default["packed"]["quantized_dense"] + default["dense"]["dense"]
    )
    eager = bench.load_results(suite="eager")["eager"]
    assert [cell["input"] for cell in eager[-3:]] == ["granite"] * 3
    assert [cell["call"] for cell in eager if cell["speedup"] < 1] == ["sample"] * 2


def test_cells_can_be_run_again(default):
    default.assert_cells_can_be_run_again()


def expect_answer(done, ids, rows, weights, rates):
    loads = Counter(ids.flatten().tolist())
    tiles = sum(math.ceil(load / rows) for load in loads.values())
    read, multiply = 2e6 * weights / rates["bytes_per_s"], 2e6 * weights * tiles * rows / rates["flops_per_s"]
    assert f"{len(ids):,} tokens make {ids.size:,} useful rows of {tiles * rows:,} computed" in done.answer
    times = re.search(r"They take (.*) µs", done.answer)[1].replace(",", "").split(" to ")
    assert [int(times[0]), int(times[-1])] == [round(max(n * read, multiply)) for n in (len(loads), tiles)]


def test_a_dump_of_ids_that_is_shorter_than_the_batch(tmp_path):
    ids = np.random.default_rng(0).random((90, 3, 12)).argsort()[..., :3]
    np.save(tmp_path / "ids.npy", ids)
    done = run(3, PATH=tmp_path / "ids.npy", HINTS={"num_experts": 12}, LAYER=2, TILE_ROWS=8, HIDDEN=4096)
    expect_answer(done, ids[:, 2], 8, 3 * 4096 * 512, bench.load_results()["rates"])


def test_heights_that_tie_are_all_named_with_the_reader_s_own():
    assert "16 or 32 or 48 or 64 or 128 rows a tile cost least" in run(3, TOKENS=1, TILE_ROWS=48).answer


def test_skew_on_a_slower_card(tmp_path):
    results = bench.load_results()
    results["rates"]["flops_per_s"] /= 10
    (tmp_path / "mine.json").write_text(json.dumps(results | {"dense": []}))
    done = run(3, SKEW=2, TOKENS=64, TILE_ROWS=128, RESULTS=tmp_path / "mine.json")
    assert (done["batch"] == 0).sum() == 64 and "the limit is arithmetic" in done.answer
    expect_answer(done, done["batch"].numpy(), 128, 3 * 1024 * 512, results["rates"])
