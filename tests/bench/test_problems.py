import pytest
import torch

import moelab
from moelab.bench import problems
from moelab.bench.problems import SHAPES, Shape


def shares(ids, experts):
    return ids.flatten().bincount(minlength=experts).sort(descending=True).values / ids.numel()


@pytest.mark.parametrize("routing", problems.ROUTINGS)
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 8), (8, 7), (16, 1), (32, 8), (60, 4), (512, 10)])
def test_every_token_gets_distinct_valid_experts_and_the_same_ones_each_time(routing, experts, top_k):
    shape = Shape("test", 8, 8, experts, top_k)
    for tokens in (1, 333):
        ids = problems.make_ids(shape, tokens, routing)
        assert ids.shape == (tokens, top_k)
        assert ids.min() >= 0 and ids.max() < experts
        assert (ids.sort().values.diff() > 0).all()
        assert torch.equal(ids, problems.make_ids(shape, tokens, routing))


def test_draws_follow_the_loads_up_to_once_a_token():
    loads = torch.tensor([100.0, 4, 2, 1, 1, 0], dtype=torch.float64)
    ids = problems.draw_ids(loads, 20_000, 3, torch.Generator().manual_seed(0))
    chances = ids.flatten().bincount(minlength=6) / 20_000
    assert chances.tolist() == pytest.approx([1, 1, 0.5, 0.25, 0.25, 0], abs=0.01)


def test_uniform_is_flat_and_skewed_is_zipf():
    shape = Shape("test", 8, 8, 16, 2)
    zipf = 1 / torch.arange(1, 17)
    for routing, want in (("uniform", torch.full((16,), 1 / 16)), ("skewed", zipf / zipf.sum())):
        torch.testing.assert_close(
            shares(problems.make_ids(shape, 8192, routing), 16), want, atol=6e-3, rtol=0
        )


def test_recorded_is_the_trace_itself_at_granites_shape():
    recorded = moelab.example_trace().ids.long()
    ids = problems.make_ids(SHAPES["granite"], len(recorded) + 5, "recorded")
    assert any(torch.equal(ids[:-5], layer) for layer in recorded.unbind(1))
    assert torch.equal(ids[-5:], ids[:5])


@pytest.mark.parametrize("name", ["mixtral", "qwen3-30b"])
def test_stretching_the_trace_keeps_each_eighths_share_of_the_work(name):
    shape = SHAPES[name]
    want = shares(problems.recorded_layer()[0], 32).view(8, -1).sum(1)
    got = shares(problems.make_ids(shape, 8192, "recorded"), shape.experts).view(8, -1).sum(1)
    assert want[0] > 2 * want[-1]
    torch.testing.assert_close(got, want, atol=0.01, rtol=0)


def test_the_exact_output_is_the_references_in_float64(device):
    shape = Shape("test", 24, 12, 5, 2)
    matrices = problems.make_matrices(shape, torch.float16, device)
    x, gate_up, down, ids, weights = problem = problems.make_problem(shape, 9, "skewed", *matrices)
    routing = moelab.Routing(ids, weights)
    want = moelab.run_experts(x.double(), routing, gate_up.double(), down.double(), backend="reference")
    assert want.std() > 0.1
    torch.testing.assert_close(problems.exact_output(problem), want, rtol=1e-12, atol=1e-12)
