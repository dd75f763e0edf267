import math

import numpy as np
import pytest
import torch

import moelab
from moelab import parallel
from tests.notebooks.running import run


@pytest.fixture(scope="module")
def default():
    return run(6)


def test_the_map(default):
    assert "360,832 bytes of metadata + 16,384 slots of 28,736 + 0 of padding = 471,171,456" in default.text
    assert default["slot"] == 2 * 2 * 7168 + 2 * 4 * 8
    assert {regions["activations"].offset for regions in default["steps"].values()} == {360_832}
    assert len({regions["combine"].offset for regions in default["steps"].values()}) == 4


def test_the_step_that_is_followed(default):
    recording = default["recording"]
    torch.testing.assert_close(recording.y, default["layer"](default["x"][:7]))
    assert recording.routing.ids[:2].tolist() == [[4, 5], [3, 5]]
    assert recording.path(0) == (0, [(2, 0)]) and recording.path(1) == (0, [(1, 0), (2, 1)])
    assert default["tags"] == [2, 8, 9] and default["ids"][1:] == [[-1, -1], [-1, -1]]
    assert torch.equal(sum(default["parts"]), recording.y[1])


def test_packed_tokens(default):
    assert default["row"] == {
        "activations": [14336, 7168, 3584, 14336],
        "scales": [0, 224, 448, 0],
        "combine": [14336] * 4,
    }
    assert len({exchange.layout.nbytes for exchange in default["exchanges"].values()}) == 1
    assert torch.equal(default["arrived"], moelab.quantize(default["batch"][:1], "mxfp8").dequantize())


def test_only_a_growing_step_reaches_the_old_results(default):
    safe = [line.split(":")[0] for line in default.text.splitlines() if "reaches 0 bytes" in line]
    assert safe == ["T from 32 to 16", "T from 32 to 32"] and default.text.count("dispatch reaches") == 4


def test_the_fill_is_what_a_real_dispatch_counts(default):
    ids = default["step"].ids[:, 0].long()
    thin = parallel.WorkspaceLayout(ranks=8, max_tokens=32, hidden=1, top_k=8, dtype=torch.float32)
    exchange = parallel.AllToAll(thin, 256)
    exchange.dispatch(torch.zeros(256, 1), moelab.Routing(ids, torch.ones(256, 8)), [32] * 8)
    assert default["taken"] == max(exchange.view(rank, "recv_counters").sum() for rank in range(8))
    assert round(8 * (1 - math.comb(224, 8) / math.comb(256, 8)), 1) == 5.3
    assert 0.6 < default["taken"] / 256 < 0.75


def test_cells_can_be_run_again(default):
    default.assert_cells_can_be_run_again()


def test_more_ranks_and_a_full_step():
    done = run(6, RANKS=16, MAX_TOKENS=4, TOKENS=4, HIDDEN=96, DTYPE=torch.float32, EXPERTS=16, TOP_K=16)
    nbytes = done["metadata"] + 64 * (2 * 4 * 96 + 2 * 4 * 16)
    assert done.answer.count(f"{nbytes:,} bytes") == 2 and "fills 64 of them (100.0%)" in done.answer


def test_a_dump_of_ids(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[[0, 1]], [[0, 5]], [[2, 4]]] * 50))
    done = run(6, PATH=tmp_path / "ids.npy", HINTS={"num_experts": 6}, RANKS=3, TOKENS=5, HIDDEN=50)
    assert done["layout"].top_k == 2 and "fills 10 of them" in done.answer
