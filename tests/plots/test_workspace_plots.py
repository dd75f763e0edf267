import itertools
import re
from pathlib import Path

import pytest
import torch

import moelab
from moelab.parallel import WorkspaceLayout, record_exchange

plots = pytest.importorskip("moelab.plots")
exchange = pytest.importorskip("moelab.plots.exchange")
workspace = pytest.importorskip("moelab.plots.workspace")
LAYOUT = WorkspaceLayout(ranks=8, max_tokens=2048, hidden=7168, top_k=8, dtype=torch.bfloat16)


def tagged(earlier=True):
    """This step's tokens start with 1 to 7, and the earlier step's with 8 to 16."""
    layer = moelab.MoE(8, 8, 6, 2).requires_grad_(False)
    layer.router.weight[:, 0] = 0
    x = torch.randn(16, 8)
    x[:, 0] = torch.arange(1, 17)
    return record_exchange(layer, x[:7].split([3, 2, 2]), earlier=x[7:].split(3) if earlier else None)


def test_the_map_draws_the_regions_given_to_scale(ax):
    regions = LAYOUT.regions(512, activations=(3584, torch.uint8), scales=(448, torch.float8_e4m3fn))
    regions["$mine^$"] = regions.pop("weights")._replace(name="$mine^$")
    plots.plot_workspace(LAYOUT, regions, ax=ax)
    whole = {p.get_label(): p for p in ax.patches if p.get_label() and p.get_y() == -0.5}
    labels = {text.get_text().split("\n")[0]: text.get_text() for text in ax.texts}
    assert set(whole) == set(regions)
    for name, region in regions.items():
        assert whole[name].get_x() * LAYOUT.nbytes == pytest.approx(region.offset)
        assert whole[name].get_width() * LAYOUT.nbytes == pytest.approx(region.nbytes)
        assert labels[name].endswith(f"\nat {region.offset:,}")


def test_the_map_counts_the_taken_slots(ax):
    plots.plot_workspace(LAYOUT, LAYOUT.regions(32), received=torch.tensor([32, 0, 8, 0, 0, 0, 0, 10]), ax=ax)
    assert "1.44 MB, 0.305%" in ax.get_title()  # 50 slots of 28,736 bytes


def test_a_step_without_tokens_has_no_payload_strip(ax):
    plots.plot_workspace(LAYOUT, LAYOUT.regions(0), ax=ax)
    assert len(ax.get_yticks()) == 3


def test_stale_cells_are_exactly_the_earlier_step_s_tokens():
    recording = tagged()
    for phase in recording.workspaces:
        rows = [cell for cell in exchange.read_cells(recording, phase) if cell.region == "activations"]
        assert {cell.state for cell in rows if cell.value > 7} == {"stale"}
        assert {cell.state for cell in rows if cell.value == 0} == {"zero"}
        assert {cell.state for cell in rows if 1 <= cell.value <= 7} <= {
            "new" if phase == "send" else "earlier"
        }
    fresh = tagged(earlier=False)
    assert "stale" not in {c.state for phase in fresh.workspaces for c in exchange.read_cells(fresh, phase)}


def test_a_stale_slot_0_is_not_taken_for_untouched_bytes():
    x = torch.ones(1, 8)
    recording = record_exchange(moelab.MoE(8, 8, 2, 2), [x, x], earlier=[x, x[:0]])
    cells = [c for c in exchange.read_cells(recording, "before") if c.region == "topk_send_indices"]
    assert {(c.rank, c.value, c.state) for c in cells} == {(0, 0, "stale"), (1, 0, "zero")}


def test_whatever_a_phase_changes_is_marked_as_new():
    recording = tagged()
    phases = [list(exchange.read_cells(recording, phase)) for phase in recording.workspaces]
    for before, after in itertools.pairwise(phases):
        changed = [new for old, new in zip(before, after, strict=True) if old.value != new.value]
        assert {cell.state for cell in changed if cell.value != 0} == {"new"}
    assert {(cell.region, cell.value) for cell in phases[4] if cell.state == "new"} == {("expert_ids", -1)}


def test_the_followed_token_s_copies_are_outlined(ax):
    recording = tagged()
    plots.plot_exchange(recording, "send", token=4, ax=ax)
    sheet, cells = exchange.Sheet(recording), exchange.read_cells(recording, "send")
    holding = {sheet.place(*c[:3])[:2] for c in cells if c.region in ("x", "activations") and c.value == 5}
    assert len(holding) > 1 and {p.get_xy() for p in ax.patches if p.get_zorder() == 4} == holding


def test_bad_arguments_are_named():
    larger = WorkspaceLayout(ranks=16, max_tokens=2048, hidden=7168, top_k=8, dtype=torch.bfloat16)
    for call, error, message in [
        (lambda: plots.plot_workspace(3), TypeError, "layout must be"),
        (lambda: plots.plot_workspace(LAYOUT, 128), TypeError, "regions must be"),
        (lambda: plots.plot_workspace(LAYOUT, larger.regions()), ValueError, "regions must fit"),
        (lambda: plots.plot_workspace(LAYOUT, received=torch.full((8,), 2049)), ValueError, "received must"),
        (lambda: plots.plot_exchange(LAYOUT), TypeError, "recording must"),
        (lambda: plots.plot_exchange(tagged(), "dispatch"), ValueError, "phase must"),
        (lambda: plots.plot_exchange(tagged(), token=7), ValueError, "token must be between 0 and 6"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_page_s_examples_run():
    pytest.importorskip("ipywidgets")
    page = (Path(__file__).parents[2] / "docs/all_to_all.md").read_text(encoding="utf-8")
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    pytest.importorskip("matplotlib.pyplot").close("all")
    assert all(f'`"{phase}"`' in page for phase in scope["recording"].workspaces)
