"""Local search for a placement whose busiest rank is light in every step, and not only on average.

It lowers a smooth maximum of the rank loads, log(sum(exp(load))), averaged over steps. The exponential turns
a move's effect on a rank into a product, of a factor for what leaves and one for what comes. So one matrix
product rates every move over all the steps.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TINY = 1e-7  # a smaller gain is rounding
DIGITS = 9  # ratings are rounded, so that ties fall the same way whatever the machine's BLAS
SHARPNESS = (1.5, 6, 24)  # the smooth maximum's unit is the rank loads' standard deviation over one of these


class State(NamedTuple):
    """A table, and what the search needs to know of it."""

    table: np.ndarray
    replicas: np.ndarray  # [E]
    weight: np.ndarray  # [R,S]: how much the cost depends on each rank's load in each step
    cost: float  # the smooth maximum


class Search:
    """One layer. A table is [R, slots a rank] and has no expert twice on a rank.

    Args:
        steps: [S,E], each expert's share of each step.
        allowed: [R,E], where an expert may go.
        loaded: [R,E], the pairs that cost no move.
        moves: the most other pairs that the result may have.
    """

    def __init__(self, steps: np.ndarray, allowed: np.ndarray, loaded: np.ndarray, moves: float) -> None:
        self.steps = np.ascontiguousarray(steps.T)  # [E,S], since experts are picked out all the time
        self.allowed, self.price, self.moves = allowed, (~loaded).astype(np.int64), moves
        self.visited: list[np.ndarray] = []  # the table after each step of each descent

    def improve(self, table: np.ndarray, restarts: int) -> np.ndarray:
        """A table whose true maximum is no higher, on average over the steps.

        Among hundreds of ranks, many middling loads can outweigh the busiest in a smooth maximum. If its
        best table has the higher true maximum, a sharper one is tried.
        """
        self.rank_of = np.arange(table.size) // table.shape[1]
        steps, spread = self.steps, self._loads(table).std()
        if spread < TINY:
            return table
        for sharpness in SHARPNESS:
            scale = min(sharpness / spread, 300 / np.abs(steps).max())  # no exponential may overflow
            self.steps = steps * scale
            self.factors = _factors(self.steps)
            best = self._restart(table, restarts)
            if self._peak(best) < self._peak(table) + TINY:
                return best
        return table

    def _restart(self, table: np.ndarray, restarts: int) -> np.ndarray:
        """Descend. Then, `restarts` times, shake the best table so far and descend again."""
        best, random = self._descend(table), np.random.default_rng(0)
        for _ in range(restarts):
            trial = self._descend(self._shake(best.table.copy(), random))
            if trial.cost < best.cost - TINY:
                best = trial
        return best.table

    def _descend(self, table: np.ndarray) -> State:
        state = self._state(table)
        while better := self._step(state):
            state = better
            self.visited.append(state.table)
        return state

    def _step(self, state: State) -> State | None:
        if not self.price[self.allowed].any():
            return self._swap(state) or self._replicate(state)
        # Where moves cost, take the better kind: swaps around the wrong replicas are wasted.
        options = filter(None, (self._swap(state), self._replicate(state)))
        return min(options, key=lambda option: option.cost, default=None)

    def _swap(self, state: State) -> State | None:
        """Make the best swaps. Ratings bound the cost from above, and add over distinct ranks."""
        table, weight, factor = state.table, state.weight, self.factors(state.replicas)
        experts, ranks = table.flatten(), self.rank_of
        emptied = factor[table]
        np.divide(weight[:, None], emptied, out=emptied)  # in place: to get fresh memory can take far longer
        change = emptied.reshape(table.size, -1) @ factor.T - weight.sum(axis=1)[ranks, None]  # [slots,E]
        change[~self._free(table)[ranks]] = np.inf
        change = change[:, experts]
        change = (change + change.T).round(DIGITS)
        if self.moves < np.inf:
            price, left = self._prices(table)
            change[price[:, experts] + price[:, experts].T > left] = np.inf
        partner, best = change.argmin(axis=1), change.min(axis=1)
        busy: set[int] = set()
        enough = min(-TINY, 0.3 * best.min())
        for i in np.argsort(best, kind="stable"):
            j = partner[i]
            if best[i] > enough or (busy and self.moves < np.inf):
                break
            if busy.isdisjoint((ranks[i], ranks[j])):
                busy |= {ranks[i], ranks[j]}
                experts[i], experts[j] = experts[j], experts[i]
        return self._state(experts.reshape(table.shape)) if busy else None

    def _replicate(self, state: State) -> State | None:
        """Give one replica's slot to another expert."""
        table, replicas, weight, cost = state
        (spare,) = (replicas[table.ravel()] > 1).nonzero()
        if not len(spare):
            return None
        old, ranks = table.ravel()[spare], self.rank_of[spare]
        fewer, factor, more = (self.factors((replicas + extra).clip(1)) for extra in (-1, 0, 1))
        here, on_holders = weight[ranks], holdings(table, len(replicas)).T @ weight
        change = (here / factor[old]) @ more.T - here.sum(axis=1)[:, None]
        # The other replicas of the old expert get more, and those of the new one less.
        change += ((on_holders[old] - here).clip(0) * (fewer / factor - 1)[old]).sum(axis=1, keepdims=True)
        change += (on_holders * (more / factor - 1)).sum(axis=1)
        price, left = self._prices(table)
        change[~self._free(table)[ranks] | (price[spare] > left)] = np.inf
        # A rating is off where the two experts share a rank, so the best few are checked.
        for flat in np.argsort(change.round(DIGITS), axis=None, kind="stable")[:3]:
            i, expert = divmod(flat, change.shape[1])
            trial = table.copy()
            trial.flat[spare[i]] = expert
            if change[i, expert] < np.inf and (after := self._state(trial)).cost < cost - TINY:
                return after
        return None

    def _shake(self, table: np.ndarray, random: np.random.Generator) -> np.ndarray:
        experts, ranks = table.reshape(-1), self.rank_of
        for i, j in random.integers(table.size, size=(4, 2)):
            free = self._free(table)
            if free[ranks[i], experts[j]] and (experts == experts[i]).sum() > 1 and random.random() < 0.5:
                experts[i] = experts[j]
            elif free[ranks[i], experts[j]] and free[ranks[j], experts[i]]:
                experts[[i, j]] = experts[[j, i]]
        return table

    def _free(self, table: np.ndarray) -> np.ndarray:
        """[R,E]: whether each rank may take each expert."""
        return self.allowed & ~holdings(table, len(self.steps))

    def _prices(self, table: np.ndarray) -> tuple[np.ndarray, float]:
        """The moves that it would add for each slot to take each expert, and the moves left."""
        paid = self.price[self.rank_of, table.ravel()]
        return self.price[self.rank_of] - paid[:, None], self.moves - paid.sum()

    def _loads(self, table: np.ndarray) -> np.ndarray:
        """[R,S]."""
        parts = 1 / np.bincount(table.ravel())[table]
        return (parts[:, None] @ self.steps[table])[:, 0]

    def _peak(self, table: np.ndarray) -> float:
        return float(self._loads(table).max(axis=0).mean())

    def _state(self, table: np.ndarray) -> State:
        loads = self._loads(table)
        top = loads.max(axis=0)
        weight = np.exp(loads - top)
        total = weight.sum(axis=0)
        weight *= 1 / (len(total) * total)
        return State(table, np.bincount(table.ravel()), weight, float((top + np.log(total)).mean()))


def _factors(steps: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From each expert's replicas [E] to exp(one replica's load) [E,S], with no exponential taken twice."""

    @functools.cache
    def row(expert: int, replicas: int) -> np.ndarray:
        return np.exp(steps[expert] / replicas)

    @functools.lru_cache(4)
    def rows(*replicas: int) -> np.ndarray:
        return np.array([row(expert, number) for expert, number in enumerate(replicas)])

    return lambda replicas: rows(*replicas.tolist())


def holdings(table: np.ndarray, experts: int) -> np.ndarray:
    """[rows,E]: whether each row of `table` has each expert."""
    holds = np.zeros((len(table), experts), dtype=bool)
    holds[np.arange(len(table))[:, None], table] = True
    return holds
