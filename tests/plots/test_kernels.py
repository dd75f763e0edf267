import numpy as np
import pytest
import torch

import moelab
from moelab.bench import problems, racing, results, tables

pytest.importorskip("matplotlib")
plots = pytest.importorskip("moelab.plots")

NAME = r"$\broken{$"  # raises if it is ever parsed as mathtext


@pytest.fixture
def run():
    """Made-up times: ours take 10 us a token and the rival 20, except that ours fail at 4 tokens."""
    rates, shape = {"bytes_per_s": 1e9, "flops_per_s": 1e10}, problems.Shape(NAME, 10, 4, 8, 2)

    def cell(tokens, ours, rival):
        ids = torch.tensor([[0, 1]] * tokens)
        work = racing.least_work(
            shape, problems.Problem(torch.zeros(tokens, 10), None, None, ids, None), rates
        )
        entries = {
            ours: {"failure": "wrong"} if tokens == 4 else {"us": 10 * tokens},
            rival: {"us": 20 * tokens},
        }
        found = racing.describe(shape, tokens) | work | racing.speedup(entries, ours)
        return found | {"routing": "uniform", "contenders": entries}

    experts = [cell(tokens, "moelab", NAME) for tokens in (1, 4, 100)]
    dense = [cell(tokens, "grouped", "dense") for tokens in (100, 1, 4)]
    header = {
        "format": results.FORMAT,
        "device": f"card {NAME}",
        "dtype": "fp32",
        "date": "today",
        "rates": rates,
    }
    return header | {"experts": experts, "dense": dense, "summary": tables.summarize(experts)}


def schedule(ids, num_experts):
    routing = moelab.Routing(ids, torch.ones(ids.shape))
    return moelab.tile_schedule(routing, num_experts=num_experts, hidden=64, width=64, tile_rows=16)


def boxes(ax, name):
    (found,) = (collection for collection in ax.collections if collection.get_gid() == name)
    return [path.get_extents() for path in found.get_paths()]


def line(ax, label):
    (found,) = (line for line in ax.lines if line.get_label().startswith(label))
    return found.get_ydata()


def test_tiles_stack_up_to_each_experts_load(ax):
    ids = torch.randint(-1, 5, (60, 2))
    tiles = schedule(ids, 7)
    assert plots.plot_schedule(tiles, num_experts=7, ax=ax) is ax
    for expert in range(5):
        mine = [box for box in boxes(ax, "rows") if box.x0 < expert < box.x1]
        assert sum(box.height for box in mine) == mine[-1].y1 == (ids == expert).sum()
    assert sum(box.height for box in boxes(ax, "padding")) == tiles.height.sum() - (ids >= 0).sum()
    assert ax.get_xlim()[1] > 6


def test_the_sort_joins_each_pair_to_its_place(ax):
    plots.plot_schedule(schedule(torch.tensor([[2, 0], [2, 1]]), 3), view="sort", ax=ax)
    assert [box.x0 + 0.5 for box in boxes(ax, "unsorted")] == [1, 3, 0, 2]
    below = [text.get_text() for text in ax.texts if text.get_position()[1] == 0]
    assert below == ["pair 1\nexpert 0", "pair 3\nexpert 1", "pair 0\nexpert 2", "pair 2\nexpert 2"]


@pytest.mark.parametrize("view", ["tiles", "sort"])
def test_an_empty_schedule_draws(ax, view):
    plots.plot_schedule(schedule(torch.full((3, 2), -1), 4), view=view, ax=ax)
    assert "0 " in ax.get_title()


def test_roofline(run, ax):
    plots.plot_roofline(run, ax=ax)
    tflops = 2 * 2 * 120 / 10e-6 / 1e12
    np.testing.assert_allclose(line(ax, NAME), [tflops, np.nan, tflops])
    assert line(ax, "roof").max() == pytest.approx(0.01)
    assert f"stored results: card {NAME}" in ax.get_title()


def test_speedups(run, ax):
    plots.plot_speedups(run, ax=ax)
    np.testing.assert_allclose(line(ax, "uniform: 2.00x"), [2, np.nan, 2])


