"""Comparing tokens' experts as sets: order, repeats and -1 make no difference."""

import numpy as np

CHUNK = 1 << 18  # ids compared at a time


def as_sets(ids: np.ndarray) -> np.ndarray:
    """[T,L,K] -> a copy [K,T,L], with -1 for each repeat. With K first, comparisons run along memory."""
    sets = ids.transpose(2, 0, 1).copy()
    for k in range(1, len(sets)):
        sets[k][(sets[:k] == sets[k]).any(0)] = -1
    return sets


def size(sets: np.ndarray) -> np.ndarray:
    """[T,L]: the number of experts in each set."""
    return np.asarray((sets >= 0).sum(0, dtype=np.int16))


def shared(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """[T,L]: the number of experts in both sets."""
    found = np.zeros(ours.shape, dtype=bool)
    for experts in theirs:
        found |= ours == experts
    return np.asarray((found & (ours >= 0)).sum(0, dtype=np.int16))
