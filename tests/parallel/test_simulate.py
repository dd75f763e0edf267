"""Virtual ranks against the single-rank layer."""

import itertools

import pytest
import torch

import moelab
from moelab import Routing
from moelab.checks import INTEGERS
from moelab.experts.backends import Reference
from moelab.parallel import AllToAll, shard, simulate
from tests.experts.problems import error, oracle
from tests.parallel.layers import VALID, VARIANTS, H, assert_same, make_inputs, make_layer

pytestmark = pytest.mark.usefixtures("poisoned_scratch", "inference")
every_combination = pytest.mark.parametrize(("mode", "comm"), VALID)


def compare(layer, mode, comm, counts, routings=None, **options):
    inputs = make_inputs(layer, mode, counts)
    result = simulate(layer, inputs, mode=mode, comm=comm, routings=routings, **options)
    assert (result.mode, result.comm) == (mode, comm)
    for y, x, routing in zip(result.outputs, inputs, routings or [None] * len(counts), strict=True):
        assert_same(y, layer(x, routing))
    return result


@pytest.fixture
def phases(monkeypatch):
    """The names of the one-sided phases that ran."""
    seen, run = [], AllToAll._run
    monkeypatch.setattr(
        AllToAll, "_run", lambda self, name, *args: (seen.append(name), run(self, name, *args))
    )
    return seen


@every_combination
@pytest.mark.parametrize("backend", ["reference", "triton", "dense", "fp8"])
def test_every_combination_equals_one_rank(mode, comm, backend, device):
    layer = make_layer(backend, experts=3, top_k=2, router="gpt_oss", device=device)
    chunked = comm == "one_sided" or backend in ("reference", "fp8") or device.type == "cuda"  # or else slow
    compare(layer, mode, comm, [3, 1], max_tokens=2 if chunked else None)  # rank 1's second chunk is empty


@pytest.mark.gpu
@every_combination
@pytest.mark.parametrize("backend", ["triton", "dense"])
def test_the_kernels_on_many_tiles_in_bf16(mode, comm, backend, device):
    for options in VARIANTS[:3]:
        layer = make_layer(backend, experts=19, width=200, device=device, dtype=torch.bfloat16, **options)
        compare(layer, mode, comm, [300, 0, 1, 129], max_tokens=256)


@every_combination
def test_kinds_of_layer(mode, comm, device):
    for options in VARIANTS:
        compare(make_layer(device=device, **options), mode, comm, [6, 0, 1])


@every_combination
@pytest.mark.parametrize("backend", ["reference", "triton", "fp8"])
def test_no_rank_has_a_token(mode, comm, backend, device):
    compare(make_layer(backend, router="llama4", shared_width=8, device=device), mode, comm, [0, 0, 0])


@every_combination
@pytest.mark.parametrize(("backend", "router"), [("reference", "llama4"), ("triton", "gpt_oss")])
def test_nan_weights_spoil_their_own_token_only(mode, comm, backend, router, device):
    layer = make_layer(backend, experts=3, top_k=2, router=router, device=device)
    x = torch.randn(3, H, device=device)
    routing = layer.router(x)
    want = layer(x, routing)
    routing.weights[1] = torch.nan
    for y in simulate(layer, [x, x], mode=mode, comm=comm, routings=[routing] * 2).outputs:
        assert y[1].isnan().all()
        assert_same(y[::2], want[::2])


@every_combination
def test_one_rank_and_64(mode, comm, device):
    layer = make_layer(experts=64 if mode[1] == "E" else 3, width=64, device=device)
    compare(layer, mode, comm, [4])
    compare(layer, mode, comm, [1] + [0] * 62 + [2])


@every_combination
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(mode, comm, dtype, device):
    compare(make_layer(device=device, dtype=dtype), mode, comm, [9, 4, 7])


@every_combination
def test_autocast_and_inference_mode(mode, comm, device):
    for backend in ("reference", "fp8"):
        layer = make_layer(backend, shared_width=8, device=device)
        with torch.autocast(device.type, torch.bfloat16):
            assert compare(layer, mode, comm, [9, 4]).outputs[0].dtype == torch.bfloat16
        with torch.inference_mode():
            compare(layer, mode, comm, [9, 4])


