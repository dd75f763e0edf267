import numpy as np
import pytest
import torch

import moelab
from moelab import RoutingTrace

widgets = pytest.importorskip("moelab.widgets")


def test_it_fits_on_even_steps_and_shows_odd_ones():
    ids = torch.rand(96, 2, 12, generator=torch.Generator().manual_seed(0)).topk(3).indices
    widget = widgets.explore_placement(RoutingTrace.from_ids(ids, 12, layers=[3, 5]), step_tokens=8)
    first = widget.placements
    widget.ranks.value = 5
    layer = RoutingTrace.from_ids(ids[:, 1:], 12, layers=[5])
    fit, held_out = (layer.steps(slice(start, None, 2), step_tokens=8) for start in (0, 1))
    expected = [
        moelab.Placement.contiguous(fit, ranks=5, slots=20),
        moelab.plan_placement(fit, ranks=5, slots=20, method="totals"),
        moelab.plan_placement(fit, ranks=5, slots=20),
    ]
    assert list(widget.placements.values()) == expected and "20 slots" in widget.caption.value
    for ax, placement in zip(widget.image.figure.axes, expected, strict=False):
        assert ax.get_title().endswith(f"{placement.score(held_out):.2f}")
        np.testing.assert_allclose(
            ax.images[0].get_array(), placement.rank_loads(held_out)[:, 0].T / (24 / 5)
        )
    widget.ranks.value = 8
    assert widget.placements is first


@pytest.mark.parametrize(("experts", "spare"), [(1, 0), (3, 1)])
def test_settings_that_cannot_be_planned_are_out_of_reach(experts, spare):
    counts = torch.ones(3, 3, experts, dtype=torch.int64)
    counts[:, 0] = counts[1, 2] = 0  # nothing to fit on; nothing held out
    widget = widgets.explore_placement(RoutingTrace.from_counts(counts))
    widget.ranks.value, widget.spare.value = 0, 99
    assert widget.layer.options == (1,) and widget.spare.value == spare
    assert widget.placements["from steps"].table.shape == (1, widget.ranks.value * experts)


def test_a_trace_it_cannot_show():
    with pytest.raises(ValueError, match="smaller step_tokens"):
        widgets.explore_placement(RoutingTrace.from_ids([[[0]]] * 40, 2))
    with pytest.raises(ValueError, match="step_tokens must be None"):
        widgets.explore_placement(RoutingTrace.from_counts([[[1, 1]]] * 4), step_tokens=8)
    with pytest.raises(ValueError, match="at most 512 experts"):
        widgets.explore_placement(RoutingTrace.from_ids([[[0]]] * 64, 2000))
