import pytest
import torch

import moelab

explore_traffic = pytest.importorskip("moelab.widgets").explore_traffic


def test_each_control_changes_the_picture(tmp_path):
    ids = torch.tensor([[[0], [2]]] * 3)
    moelab.RoutingTrace.from_ids(ids, 3, layers=[3, 7]).save(tmp_path / "trace")
    widget = explore_traffic(tmp_path / "trace", hidden=4)
    assert widget.ranks.max == 3  # a rank needs an expert

    def matrix():
        return widget.image.figure.axes[0].images[0].get_array().tolist()

    assert matrix() == [[0, 0, 16]] * 3
    widget.layer.value = 3
    assert matrix() == [[16, 0, 0]] * 3
    widget.ranks.value = 2
    assert matrix() == [[32, 0], [16, 0]]
    widget.strategy.value = "DTP allgather"
    assert matrix() == [[32, 32]] * 2
    assert "model" in widget.image.figure.axes[-1].get_title()
    widget.tokens.value, widget.cost.value = 8192, "bytes"
    assert matrix() == [[8192 * 16 / 1000] * 2] * 2 and widget.compared.verdict in widget.caption.value
    assert "Bytes" in widget.image.figure.axes[-1].get_title()


def test_a_strategy_that_cannot_run_is_not_offered():
    widget = explore_traffic(
        moelab.RoutingTrace.from_ids(torch.zeros(1, 1, 23, dtype=torch.int64), 1), hidden=4
    )
    assert widget.strategy.options[0] == "DEP two_sided" and widget.ranks.value == 1


def test_a_trace_without_ids_is_refused():
    with pytest.raises(ValueError, match="not only counts"):
        explore_traffic(moelab.RoutingTrace.from_counts([[[1, 2]]]), hidden=4)