@every_combination
def test_no_expert_and_repeated_ids_of_any_dtype(mode, comm, device):
    layer = make_layer(bias=True, device=device)
    for dtype in INTEGERS:
        wild = 2**32 + 1 if dtype == torch.int64 else torch.iinfo(dtype).max  # expert 1, if cut to 32 bits
        low = torch.iinfo(dtype).min
        ids = torch.tensor([[6, 6, 0], [7, wild, 7], [low, 2, 3], [5, wild, 5]]).to(dtype).to(device)
        routing = Routing(ids, torch.rand(4, 3, device=device))
        compare(layer, mode, comm, [4, 4, 4], [routing] * 3)


@every_combination
def test_every_token_picks_rank_0(mode, comm, device):
    layer = make_layer(experts=4, top_k=2, device=device)
    routing = Routing(torch.tensor([[0, 1]] * 5, device=device), torch.rand(5, 2, device=device))
    inputs = make_inputs(layer, mode, [5, 5])
    outputs = simulate(layer, inputs, mode=mode, comm=comm, routings=[routing] * 2).outputs
    for x, y in zip(inputs, outputs, strict=True):
        assert error(y, oracle(x, routing, layer.gate_up, layer.down, "swiglu", None, None)) < 1e-6


@every_combination
def test_leading_axes_and_strides(mode, comm, device):
    layer, x = make_layer(device=device), torch.randn(H, 3, 2, device=device).permute(2, 1, 0)
    for y in simulate(layer, [x, x], mode=mode, comm=comm).outputs:
        assert_same(y, layer(x))


@every_combination
def test_the_layer_s_max_tokens_bounds_the_rows_that_a_backend_gets(mode, comm, device):
    rows = []

    class Counting(Reference):
        def run_moe(self, x, *args, **kwargs):
            rows.append(len(x))
            return super().run_moe(x, *args, **kwargs)

    compare(make_layer(Counting(), max_tokens=6, device=device), mode, comm, [13, 2, 8])
    assert 0 < max(rows) <= 6


@pytest.mark.parametrize("comm", ["one_sided", "two_sided", "allgather"])
def test_a_token_past_the_capacity_goes_in_a_second_chunk(comm, device, phases):
    compare(make_layer(device=device), "DEP", comm, [65, 3], max_tokens=64)
    assert phases.count("send") == (2 if comm == "one_sided" else 0)


@pytest.mark.parametrize(("mode", "comm"), VALID[:4])
def test_batch_invariant(mode, comm, device):
    layer = make_layer("auto", batch_invariant=True, device=device)
    x = torch.randn(9, H, device=device)
    together = simulate(layer, [x, x[:0], x[:2]], mode=mode, comm=comm).outputs[0]
    apart = simulate(layer, list(x.split([1, 5, 3])), mode=mode, comm=comm, max_tokens=2).outputs
    assert torch.equal(torch.cat(apart), together)
    assert_same(together, layer(x))


