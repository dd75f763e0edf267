"""A layer's rank loads before and after planning, with controls."""

import functools
import math
from dataclasses import replace

import ipywidgets
from matplotlib.figure import Figure

from moelab.placement import Placement, plan_placement
from moelab.placement.plan import MAX_SEARCHED_SLOTS
from moelab.plots.placement import COLORBAR, plot_placement
from moelab.plots.style import WIDTH
from moelab.plots.text import set_title
from moelab.traces import RoutingTrace
from moelab.traces.files import TraceOrPath, open_trace
from moelab.traces.integers import Integer, as_int
from moelab.widgets.controls import Panel, layer_slider, slider
from moelab.widgets.figure import wipe

MAX_STEPS, MAX_EXPERTS, MAX_RANKS, MAX_SPARE = 512, 512, 64, 4


def explore_placement(
    trace_or_path: TraceOrPath,
    *,
    step_tokens: Integer | None = None,
    ranks: Integer | None = None,
    spare: Integer | None = None,
) -> ipywidgets.Widget:
    """One layer's rank loads with no plan and with each method's: fitted on even steps, shown on odd ones.

    It uses the first 512 steps. The controls are its `ranks`, `spare` (slots a rank) and `layer`
    attributes, and the first two start at those arguments. `slots` is the number on all ranks, and
    `placements` holds the three that are shown, for that layer alone.
    """
    return PlacementExplorer(open_trace(trace_or_path), step_tokens, ranks, spare)


class PlacementExplorer(Panel):
    def __init__(
        self, trace: RoutingTrace, step_tokens: Integer | None, ranks: Integer | None, spare: Integer | None
    ) -> None:
        if trace.num_experts > MAX_EXPERTS:
            raise ValueError(f"trace_or_path must have at most {MAX_EXPERTS} experts, got {trace!r}")
        trace = replace(trace, weights=None, logits=None, tokens=None)
        self._halves = [trace.steps(slice(first, MAX_STEPS, 2), step_tokens=step_tokens) for first in (0, 1)]
        fit, held_out = (half.counts().any(dim=1) for half in self._halves)
        layers = [layer for layer, busy in zip(trace.layers, fit & held_out, strict=True) if busy]
        if not layers:
            raise ValueError(
                "trace_or_path must have a layer with tokens in an even step, to fit on, and in an odd one, "
                f"to hold out, got {trace!r}; a smaller step_tokens cuts more steps"
            )
        self._plans = functools.lru_cache(256)(self._plan)
        most = min(trace.num_experts, MAX_RANKS)
        ranks = min(8, most) if ranks is None else as_int("ranks", ranks, 1, MAX_SEARCHED_SLOTS)
        room = min(trace.num_experts, MAX_SEARCHED_SLOTS // ranks) - math.ceil(trace.num_experts / ranks)
        spare = 1 if spare is None else as_int("spare", spare, 0, room)
        self._most_spare = max(MAX_SPARE, spare)
        self.ranks = slider("ranks", min(2, most, ranks), max(most, ranks), ranks)
        self.spare = slider("spare slots a rank", 0, self._most_spare, spare)
        self.spare.style.description_width = "initial"
        self.layer = layer_slider(replace(trace, layers=tuple(layers)))
        self.caption = ipywidgets.HTML()
        controls = [self.ranks, self.spare, self.layer]
        super().__init__([controls], (WIDTH, 3.2), above=[self.caption], keep_axes=True)

    def _plan(self, layer: int, ranks: int, slots: int) -> dict[str, Placement]:
        fit = self._halves[0].select(layers=[layer])
        return {
            "no plan": Placement.contiguous(fit, ranks=ranks, slots=slots),
            "from totals": plan_placement(fit, ranks=ranks, slots=slots, method="totals"),
            "from steps": plan_placement(fit, ranks=ranks, slots=slots),
        }

    def _update(self) -> None:
        experts, ranks = self._halves[0].num_experts, self.ranks.value
        fewest = -(-experts // ranks)
        # No rank holds an expert twice, and the planner has a limit.
        self.spare.max = min(self._most_spare, experts - fewest, MAX_SEARCHED_SLOTS // ranks - fewest)
        slots = self.slots = ranks * (fewest + self.spare.value)
        self.placements = self._plans(self.layer.value, ranks, slots)
        self.caption.value = (
            f"{experts} experts in {slots} slots, {slots // ranks} a rank. Fitted on the even steps; shown "
            "and scored on the odd ones. A score of 1 is even load."
        )

    def _draw(self, figure: Figure) -> None:
        held_out = self._halves[1].select(layers=[self.layer.value])
        new = not figure.axes
        axes = figure.axes[:3] or [figure.add_axes((0.08 + 0.27 * n, 0.16, 0.25, 0.74)) for n in range(3)]
        wipe(*axes)
        for ax, (name, placement) in zip(axes, self.placements.items(), strict=True):
            plot_placement(placement, held_out, self.layer.value, colorbar=False, ax=ax)
            set_title(ax, f"{name}: {placement.score(held_out):.2f}")
            ax.set(xlabel="held-out step", ylabel="")
            ranks = range(0, placement.ranks, -(-placement.ranks // 8)) if ax is axes[0] else range(0)
            ax.set_yticks(ranks, map(str, ranks), fontsize=10)
            ax.set_ylim(placement.ranks - 0.5, -0.5)
        axes[0].set_ylabel("rank")
        if new:
            figure.colorbar(ax.images[0], cax=figure.add_axes((0.89, 0.16, 0.018, 0.74)), **COLORBAR)
