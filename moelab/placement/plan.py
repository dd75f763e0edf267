"""`plan_placement`: check the arguments, then plan each layer afresh or from its last placement."""

import warnings

import numpy as np
from tqdm.auto import trange

from moelab.checks import check_choice, check_number
from moelab.host import on_host
from moelab.placement import greedy
from moelab.placement.placement import Placement
from moelab.placement.samples import Samples
from moelab.placement.search import Search, holdings
from moelab.placement.slots import check_nodes, check_slots
from moelab.traces import RoutingTrace
from moelab.traces.integers import Integer, as_int
from moelab.traces.trace import check_trace

MAX_SEARCHED_SLOTS = 1024
RESTARTS = 40  # for up to 64 slots; a descent's work grows with the square of that, so more get fewer


@on_host
def plan_placement(
    trace: RoutingTrace,
    *,
    ranks: Integer,
    slots: Integer | None = None,
    step_tokens: Integer | None = None,
    method: str = "steps",
    nodes: Integer | None = None,
    groups: Integer | None = None,
    previous: Placement | None = None,
    moves: Integer | None = None,
    decay: float = 1.0,
) -> Placement:
    """Choose each expert's replicas and their ranks, so that a step's busiest rank has little to do.

    No rank gets an expert twice, and the same arguments give the same plan.

    Args:
        trace: the traffic to fit. Counts are enough, though ids give a better plan from few steps.
        slots: on all ranks together. By default `previous`'s, or else the fewest that hold every expert.
        step_tokens: cuts the tokens into steps of this size, as in `RoutingTrace.steps`.
        method: "steps" searches on each step's loads. "totals" is the engines' greedy method, on their sum.
        nodes: machines, each with consecutive ranks. All of an expert's replicas stay in one, as SGLang
            needs. By default `previous`'s; with neither, the plan ranges over all ranks.
        groups: the router's groups of consecutive experts. Each stays in one node.
        previous: the placement that is running. Experts that stay on a rank keep their slots, and none
            moves to another node. A change is made only if it gains more than the steps' noise.
        moves: the most slots of each layer that may differ from `previous`'s.
        decay: a step counts this many times as much as the one after it. TensorRT-LLM takes 0.95.
    """
    experts = check_trace(trace).num_experts
    if previous is not None:
        if not isinstance(previous, Placement):
            raise TypeError(f"previous must be a Placement, got {type(previous).__name__}")
        slots = previous.table.shape[1] if slots is None else slots
        nodes = previous.nodes if nodes is None else nodes
    ranks, slots = check_slots(experts, ranks, slots)
    check_choice("method", method, ("steps", "totals"))
    check_number("decay", decay, 1e-9, 1)
    if slots > MAX_SEARCHED_SLOTS and (method == "steps" or previous):
        raise ValueError(f"slots must be at most {MAX_SEARCHED_SLOTS} for a search, got {slots}")
    stated, nodes = nodes is not None, check_nodes(ranks, nodes)
    groups = _check_groups(experts, ranks, slots, nodes, groups)
    if previous is None and moves is not None:
        raise ValueError("moves counts changes to a placement: pass that as previous")
    if previous is not None and (previous.ranks, previous.table.shape[1]) != (ranks, slots):
        raise ValueError(f"previous must have the plan's {ranks} ranks and {slots} slots, got {previous!r}")
    budget = np.inf if moves is None else as_int("moves", moves, 0)
    before = None if previous is None else previous.table[previous._rows_for(trace)].numpy()
    if before is not None and nodes > 1:
        _warn_if_split(
            before // (experts // groups), nodes, groups, "expert" if groups == experts else "group"
        )

    samples, rows, depth = Samples(trace, step_tokens, float(decay)), [], len(trace.layers)
    slow = method == "steps" and depth * slots**2 > 500_000
    for layer in trange(depth, desc="planning", unit="layer", leave=False, disable=None if slow else True):
        load = samples.totals(layer)
        steps = samples.steps(layer) if method == "steps" else None
        if before is None:
            rows.append(np.sort(_plan(load, steps, ranks, slots, nodes, groups), axis=1))
        else:
            steps = load[None] / max(load.sum(), 1e-300) if steps is None else steps
            old = before[layer].reshape(ranks, -1)
            tables = _revisions(old, load, steps, nodes, budget)
            rows.append(_keep_slots(old, samples.worth_moving(layer, old, tables)))
    placement = Placement(
        np.reshape(rows, (depth, -1)), ranks=ranks, num_experts=experts, layers=trace.layers
    )
    placement.nodes = nodes if stated else None
    return placement


