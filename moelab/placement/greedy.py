"""The baseline, which sees total loads only: the method of DeepSeek's EPLB and of TensorRT-LLM."""

import numpy as np


def replicate(load: np.ndarray, slots: int, ranks: int) -> np.ndarray:
    """[E] replicas: each spare slot goes to the expert with the most load a replica, up to one a rank."""
    replicas = np.ones(len(load), dtype=np.int64)
    for _ in range(slots - len(load)):
        replicas[np.lexsort((replicas, np.where(replicas < ranks, -load / replicas, np.inf)))[0]] += 1
    return replicas


def pack(load: np.ndarray, replicas: np.ndarray, ranks: int) -> np.ndarray:
    """[R, slots a rank]: replicas go, heaviest first, to the lightest rank with a free slot and no copy."""
    share, capacity = load / replicas, replicas.sum() // ranks
    holds = np.zeros((ranks, len(load)), dtype=bool)
    total, filled = np.zeros(ranks), np.zeros(ranks, dtype=np.int64)

    def put(rank: int, expert: int, sign: int = 1) -> None:
        holds[rank, expert] = sign > 0
        total[rank] += sign * share[expert]
        filled[rank] += sign

    for expert in np.argsort(-share, kind="stable"):
        for _ in range(replicas[expert]):
            rank = int(np.where((filled < capacity) & ~holds[:, expert], total, np.inf).argmin())
            if filled[rank] == capacity or holds[rank, expert]:
                # Every rank with a free slot has this expert. A full one that lacks it hands another over.
                rank = int(np.where(holds[:, expert], np.inf, total).argmin())
                emptiest = int(filled.argmin())
                other = int(np.where(holds[rank] & ~holds[emptiest], share, np.inf).argmin())
                put(rank, other, -1)
                put(emptiest, other)
            put(rank, expert)
    return holds.nonzero()[1].reshape(ranks, capacity)
