"""Local search for a placement whose busiest rank is light in every step, and not only on average.

It lowers a smooth maximum of the rank loads, log(sum(exp(load))), averaged over steps. The exponential turns
a move's effect on a rank into a product, of a factor for what leaves and one for what comes. So one matrix
product rates every move over all the steps.
"""

import numpy as np

TINY = 1e-7  # a smaller gain is rounding
DIGITS = 9  # ratings are rounded, so that ties fall the same way whatever the machine's BLAS
SHARPNESS = (1.5, 6, 24)  # the smooth maximum's unit is the rank loads' standard deviation over one of these


class Search:
    """One layer. A table is [R, slots a rank] and has no expert twice on a rank.

    Args:
        steps: [S,E], each expert's share of each step.
        allowed: [R,E], where an expert may go.
        loaded: [R,E], the pairs that cost no move.
        moves: the most other pairs that the result may have.
    """

    def __init__(self, steps: np.ndarray, allowed: np.ndarray, loaded: np.ndarray, moves: float) -> None:
        self.steps, self.allowed, self.price, self.moves = steps, allowed, (~loaded).astype(np.int64), moves

    def improve(self, table: np.ndarray, restarts: int) -> np.ndarray:
        """A table whose true maximum is no higher, on average over the steps.

        Among hundreds of ranks, many middling loads can outweigh the busiest in a smooth maximum. If its
        best table has the higher true maximum, a sharper one is tried.
        """
        self.rank_of = np.arange(table.size) // table.shape[1]
        steps, spread = self.steps, self._loads(table)[1].std()
        if spread < TINY:
            return table
        for sharpness in SHARPNESS:
            scale = min(sharpness / spread, 300 / np.abs(steps).max())  # no exponential may overflow
            self.steps = steps * scale
            best = self._restart(table, restarts)
            if self._peak(best) < self._peak(table) + TINY:
                return best
        return table

    def _restart(self, table: np.ndarray, restarts: int) -> np.ndarray:
        """Descend. Then, `restarts` times, shake the best table so far and descend again."""
        best, random = self._descend(table.copy()), np.random.default_rng(0)
        for _ in range(restarts):
            trial = self._descend(self._shake(best.copy(), random))
            if self._cost(trial) < self._cost(best) - TINY:
                best = trial
        return best

    def _descend(self, table: np.ndarray) -> np.ndarray:
        while True:
            shares, loads = self._loads(table)
            # A rank's weight in a step is how much the smooth maximum depends on it there.
            weight = np.exp(loads - loads.max(axis=1, keepdims=True))
            weight /= len(weight) * weight.sum(axis=1, keepdims=True)
            if not (self._swap(table, shares, weight) or self._replicate(table, shares, weight)):
                return table

    def _swap(self, table: np.ndarray, shares: np.ndarray, weight: np.ndarray) -> bool:
        """Make the best swaps, in place. Ratings bound the cost from above, and add over distinct ranks."""
        experts, ranks, factor = table.reshape(-1), self.rank_of, np.exp(shares)
        change = (weight[:, ranks] / factor).T @ factor - weight.sum(axis=0)[ranks, None]
        free, price, left = self._options(table)
        change[~free[:, experts]] = np.inf
        change = (change + change.T).round(DIGITS)
        change[price[:, experts] + price[:, experts].T > left] = np.inf
        partner, best = change.argmin(axis=1), change.min(axis=1)
        busy: set[int] = set()
        for i in np.argsort(best, kind="stable"):
            j = partner[i]
            if best[i] > min(-TINY, 0.3 * best.min()) or (busy and left < np.inf):
                break
            if busy.isdisjoint((ranks[i], ranks[j])):
                busy |= {ranks[i], ranks[j]}
                experts[[i, j]] = experts[[j, i]]
        return bool(busy)

    def _replicate(self, table: np.ndarray, shares: np.ndarray, weight: np.ndarray) -> bool:
        """Give one replica's slot to another expert, in place."""
        experts, holds = table.reshape(-1), holdings(table, self.steps.shape[1])
        replicas = holds.sum(axis=0)
        (spare,) = (replicas[experts] > 1).nonzero()
        if not len(spare):
            return False
        here, leaving, on_holders = weight[:, self.rank_of[spare]], shares[:, spare], weight @ holds
        change = (here / np.exp(leaving)).T @ np.exp(self.steps / (replicas + 1)) - here.sum(axis=0)[:, None]
        # The other replicas of the old expert get more, and those of the new one less.
        others = (on_holders[:, experts[spare]] - here).clip(0)
        change += (others * np.expm1(leaving / (replicas[experts[spare]] - 1))).sum(axis=0)[:, None]
        change += (on_holders * np.expm1(-self.steps / (replicas * (replicas + 1)))).sum(axis=0)
        free, price, left = self._options(table)
        change[~free[spare] | (price[spare] > left)] = np.inf
        now = self._cost(table)
        # A rating is off where the two experts share a rank, so the best few are checked.
        for flat in np.argsort(change.round(DIGITS), axis=None, kind="stable")[:3]:
            i, expert = divmod(flat, change.shape[1])
            trial = table.copy()
            trial.flat[spare[i]] = expert
            if change[i, expert] < np.inf and self._cost(trial) < now - TINY:
                table[:] = trial
                return True
        return False

    def _shake(self, table: np.ndarray, random: np.random.Generator) -> np.ndarray:
        experts = table.reshape(-1)
        for i, j in random.integers(table.size, size=(4, 2)):
            free = self._options(table)[0]
            if free[i, experts[j]] and (experts == experts[i]).sum() > 1 and random.random() < 0.5:
                experts[i] = experts[j]
            elif free[i, experts[j]] and free[j, experts[i]]:
                experts[[i, j]] = experts[[j, i]]
        return table

    def _options(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Whether each slot may take each expert, the moves that this would add, and the moves left."""
        paid = self.price[self.rank_of, table.ravel()]
        free = self.allowed & ~holdings(table, self.steps.shape[1])
        return free[self.rank_of], self.price[self.rank_of] - paid[:, None], self.moves - paid.sum()

    def _loads(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[S,slots] and [S,R]."""
        experts = table.ravel()
        shares = self.steps[:, experts] / np.bincount(experts)[experts]
        return shares, shares.reshape(len(shares), *table.shape).sum(axis=2)

    def _peak(self, table: np.ndarray) -> float:
        return float(self._loads(table)[1].max(axis=1).mean())

    def _cost(self, table: np.ndarray) -> float:
        loads = self._loads(table)[1]
        top = loads.max(axis=1)
        return float((top + np.log(np.exp(loads - top[:, None]).sum(axis=1))).mean())


def holdings(table: np.ndarray, experts: int) -> np.ndarray:
    """[rows,E]: whether each row of `table` has each expert."""
    holds = np.zeros((len(table), experts), dtype=bool)
    np.put_along_axis(holds, table, True, axis=1)
    return holds
