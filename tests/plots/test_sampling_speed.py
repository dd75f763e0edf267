import io

import pytest

from moelab.bench import load_results

Figure = pytest.importorskip("matplotlib.figure").Figure
plot_sampling_times = pytest.importorskip("moelab.plots").plot_sampling_times

NAME = r"$\broken{$"  # raises if it is ever parsed as mathtext


@pytest.fixture
def run():
    """Made-up times: ours take 10 us a row, and a rival that has no filters 25."""

    def cell(top_k, batch):
        entries = {
            "moelab": {"us": 10 * batch},
            "moelab-unseeded": {"us": 1},
            NAME: {"offered": False} if top_k else {"us": 25 * batch},
        }
        problem = {
            "rows": NAME,
            "vocab": 9,
            "batch": batch,
            "filter": f"k{top_k}",
            "top_k": top_k,
            "top_p": 1,
        }
        return problem | {"floor_us": batch, "contenders": entries, "speedup": None if top_k else 2.5}

    cells = [cell(top_k, batch) for batch in (8, 1) for top_k in (0, 5)]
    return {"format": "moelab-bench", "device": NAME, "date": "", "sampling": cells}


def test_times_are_drawn_by_filter_and_batch(run):
    ax = plot_sampling_times(run, ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO(), dpi=20)
    ours, rival = ax.lines
    assert list(ours.get_ydata()) == [10, 80, 10, 80] and list(rival.get_ydata()[:2]) == [25, 200]
    assert [text.get_text() for text in ax.texts] == ["2.50x", "2.50x", "temperature only", "top-k 5"]
    (ours,) = plot_sampling_times(run, filter="k5", ax=Figure().subplots()).lines
    assert list(ours.get_ydata()) == [10, 80]


def test_what_was_not_measured_is_refused(run):
    with pytest.raises(ValueError, match="rows must be one of"):
        plot_sampling_times(run, rows="flat")
    with pytest.raises(ValueError, match="filter must be one of"):
        plot_sampling_times(run, filter="k7")
    with pytest.raises(ValueError, match="--suite sampling"):
        plot_sampling_times(load_results())
    with pytest.raises(TypeError, match="load_results"):
        plot_sampling_times([])
