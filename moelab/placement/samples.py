"""Steps to fit on: the trace's own, blended with noise so that the search cannot learn their accidents.

A few dozen steps show many correlations that are chance. So each sample is the mean load, plus part of a
real step's deviation from it, plus a made-up deviation. With ids that comes from tokens drawn at random, and
so keeps what thousands of tokens say about which experts fire together. With counts alone, each expert's
comes from a step of its own. The blend follows Ledoit and Wolf's rule for shrinking a covariance.
"""

import numpy as np

from moelab.placement.search import holdings
from moelab.traces import RoutingTrace
from moelab.traces.counting import cut_into_steps
from moelab.traces.integers import Integer
from moelab.traces.stats.counting import Steps

DRAWN = 32  # tokens in a made-up step; its noise is scaled to the real steps' size
# A step weighs its size to this power. At 0, the chance in small decode steps unbalances the large prefill
# ones. At 1, a few prefill steps hide what decode steps repeat.
SIZE_POWER = 0.75


class Samples:
    """A step weighs `decay` times the one after it, and a large one more than a small one."""

    def __init__(self, trace: RoutingTrace, step_tokens: Integer | None, decay: float) -> None:
        self.trace, self.step_tokens = trace, step_tokens
        (pairs,) = Steps(trace, step_tokens).map(lambda counts: counts.sum(dim=2))
        busy = pairs.numpy().any(axis=1)
        if not busy.any():
            raise ValueError(f"trace must have some tokens that went to an expert, got {trace!r}")
        self.weights = busy * decay ** (busy.sum() - busy.cumsum())
        self.number, self.random = 512 if trace.num_experts <= 128 else 1024, np.random.default_rng(0)
        self.drawn = None
        if trace.ids is not None:
            step = cut_into_steps(trace, step_tokens)[1].numpy()
            self.tokens = np.bincount(step)
            chance = (self.weights * _by_size(self.tokens) / self.tokens)[step]
            picks = self.random.choice(len(step), (self.number, DRAWN), p=chance / chance.sum())
            self.drawn = trace.ids.numpy()[picks]  # [samples,DRAWN,L,K]

    def totals(self, layer: int) -> np.ndarray:
        """[E]: the decayed load."""
        return self.weights @ self._counts(layer)

    def steps(self, layer: int) -> np.ndarray:
        """[samples,E]: each expert's share of a step."""
        kept, shares, weights, _ = self._real(layer)
        if not len(kept):
            return np.zeros((1, shares.shape[1]))
        mean, random = weights @ shares, np.random.default_rng(1)
        deviations = shares - mean
        rows = weights.cumsum().searchsorted((np.arange(self.number) + 0.5) / self.number)
        real = deviations[rows] - deviations[rows].mean(axis=0)
        if self.drawn is None:
            noise = random.permuted(real, axis=0)
        else:
            bins = len(mean) + 1
            cells = self.drawn[:, :, layer] + 1 + bins * np.arange(self.number)[:, None, None]
            noise = np.bincount(cells.ravel(), minlength=self.number * bins).reshape(-1, bins)[:, 1:]
            noise = (noise - noise.mean(axis=0)) / max(noise.sum(axis=1).mean(), 1)
            noise *= np.sqrt(DRAWN / self.tokens[kept[rows], None])
        blend = _shrinkage(deviations, weights, noise)
        return mean + np.sqrt(1 - blend) * real + np.sqrt(blend) * (noise - noise.mean(axis=0))

    def worth_moving(self, layer: int, before: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
        """Start at the first table, and take each later one whose gain in score is more than noise."""
        _, shares, weights, pairs = self._real(layer)
        ranks, experts = len(before), self.trace.num_experts
        loaded, correction = holdings(before, experts), max(1 - weights @ weights, 1e-3)
        # A few steps cannot show their own noise, so allow for what random draws do to the busiest rank.
        chance = (2 + np.sqrt(2 * np.log(ranks))) * (weights**2 @ np.sqrt((ranks - 1) / pairs))
        for table in tables:
            holds = holdings(table, experts)
            scores, moves = ranks * (shares @ (holds / holds.sum(0)).T).max(axis=1), (holds & ~loaded).sum()
            if table is tables[0]:
                best, best_scores, best_moves = table, scores, moves
            gain, more = weights @ (best_scores - scores), moves - best_moves
            error = np.sqrt(weights**2 @ (best_scores - scores - gain) ** 2) / correction
            # Each move was fitted to these steps, so more moves must gain more standard errors.
            if gain > (max(chance, (2 + np.sqrt(more)) * error) if more > 0 else 0):
                best, best_scores, best_moves = table, scores, moves
        return best

    def _counts(self, layer: int) -> np.ndarray:
        """[steps,E]. One layer at a time, since all of them can take gigabytes."""
        trace = self.trace.select(layers=[self.trace.layers[layer]])
        return trace.counts_by_step(step_tokens=self.step_tokens)[:, 0].numpy()

    def _real(self, layer: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The steps that count: their indices, experts' shares, weights and numbers of pairs."""
        counts = self._counts(layer)
        pairs = counts.sum(axis=1)
        weights = self.weights * _by_size(pairs)
        (kept,) = weights.nonzero()
        return kept, counts[kept] / pairs[kept, None], weights[kept] / weights.sum(), pairs[kept]


def _by_size(sizes: np.ndarray) -> np.ndarray:
    return (sizes / max(sizes.max(), 1)) ** SIZE_POWER


def _shrinkage(deviations: np.ndarray, weights: np.ndarray, noise: np.ndarray) -> float:
    """The share of the two covariances' squared distance that the steps' own sampling error explains."""
    covariance = deviations.T @ (weights[:, None] * deviations)
    spread = (deviations**2).sum(axis=1) ** 2 - 2 * (deviations @ covariance * deviations).sum(axis=1)
    error = weights**2 @ (spread + (covariance**2).sum())
    distance = ((covariance - noise.T @ noise / len(noise)) ** 2).sum()
    return float(np.clip(error / max(distance, 1e-300), weights.max(), 1))
