"""Which of Granite's experts matter, as `python -m benchmarks.importance` measured it."""

from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from moelab.hf.measuring import SCORES, Importance
from moelab.host import on_host
from moelab.traces.examples import FOLDER
from moelab.traces.table import Table

RANKED = ("load", "reap", "fisher")


@on_host
@dataclass(frozen=True, eq=False, repr=False)
class ImportanceStudy(Table):
    """As a table it has a row for each of three scores: how well it predicts ablations, and prunes.

    Attributes:
        scores: the result of `importance`.
        ablations: for some experts drawn at random, the KL that ablating each one causes.
        pruned: for "prose" and "code", [3,texts], the held-out KL without each score's lowest quarter.
        perplexity: the model's, on held-out prose.
        super_experts: the two with the largest `max_output`, and that perplexity without each.
    """

    scores: Importance
    ablations: dict[tuple[int, int], float]
    pruned: dict[str, Tensor]
    perplexity: float
    super_experts: dict[tuple[int, int], float]

    def to_dict(self) -> dict[str, Any]:
        """Each figure is followed by its standard error."""
        import numpy as np
        from scipy import stats

        def correlation(by: str) -> tuple[float, float]:
            pairs = [self.scores.of(expert, by) for expert in self.ablations], list(self.ablations.values())
            samples = np.random.default_rng(0).integers(len(self.ablations), size=(1000, len(self.ablations)))
            ranks = (stats.rankdata(np.array(values)[samples], axis=1) for values in pairs)
            return stats.spearmanr(*pairs).statistic, stats.pearsonr(*ranks, axis=1).statistic.std()

        columns: dict[str, Any] = {"score": RANKED}
        columns["correlation"], columns["correlation_se"] = zip(*map(correlation, RANKED), strict=True)
        for name, kl in self.pruned.items():
            columns[f"{name}_kl"], columns[f"{name}_kl_se"] = kl.mean(1).tolist(), stats.sem(kl, axis=1)
        return columns

    def _title(self) -> str:
        return "Granite: rank correlation with true ablations, and held-out KL with a quarter pruned"

    def _summary(self) -> dict[str, Any]:
        columns = self.to_dict()
        return {"score": RANKED} | {
            name: [f"{x:.2f} ± {error:.2f}" for x, error in zip(values, columns[f"{name}_se"], strict=True)]
            for name, values in columns.items()
            if f"{name}_se" in columns
        }


def example_importance() -> ImportanceStudy:
    """Granite 3.1 1B-A400M's scores, beside true ablations and the cost of pruning by each."""
    stored = load_file(FOLDER / "example_importance.safetensors")

    def by_expert(experts: str, values: str) -> dict[Any, float]:
        return dict(zip(map(tuple, stored[experts].tolist()), stored[values].tolist(), strict=True))

    return ImportanceStudy(
        Importance(tuple(range(len(stored["load"]))), **{name: stored[name] for name in SCORES}),  # type: ignore[arg-type]
        by_expert("ablated", "ablated_kl"),
        {name: stored[f"pruned_{name}"] for name in ("prose", "code")},
        float(stored["perplexity"]),
        by_expert("super_experts", "super_perplexities"),
    )