def test_speedups_name_the_peers_briefly(run, ax):
    run["experts"][0]["contenders"] |= {"a.b.mine:default": {}, "a.b.mine:wide": {}}
    plots.plot_speedups(run, ax=ax)
    title = "".join(ax.get_title(side) for side in ("left", "center"))
    assert title.count("mine") == 1 and "a.b" not in title and "wide" not in title


def test_dense_floor_reads_every_expert_and_multiplies_by_all(run, ax):
    plots.plot_dense_vs_grouped(run, ax=ax)
    np.testing.assert_allclose(line(ax, "dense, measured"), [20, 80, 2000])
    floor = line(ax, "dense, floor (a model)")
    assert floor[0] == pytest.approx(4 * (8 * 120 + 2 * 10) / 1e3)
    assert floor[2] == pytest.approx(2 * 100 * 8 * 120 / 1e4)


def test_the_quantised_dense_floor_reads_packed_bytes(ax):
    stored = results.load_results(suite="quantized_dense")
    plots.plot_dense_vs_grouped(stored, format="nvfp4", shape="granite", ax=ax)
    cells = [cell for cell in stored["quantized_dense"] if cell["shape"] == "granite"]
    np.testing.assert_allclose(line(ax, "dense, measured"), [c["contenders"]["dense"]["us"] for c in cells])
    packed = 32 * 3 * 1024 * 512 * 4.5 / 8
    floor = 1e6 * packed / stored["rates"]["bytes_per_s"]
    assert line(ax, "dense, floor (a model)")[0] == pytest.approx(floor, rel=1e-3)
    with pytest.raises(ValueError, match="format must be one of 'nvfp4'"):
        plots.plot_dense_vs_grouped(stored, format="fp8")


def test_bad_arguments(run):
    tiles = schedule(torch.full((5000, 1), 3), 4)
    with pytest.raises(TypeError, match="tile_schedule"):
        plots.plot_schedule(run)
    with pytest.raises(ValueError, match="num_experts must be between 4"):
        plots.plot_schedule(tiles, num_experts=3)
    with pytest.raises(ValueError, match="4096, got 5000"):
        plots.plot_schedule(tiles, view="sort")
    with pytest.raises(TypeError, match="load_results"):
        plots.plot_speedups("run.json")
    with pytest.raises(ValueError, match="routing must be one of 'uniform'"):
        plots.plot_roofline(run, routing="skewed")
    with pytest.raises(ValueError, match="--suite dense"):
        plots.plot_dense_vs_grouped(run | {"dense": []})


def test_the_sort_uses_each_experts_colour_with_readable_text(ax):
    from matplotlib.colors import to_hex

    from moelab.traces.display import expert_colors

    plots.plot_schedule(schedule(torch.tensor([[0, 8]]), 9), view="sort", num_experts=torch.tensor(9), ax=ax)
    above, below, lines = ax.collections
    for drawn in (above.get_facecolor(), below.get_facecolor(), lines.get_color()):
        assert [to_hex(color) for color in drawn] == expert_colors(9)[::8]
    assert [text.get_color() for text in ax.texts[:2]] == ["#000000", "#ffffff"]


def test_tiles_of_a_dark_expert_are_parted_in_white(ax):
    plots.plot_schedule(schedule(torch.tensor([[0, 8]] * 40), 9), ax=ax)
    assert [(round(box.x0 + 0.42), box.y0) for box in boxes(ax, "joins")] == [(8, 16), (8, 32)]


def test_the_tile_height_moves_a_batch_on_the_roofline(ax):
    stored, routing = results.load_results(), moelab.Routing(torch.zeros(20, 1).long(), torch.ones(20, 1))
    for rows in (4, 1024):
        tiles = moelab.tile_schedule(routing, num_experts=1, hidden=64, width=64, tile_rows=rows)
        plots.plot_roofline(stored, cost=moelab.bench.tile_cost(tiles, hidden=64, width=64), ax=ax)
    short, tall = (drawn for drawn in ax.lines if drawn.get_label() == "your batch (a model)")
    np.testing.assert_allclose(short.get_xdata(), [4, 20])  # a weight's 2 bytes serve 2 operations a row
    np.testing.assert_allclose(tall.get_ydata(), stored["rates"]["flops_per_s"] / 1e12 * 20 / 1024)
