"""How many slots, ranks and nodes a placement may have, and a row with no plan."""

from moelab.traces.integers import Integer, as_int

MAX_SLOTS = 4096


def contiguous_row(experts: int, slots: int, ranks: int) -> list[int]:
    return [(r * experts // ranks + slot) % experts for r in range(ranks) for slot in range(slots // ranks)]


def check_nodes(ranks: int, nodes: Integer | None) -> int:
    if ranks % (nodes := 1 if nodes is None else as_int("nodes", nodes)):
        raise ValueError(f"nodes must divide the {ranks} ranks, got {nodes}")
    return nodes


def check_slots(
    experts: int, ranks: Integer, slots: Integer | None, repeats: bool = False
) -> tuple[int, int]:
    """By default, the fewest slots that hold every expert and give the ranks equal numbers."""
    ranks = as_int("ranks", ranks, 1, MAX_SLOTS)
    fewest = -(-experts // ranks) * ranks
    slots = as_int("slots", fewest if slots is None else slots, 1, MAX_SLOTS)
    if slots < experts or slots % ranks:
        raise ValueError(
            f"slots must be a multiple of the {ranks} ranks and hold all {experts} experts, as {fewest} "
            f"would, got {slots}"
            + ": count all the slots, not the spare ones or one rank's"
            * (slots < experts)
        )
    if not repeats and slots > ranks * experts:
        raise ValueError(f"slots must be at most {ranks * experts}, every expert on every rank, got {slots}")
    return ranks, slots
