import pytest
import torch

import moelab

pytest.importorskip("ipywidgets")
explore_tiles = pytest.importorskip("moelab.widgets.tiles").explore_tiles


def test_each_control_changes_the_picture_and_layers_and_heights_keep_its_scale():
    ids = torch.zeros(200, 2, 1, dtype=torch.int64)  # layer 3 uses one expert, and layer 7 four
    ids[:, 1, 0] = torch.arange(200) % 4
    controls, image, _ = explore_tiles(moelab.RoutingTrace.from_ids(ids, 4, layers=[3, 7])).children
    tokens, layer, _, height = controls.children
    scale = image.figure.axes[0].get_ylim()
    for control, value, title in [
        (height, 16, "200 pairs in 16 tiles"),
        (layer, 3, "200 pairs in 13 tiles"),
        (tokens, 2, "2 pairs in 1 tile:"),
    ]:
        control.value = value
        ax, _ = image.figure.axes
        assert ax.get_title().startswith(title)
        assert (ax.get_ylim() == scale) == (control is not tokens)
        assert ("skip the sort" in ax.get_xlabel()) == (control is tokens)


def test_skew_and_tile_height_each_move_the_padding_and_the_cost():
    widget, seen = explore_tiles(moelab.example_trace(), tokens=1000, skew=1.5, tile_rows=48, layer=3), []
    assert (widget.skew.label, widget.tile_rows.label, widget.layer.value) == ("Zipf 1.5", "48 rows", 3)
    for control, value in [(widget.skew, 0), (widget.tile_rows, 128), (widget.skew, 4)]:
        control.value = value
        tiles, cost = widget.image.figure.axes
        seen += [tiles.get_title(), cost.get_title("left")]
    assert len(set(seen)) == 6 and widget.layer.disabled


def test_a_trace_without_ids_is_refused():
    with pytest.raises(ValueError, match="ids of at least one token"):
        explore_tiles(moelab.RoutingTrace.from_counts(torch.ones(1, 2, 4, dtype=torch.int64)))
    with pytest.raises(TypeError, match="RoutingTrace"):
        explore_tiles(torch.zeros(3, 2, 1))
