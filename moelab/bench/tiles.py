"""A model of what a tile schedule costs, from a run's two measured rates."""

from dataclasses import dataclass
from typing import Any

from moelab.bench.results import load_results
from moelab.bench.tables import Results
from moelab.checks import check_int


@dataclass(frozen=True)
class TileCost:
    """Times are in microseconds, for 16-bit gated experts. Activations and launches are left out."""

    device: str
    tiles: int
    useful_rows: int
    computed_rows: int
    flops: int  # the useful rows'
    read_us: float  # each chosen expert's weights, once
    reread_us: float  # and again for each of its further tiles, if the cache keeps nothing
    useful_us: float
    padding_us: float

    @property
    def padding(self) -> float:
        """Its share of the computed rows."""
        return 1 - self.useful_rows / self.computed_rows if self.computed_rows else 0.0

    @property
    def best_us(self) -> float:
        """Reading and arithmetic overlap, and the cache serves every repeated read."""
        return max(self.read_us, self.useful_us + self.padding_us)

    @property
    def worst_us(self) -> float:
        """The cache serves none."""
        return max(self.read_us + self.reread_us, self.useful_us + self.padding_us)

    def __repr__(self) -> str:
        best, worst = f"{self.best_us:,.0f}", f"{self.worst_us:,.0f}"
        return f"{best if best == worst else f'{best} to {worst}'} µs on {self.device}, by the model"


def tile_cost(schedule: Any, *, hidden: int, width: int, results: Results | None = None) -> TileCost:
    """The modelled time of a `moelab.tile_schedule`, at the rates of `results`: by default the H100's."""
    if getattr(schedule, "_fields", None) != ("order", "expert", "start", "stop", "height"):
        raise TypeError(f"schedule must come from moelab.tile_schedule, got {type(schedule).__name__}")
    check_int("hidden", hidden)
    check_int("width", width)
    results = load_results() if results is None else results
    weights, rates = 3 * hidden * width, results["rates"]
    read, multiply = 2e6 * weights / rates["bytes_per_s"], 2e6 * weights / rates["flops_per_s"]
    tiles, chosen = len(schedule.expert), len(schedule.expert.unique())
    useful, computed = len(schedule.order), int(schedule.height.sum())
    times = chosen * read, (tiles - chosen) * read, useful * multiply, (computed - useful) * multiply
    return TileCost(results["device"], tiles, useful, computed, 2 * weights * useful, *times)
