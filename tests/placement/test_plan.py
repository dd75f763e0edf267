import itertools
import random

import numpy as np
import pytest
import torch

import moelab
from moelab import Placement, RoutingTrace, plan_placement
from moelab.placement import greedy, plan


@pytest.fixture
def few_restarts(monkeypatch):
    monkeypatch.setattr(plan, "RESTARTS", 3)


def counts(*steps):
    return RoutingTrace.from_counts(torch.tensor(steps)[:, None])


def held(placement, layer=0):
    return sorted(sorted(row) for row in placement.table[layer].view(placement.ranks, -1).tolist())


def assert_no_repeats(placement):
    ordered = placement.table.unflatten(1, (placement.ranks, -1)).sort(dim=2).values
    assert (ordered.diff(dim=2) > 0).all()


@pytest.fixture(scope="module")
def granite():
    """Four layers of 1024 tokens of prose and 1024 of code: the even steps, and the odd."""
    ids = moelab.example_trace("long").ids[:, 2::6]
    trace = RoutingTrace.from_ids(torch.cat([ids[:1024], ids[2048:3072]]), 32)
    return trace.steps(slice(0, None, 2)), trace.steps(slice(1, None, 2))


def test_no_rank_gets_an_expert_twice_and_the_peak_is_no_worse():
    trace = counts([60, 50, 20])
    placement = plan_placement(trace, ranks=2, slots=4)
    assert held(placement) == [[0, 2], [1, 2]] and placement.rank_loads(trace).max() == 70
    assert held(plan_placement(trace, ranks=2, slots=4, method="totals")) == [[0, 1], [0, 2]]


def test_experts_that_fire_together_sit_apart():
    trace = counts(*[[9, 1, 9, 1], [1, 9, 1, 9]] * 10)  # every total is the same
    assert plan_placement(trace, ranks=2).score(trace) == 1
    assert plan_placement(trace, ranks=2, method="totals").score(trace) == 1.8


def test_ids_show_that_within_a_single_step():
    trace = RoutingTrace.from_ids([[[0, 2]], [[1, 3]]] * 16, 4)
    assert not {(0, 2), (1, 3)} & set(map(tuple, held(plan_placement(trace, ranks=2))))


def test_the_baseline_by_hand():
    placement = plan_placement(counts([100, 60, 40, 10]), ranks=3, slots=6, method="totals")
    # Shares are 50, 50, 40, 30, 30 and 10, dealt to the lightest rank that lacks the expert.
    assert placement.replicas().tolist() == [[2, 2, 1, 1]]
    assert held(placement) == [[0, 1], [0, 3], [1, 2]]