def _plan(
    load: np.ndarray, steps: np.ndarray | None, ranks: int, slots: int, nodes: int, groups: int
) -> np.ndarray:
    """Share the groups out among the nodes, fill each node greedily, and search from there."""
    members = [np.arange(len(load))]
    if nodes > 1:
        totals, by_group = load.reshape(groups, -1).sum(axis=1), members[0].reshape(groups, -1)
        # Where the nodes do not divide the experts, some get one of the lightest as well.
        extra, even = map(np.sort, np.split(np.argsort(totals, kind="stable"), [groups % nodes]))
        shares = None if steps is None else steps.reshape(len(steps), groups, -1).sum(axis=2)[:, even]
        homes = even[_plan(totals[even], shares, nodes, len(even), 1, len(even))]
        members = [by_group[np.append(own, extra[n : n + 1])].ravel() for n, own in enumerate(homes)]
    parts = []
    for own in members:
        replicas = greedy.replicate(load[own], slots // nodes, ranks // nodes)
        parts.append(own[greedy.pack(load[own], replicas, ranks // nodes)])
    table = np.concatenate(parts)
    if steps is None:
        return table
    allowed = _within_nodes(table, len(load), nodes)
    return Search(steps, allowed, allowed, np.inf).improve(table, int(RESTARTS * min(64 / slots, 1) ** 2))


def _revisions(
    before: np.ndarray, load: np.ndarray, steps: np.ndarray, nodes: int, moves: float
) -> list[np.ndarray]:
    """The tables that a search from `before` passes through. The first has only the forced moves."""
    loaded, allowed = holdings(before, len(load)), _within_nodes(before, len(load), nodes)
    table = before.copy()
    for rank, slot in np.ndindex(table.shape):
        if table[rank, slot] in table[rank, :slot]:  # another planner's second replica on this rank
            wanted = load / np.bincount(table.ravel())
            wanted[table[rank]] = -np.inf
            table[rank, slot] = np.lexsort((-wanted, ~allowed[rank] | np.isinf(wanted)))[0]
    if (forced := int((table != before).sum())) > moves:
        raise ValueError(f"moves must be at least {forced}, to clear previous's replicas that share a rank")
    search = Search(steps, allowed, loaded, moves)
    search.improve(table, restarts=0)
    return [table, *search.visited]


def _keep_slots(before: np.ndarray, table: np.ndarray) -> np.ndarray:
    """`table`, with each expert that stays on its rank in the slot that it had."""
    after = before.copy()
    for rank, row in enumerate(after):
        stays = np.zeros(len(row), dtype=bool)
        stays[np.intersect1d(row, table[rank], return_indices=True)[1]] = True
        row[~stays] = np.setdiff1d(table[rank], row)
    return after


def _within_nodes(table: np.ndarray, experts: int, nodes: int) -> np.ndarray:
    """[R,E]: whether a rank's node holds an expert."""
    return holdings(table.reshape(nodes, -1), experts).repeat(len(table) // nodes, axis=0)


def _warn_if_split(table: np.ndarray, nodes: int, groups: int, kind: str) -> None:
    """`table` is [L,slots], the group in each slot."""
    homes = holdings(table.reshape(len(table) * nodes, -1), groups).reshape(-1, nodes, groups).sum(axis=1)
    if len(split := (homes > 1).nonzero()[1]):
        warnings.warn(
            f"previous has {kind} {split[0]} in several nodes, and so may this plan: re-placing moves "
            "nothing between nodes. Plan once without previous to give each its own.",
            stacklevel=4,
        )


def _check_groups(experts: int, ranks: int, slots: int, nodes: int, groups: Integer | None) -> int:
    groups = experts if groups is None else as_int("groups", groups)
    if experts % groups:
        raise ValueError(f"groups must divide the {experts} experts, got {groups}")
    if groups % nodes and groups != experts:
        raise ValueError(f"nodes must divide the {groups} groups, got {nodes}: leave groups out")
    if slots // ranks > experts // nodes:
        raise ValueError(
            f"slots must be at most {ranks * (experts // nodes)} with {nodes} nodes, got {slots}: an "
            "expert's replicas stay in one node, each on a rank of its own"
        )
    return groups
