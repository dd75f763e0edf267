"""Local search for a placement whose busiest rank is light in every step, and not only on average.

It lowers a smooth maximum of the rank loads, log(sum(exp(sharpness * load))), averaged over steps. The
exponential turns a swap's effect into a product of one factor from each slot, so a single matrix product
rates every swap in every step.
"""

import numpy as np

TINY = 1e-7  # a smaller gain is rounding


class Search:
    """One layer. `steps` is [S,E], scaled so that the mean rank load is 1, and `table` is [R, slots a rank]."""

    def __init__(self, steps: np.ndarray, table: np.ndarray, allowed: np.ndarray, sharpness: float) -> None:
        self.steps = steps * min(sharpness, 300 / steps.max())  # so that no exponential overflows
        self.table, self.allowed = table.copy(), allowed
        self.rank_of = np.arange(table.size) // table.shape[1]
        self.at_start = self._holds()

    def run(self, budget: int | None = None) -> np.ndarray:
        """`budget` is the most (rank, expert) pairs that may be new."""
        left = np.inf if budget is None else budget
        while self._swap(left) or self._replicate(left):
            pass
        return self.table

    def cost(self, table: np.ndarray) -> float:
        loads = self._loads(table)[1]
        top = loads.max(axis=1)
        return float((top + np.log(np.exp(loads - top[:, None]).sum(axis=1))).mean())

    def _holds(self) -> np.ndarray:
        holds = np.zeros(self.allowed.shape, dtype=bool)
        holds[self.rank_of, self.table.ravel()] = True
        return holds

    def _loads(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        experts = table.ravel()
        shares = self.steps[:, experts] / np.bincount(experts)[experts]
        return shares, shares.reshape(len(shares), *table.shape).sum(axis=2)

    def _pressure(self) -> tuple[np.ndarray, np.ndarray]:
        shares, loads = self._loads(self.table)
        weight = np.exp(loads - loads.max(axis=1, keepdims=True))
        return shares, weight / (len(weight) * weight.sum(axis=1, keepdims=True))

    def _price(self) -> tuple[np.ndarray, int]:
        """[slots,E]: how the number of new pairs changes if a slot takes an expert; and that number."""
        new = (~self.at_start).astype(np.int64)
        own = new[self.rank_of, self.table.ravel()]
        return new[self.rank_of] - own[:, None], int(own.sum())

    def _swap(self, budget: float) -> bool:
        experts, ranks = self.table.reshape(-1), self.rank_of
        shares, weight = self._pressure()
        factor = np.exp(shares)
        change = (weight[:, ranks] / factor).T @ factor - weight.sum(axis=0)[ranks, None]
        change[~(self.allowed & ~self._holds())[ranks][:, experts]] = np.inf
        change = change + change.T
        if budget < np.inf:
            price, spent = self._price()
            price = price[:, experts] + price[:, experts].T
            change[price > budget - spent] = np.inf
        busy: set[int] = set()
        partner = change.argmin(axis=1)
        best = change[np.arange(len(change)), partner]
        for i in np.argsort(best, kind="stable"):
            j = partner[i]
            if best[i] > min(-TINY, 0.3 * best.min()) or (busy and budget < np.inf):
                break
            if busy.isdisjoint((ranks[i], ranks[j])):
                busy |= {ranks[i], ranks[j]}
                experts[[i, j]] = experts[[j, i]]
        return bool(busy)

    def _replicate(self, budget: float) -> bool:
        experts, ranks, holds = self.table.reshape(-1), self.rank_of, self._holds()
        replicas = holds.sum(axis=0)
        (spare,) = (replicas[experts] > 1).nonzero()
        if not len(spare):
            return False
        shares, weight = self._pressure()
        on_holders = weight @ holds
        relief = (on_holders * np.expm1(-self.steps / (replicas * (replicas + 1)))).sum(axis=0)
        others = np.maximum(on_holders[:, experts[spare]] - weight[:, ranks[spare]], 0)
        burden = (others * np.expm1(shares[:, spare] / (replicas[experts[spare]] - 1))).sum(axis=0)
        change = (weight[:, ranks[spare]] / np.exp(shares[:, spare])).T @ np.exp(self.steps / (replicas + 1))
        change += (burden - weight.sum(axis=0)[ranks[spare]])[:, None] + relief
        price, spent = self._price()
        change[~(self.allowed & ~holds)[ranks[spare]] | (price[spare] > budget - spent)] = np.inf
        now = self.cost(self.table)
        for flat in np.argsort(change, axis=None, kind="stable")[:4]:
            i, expert = np.unravel_index(flat, change.shape)
            trial = self.table.copy()
            trial.flat[spare[i]] = expert
            if change[i, expert] < np.inf and self.cost(trial) < now - TINY:
                self.table = trial
                return True
        return False
