"""Widgets that keep their Axes between pictures must keep nothing else."""

import pytest
import torch

from moelab import RoutingTrace

widgets = pytest.importorskip("moelab.widgets")


def trace(experts):
    logits = torch.randn(64, 1, experts, generator=torch.Generator().manual_seed(0))
    return RoutingTrace.from_ids(logits.topk(2).indices, experts, logits=logits)


@pytest.mark.parametrize(
    ("explore", "moves"),
    [
        (lambda: widgets.explore_tail(), {"precision": "bf16"}),
        (lambda: widgets.explore_placement(trace(6), step_tokens=8), {"ranks": 2}),
        (lambda: widgets.explore_routers(trace(8)), {"top_k": 5, "bias": 0.3}),
        (lambda: widgets.explore_routers(trace(64)), {"top_k": 16}),
    ],
    ids=["tail", "placement", "routers", "routers, listed"],
)
def test_a_picture_does_not_depend_on_those_before_it(explore, moves):
    widget = explore()
    for name, value in moves.items():
        getattr(widget, name).value = value
    picture, figure = bytes(widget.image.value), widget.image.figure
    for ax in figure.axes:
        figure.delaxes(ax)
    widget.image.redraw()
    assert bytes(widget.image.value) == picture