def test_fp8_combine_rounds_each_rank_s_result(device):
    layer, x = make_layer(experts=4, top_k=2, device=device), 3 * torch.randn(20, H, device=device)
    ids, weights = layer.router(x)
    parts = [layer(x, Routing(torch.where(ids // 2 == rank, ids, -1), weights)) for rank in range(2)]
    want = sum(part.to(torch.float8_e4m3fn).float() for part in parts)
    got = simulate(layer, [x, x[:3]], fp8_combine=True).outputs[0]
    assert_same(got, want)
    assert 0.005 < error(got, layer(x)) < 0.06


@pytest.mark.parametrize("backend", ["reference", "triton", "dense", "own"])
def test_a_backend_that_can_writes_into_the_workspace_and_nothing_is_copied(backend, device, phases):
    given = []

    class InPlace(Reference):
        def supports_moe_output_in_alltoall_workspace(self):
            return True

        def run_moe(self, *args, out=None):
            given.append(out)
            return super().run_moe(*args) if out is None else out.copy_(super().run_moe(*args))

    layer = make_layer(InPlace() if backend == "own" else backend, experts=2, top_k=2, device=device)
    exchange = compare(layer, "DEP", "one_sided", [3, 2]).all_to_all
    assert "pull" in phases and phases.count("stage") == (2 if backend == "reference" else 0)
    if backend == "own":
        assert [out.data_ptr() for out in given[:2]] == [
            exchange.view(r, "combine").data_ptr() for r in (0, 1)
        ]


@pytest.mark.parametrize(
    ("mode", "top_k", "comm", "reason"),
    [
        ("DEP", 22, "one_sided", "each other's memory"),
        ("DEP", 23, "two_sided", "up to 22 experts a token"),
        ("DTP", 2, "allgather", "slice of every expert"),
        ("TEP", 2, "allreduce", "same tokens"),
        ("TTP", 2, "allreduce", "same tokens"),
    ],
)
def test_auto_says_why(mode, top_k, comm, reason, device):
    layer = make_layer(experts=24, top_k=top_k, device=device)
    inputs = make_inputs(layer, mode, [2, 1])
    result = simulate(layer, inputs, mode=mode)
    assert result.comm == comm and reason in result.reason and reason in repr(result)
    assert (result.all_to_all is not None) == (comm == "one_sided")
    assert_same(result.outputs[1], layer(inputs[1]))


def test_every_other_combination_is_refused_with_its_reason():
    modes, comms = zip(*VALID, strict=True)
    invalid = set(itertools.product(modes, comms)) - set(VALID)
    assert len(invalid) == 10
    for mode, comm in invalid:
        with pytest.raises(ValueError, match=f"'{comm}' cannot serve mode {mode}, where .*token.*: use '"):
            simulate(make_layer(), [torch.zeros(1, H)] * 2, mode=mode, comm=comm)


class OneScale(moelab.Backend):
    def quantize_input(self, x, weights):
        return x, x.abs().max()


X = torch.ones(2, H)
ROUTING = Routing(torch.zeros(2, 3, dtype=torch.int64), torch.ones(2, 3))


@pytest.mark.parametrize(
    ("layer", "inputs", "options", "message"),
    [
        ({}, X, {}, "inputs must be a list"),
        ({}, [], {}, "between 1 and 64, got 0"),
        ({}, [X] * 65, {}, "between 1 and 64, got 65"),
        ({}, [X] * 8, {}, "num_experts, 7, which is too few for 8"),
        ({}, [X] * 12, {"mode": "TTP"}, "width, 11, which is too few for 12"),
        ({}, [X, None], {}, "x must be a torch.Tensor"),
        ({}, [X, X[:, 1:]], {}, r"x must have shape \[2, 16\]"),
        ({}, [X, X.double()], {}, "the experts' dtype"),
        ({}, [X, 2 * X], {"mode": "TEP"}, "rank 1's differ"),
        ({}, [X, X[:1]], {"mode": "TTP"}, "rank 1's differ"),
        ({}, [X], {"mode": "EP"}, "mode must be one of"),
        ({}, [X], {"comm": "ring"}, "comm must be one of"),
        ({}, [X], {"max_tokens": 0}, "max_tokens must be"),
        ({}, [X, X], {"routings": ROUTING}, "one Routing for each"),
        ({}, [X, X], {"routings": [ROUTING, Routing(*(t[:, :2] for t in ROUTING))]}, "rank 0's K, 3, got 2"),
        ({}, [X], {"comm": "two_sided", "fp8_combine": True}, "fp8_combine needs comm 'one_sided'"),
        ({"batch_invariant": True}, [X], {"mode": "TEP"}, "cannot serve a batch_invariant layer"),
        ({"experts": 23, "top_k": 23}, [X], {"comm": "one_sided"}, "up to 22 experts a token"),
        (
            {"backend": OneScale()},
            [X],
            {},
            r"scales from the backend's quantize_input .* \[2, ...\], got \[\]",
        ),
    ],
)
def test_bad_input(layer, inputs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        simulate(make_layer(**layer), inputs, **options)


def test_shard_without_a_process_group_says_what_to_do():
    with pytest.raises(RuntimeError, match="start under torchrun"):
        shard(make_layer())
