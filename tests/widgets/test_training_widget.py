import pytest

from moelab import RoutingTrace

widgets = pytest.importorskip("moelab.widgets")

LONG = RoutingTrace.from_counts([[[3, 1], [2, 2]], [[0, 0], [4, 0]], [[1, 3], [3, 5]]], layers=[4, 7])
SHORT = RoutingTrace.from_counts([[[1, 1, 1], [0, 0, 6]]], layers=[4, 7])


def shown(widget):
    """Each run's bar heights, or the note in their place."""
    return [
        ax.texts[0].get_text()
        if ax.texts
        else [bar.vertices[:, 1].max() for bar in ax.collections[0].get_paths()]
        for ax in widget.image.figure.axes[:2]
    ]


def test_the_controls_pick_a_step_and_a_layer(monkeypatch):
    name = "a sweep of the learning rate, 3e-4"
    widget = widgets.explore_training({"_$\\bad$": LONG, name: SHORT}, losses={name: {0: 2.5}})
    assert bytes(widget.image.value).startswith(b"\x89PNG")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)
    assert shown(widget) == [[0.75, 1.25], "run ended"]
    limits = widget.image.figure.axes[0].get_ylim()
    widget.step.value = 0
    assert shown(widget) == [[1, 1], [0, 0, 3]]
    bars, _, peaks, losses = widget.image.figure.axes
    assert bars.get_ylim() == limits and limits[1] > 3 and bars.get_title() == "_$\\bad$"
    assert peaks.lines[0].get_ydata().tolist() == [1, 2, 1.25] and peaks.lines[-1].get_xdata() == [0, 0]
    assert losses.lines[0].get_xydata().tolist() == [[0, 2.5]]
    assert losses.get_legend().get_texts()[1].get_text() == "a sweep …ate, 3e-4"
    widget.layer.value = 4
    assert shown(widget) == [[1.5, 0.5], [1, 1, 1]]
    widget.step.value = 1
    assert shown(widget) == ["no tokens", "run ended"]


def test_runs_it_cannot_show():
    with pytest.raises(
        ValueError, match=r"runs\['b'\] must have the first run's layers \(4, 7\), got \(0,\)"
    ):
        widgets.explore_training({"a": LONG, "b": RoutingTrace.from_counts([[[1]]])})
    with pytest.raises(ValueError, match="at most 512 experts"):
        widgets.explore_training({"a": RoutingTrace.from_ids([[[0]]], 513)})
    with pytest.raises(TypeError, match="runs must be a dict"):
        widgets.explore_training(LONG)