def test_greedy_packing_never_runs_out_of_ranks():
    rng = np.random.default_rng(0)
    for _ in range(400):
        experts, ranks = rng.integers(1, 7, size=2)
        slots = ranks * rng.integers(-(-experts // ranks), experts + 1)
        load = rng.integers(0, 4, experts).astype(float) ** 4
        replicas = greedy.replicate(load, slots, ranks)
        table = greedy.pack(load, replicas, ranks)
        assert (np.diff(table, axis=1) > 0).all() and (np.bincount(table.ravel()) == replicas).all()


def test_it_comes_close_to_the_best_of_all_small_placements():
    rng = np.random.default_rng(1)
    for _ in range(3):
        trace = RoutingTrace.from_counts(
            rng.poisson(rng.gamma(1, 30, (3, 5))[rng.integers(3, size=300)])[:, None]
        )
        tables = itertools.combinations_with_replacement(itertools.combinations(range(5), 2), 3)
        best = min(
            Placement([sum(table, ())], ranks=3, num_experts=5).score(trace)
            for table in tables
            if len(set(sum(table, ()))) == 5
        )
        assert best <= plan_placement(trace, ranks=3, slots=6).score(trace) + 1e-12 < best + 0.03


@pytest.mark.parametrize(("ranks", "slots"), [(4, 32), (4, 36), (8, 32), (8, 40), (16, 48)])
def test_it_cuts_the_baseline_s_excess_on_held_out_steps(granite, ranks, slots):
    fit, held_out = granite
    ours, totals = (plan_placement(fit, ranks=ranks, slots=slots, method=m) for m in ("steps", "totals"))
    assert ours.score(held_out) - 1 < 0.7 * (totals.score(held_out) - 1)


def test_two_experts_a_rank_leave_the_hottest_in_the_way(granite):
    fit, held_out = granite
    hottest = (held_out.counts_by_step().amax(dim=2) / 16).mean()
    ours, totals = (plan_placement(fit, ranks=16, method=m).score(held_out) for m in ("steps", "totals"))
    assert 1.5 < hottest < ours < totals - 0.05


@pytest.mark.parametrize("ids", [False, True])
def test_small_steps_do_not_unbalance_large_ones(ids, few_restarts):
    rng = np.random.default_rng(0)
    chance = rng.dirichlet(np.full(64, 2))
    step = np.repeat(np.arange(104), [16384] * 4 + [8] * 100)
    trace = RoutingTrace.from_ids(rng.choice(64, (len(step), 1, 1), p=chance), 64, step_ids=step)
    trace = trace if ids else RoutingTrace.from_counts(trace.counts_by_step())
    prefill = RoutingTrace.from_counts(rng.multinomial(65536, chance, (20, 1)))
    assert plan_placement(trace, ranks=8, slots=72).score(prefill) < 1.06


def test_a_large_step_does_not_hide_what_small_ones_repeat():
    trace = counts([9000] * 4, *[[90, 10, 90, 10], [10, 90, 10, 90]] * 20)
    assert plan_placement(trace, ranks=2).score(trace) == 1


def test_one_slot_a_rank_is_no_worse_than_the_baseline():
    rng = np.random.default_rng(0)
    trace = RoutingTrace.from_counts(rng.multinomial(65536, rng.dirichlet(np.full(256, 0.5)), (20, 1)))
    ours, totals = (plan_placement(trace, ranks=320, method=m) for m in ("steps", "totals"))
    assert ours.score(trace) < totals.score(trace) + 0.005
    assert plan_placement(trace, ranks=320, previous=totals).score(trace) < totals.score(trace) + 0.005


def test_any_shape_gives_a_valid_and_repeatable_plan(few_restarts):
    pick = random.Random(0)
    for _ in range(40):
        experts, ranks, top_k = pick.randint(1, 9), pick.randint(1, 6), pick.randint(1, 3)
        slots = ranks * pick.randint(-(-experts // ranks), experts)
        ids = torch.randint(-1, pick.randint(1, experts), (pick.choice([4, 70]), 2, top_k))
        ids[0, 0, 0], ids[:, 1] = 0, pick.choice([-1, 0])  # a layer may be idle, or use one expert
        trace = RoutingTrace.from_ids(ids, experts, layers=[3, 7])
        trace = pick.choice(
            [trace, RoutingTrace.from_counts(trace.counts_by_step(step_tokens=2), layers=[3, 7])]
        )
        options = {"ranks": ranks, "slots": slots, "method": pick.choice(["steps", "totals"])}
        placement = plan_placement(trace, **options)
        assert placement.table.shape == (2, slots) and placement.layers == (3, 7)
        assert_no_repeats(placement)
        assert placement == plan_placement(trace, **options)


@pytest.mark.parametrize("method", ["steps", "totals"])
def test_groups_and_replicas_stay_in_one_node(granite, method, few_restarts):
    fit, held_out = granite
    options = {"ranks": 8, "slots": 40, "nodes": 2, "groups": 8, "method": method}
    placement = plan_placement(fit, **options)
    shifted = RoutingTrace.from_ids(31 - held_out.ids, 32)
    later = plan_placement(shifted, **options, previous=placement, moves=10)
    assert later.moves_from(placement).sum() > 0
    for first, second in torch.cat([placement.table, later.table]).view(-1, 2, 20) // 4:
        assert len(first.unique()) == 4 and not torch.isin(first, second).any()
    assert_no_repeats(later)
    assert placement.score(held_out) < Placement.contiguous(fit, ranks=8, slots=40).score(held_out) - 0.1


def test_nodes_get_equal_loads():
    trace = counts([9, 9, 8, 8, 2, 2, 1, 1])
    loads = plan_placement(trace, ranks=4, nodes=2, groups=4).rank_loads(trace)
    assert loads.view(2, 2).sum(dim=1).tolist() == [20, 20]


@pytest.mark.parametrize(
    ("row", "groups", "what"), [([0, 2, 1, 3], 2, "group 0"), ([0, 1, 2, 3, 2, 1, 0, 3], None, "expert 0")]
)
def test_a_previous_placement_that_crosses_nodes_is_pointed_out(row, groups, what):
    previous = Placement([row], ranks=4, num_experts=4)
    with pytest.warns(UserWarning, match=f"{what} in several nodes"):
        plan_placement(counts([4, 3, 2, 1]), ranks=4, nodes=2, groups=groups, previous=previous)


def test_moves_are_counted_from_a_file_with_dense_layers(tmp_path):
    trace = RoutingTrace.from_counts([[[9, 8, 1, 1]]], layers=[3])
    Placement([[1, 0, 3, 2]], ranks=2, num_experts=4, layers=[3]).save(tmp_path / "p.json", "sglang")
    running = Placement.load(tmp_path / "p.json", ranks=2)
    assert plan_placement(trace, ranks=2, previous=running, moves=2).moves_from(running).tolist() == [2]


def test_a_budget_of_moves_is_kept_and_well_spent(granite):
    fit, held_out = granite
    start = Placement.contiguous(fit, ranks=8, slots=40)
    scores = []
    for moves in (0, 1, 4, 12, 40):
        placement = plan_placement(fit, ranks=8, previous=start, moves=moves)
        assert placement.moves_from(start).max() <= moves
        assert_no_repeats(placement)
        scores.append(placement.score(held_out))
    assert scores[0] == start.score(held_out) and all(a > b for a, b in itertools.pairwise(scores[:4]))
    assert scores[4] < plan_placement(fit, ranks=8, slots=40, method="totals").score(held_out)
    assert plan_placement(fit, ranks=8, previous=placement).moves_from(placement).sum() < 20


@pytest.mark.parametrize("method", ["steps", "totals"])
@pytest.mark.parametrize("steps", [1, 20, 200])
def test_steady_traffic_moves_nothing_and_a_shift_moves_little(method, steps):
    rng, zipf = np.random.default_rng(0), 1 / np.arange(1, 257)

    def traffic():
        return RoutingTrace.from_counts(rng.multinomial(32768, zipf / zipf.sum(), (steps, 1)))

    running = plan_placement(traffic(), ranks=32, slots=288, method=method)
    steady = plan_placement(traffic(), ranks=32, previous=running, method=method)
    assert steady.moves_from(running) <= (0 if method == "steps" else 2)  # greedy leaves a little to gain
    zipf[[3, 30]] = zipf[[30, 3]]
    revised = plan_placement(traffic(), ranks=32, previous=running, method=method)
    assert revised.score(traffic()) < 1.25 < 1.8 < running.score(traffic())
    assert revised.moves_from(running) < 30


@pytest.mark.parametrize("method", ["steps", "totals"])
def test_nodes_need_not_divide_the_experts(method, few_restarts):
    placement = plan_placement(counts([9, 1, 7, 3, 5, 2, 8, 4]), ranks=6, slots=12, nodes=3, method=method)
    assert sorted(len(node.unique()) for node in placement.table.view(3, 4)) == [2, 3, 3]
    assert_no_repeats(placement)


@pytest.mark.parametrize("method", ["steps", "totals"])
def test_decay_follows_the_latest_traffic(method):
    trace = counts(*[[90, 5, 5]] * 50, *[[5, 5, 90]] * 10, *[[0, 0, 0]] * 2000)  # idle steps age nothing

    def replicas(decay):
        return plan_placement(trace, ranks=4, slots=4, method=method, decay=decay).replicas().tolist()

    assert (replicas(1), replicas(0.5)) == ([[2, 1, 1]], [[1, 1, 2]])


def test_another_planner_s_repeats_are_cleared_within_the_budget():
    trace, theirs = counts([60, 50, 20]), Placement([[0, 0, 1, 2]], ranks=2, num_experts=3)
    assert plan_placement(trace, ranks=2, previous=theirs, moves=1).table.tolist() == [[0, 2, 1, 2]]
    with pytest.raises(ValueError, match="moves must be at least 1"):
        plan_placement(trace, ranks=2, previous=theirs, moves=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "ranks must be between"),
        ({"slots": 7}, "as 8 would, got 7"),
        ({"slots": 4}, "hold all 8 experts.*not the spare ones"),
        ({"slots": 36}, "at most 32"),
        ({"ranks": 1024, "slots": 2048}, "at most 1024 for a search"),
        ({"method": "eplb"}, "method must be one of"),
        ({"decay": 0}, "decay must"),
        ({"decay": float("nan")}, "decay must"),
        ({"nodes": 3}, "nodes must divide the 4 ranks"),
        ({"nodes": 4, "groups": 2}, "2 groups.*leave groups out"),
        ({"groups": 3}, "groups must divide"),
        ({"nodes": 4, "slots": 12}, "at most 8 with 4 nodes"),
        ({"moves": 2}, "pass that as previous"),
        ({"previous": torch.arange(8)}, "previous must be a Placement"),
        (
            {"previous": Placement([list(range(8))], ranks=2, num_experts=8)},
            "previous must have the plan's 4",
        ),
        ({"previous": Placement([list(range(8))], ranks=4, num_experts=8, layers=[5])}, "trace has layer 0"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plan_placement(counts([1] * 8), **{"ranks": 4} | options)


def test_a_trace_without_traffic_is_refused():
    for trace in (counts([0, 0]), RoutingTrace.from_ids(torch.zeros(0, 1, 1, dtype=torch.int64), 2)):
        with pytest.raises(ValueError, match="some tokens"):
            plan_placement(trace, ranks=2)
    with pytest.raises(TypeError, match="load_trace"):
        plan_placement("trace.safetensors", ranks=2)
