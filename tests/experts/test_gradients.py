"""Gradients, beyond the cases of `moelab.testing`. The interpreter pays by the token, so K is large."""

import random

import pytest
import torch

from moelab import Routing, run_experts
from moelab.kernels.device import H100
from moelab.kernels.experts import tiles
from moelab.weights import ACTIVATIONS
from tests.experts.gradients import (
    DENSE_ON_GPU,
    NAMES,
    assert_near,
    backends,
    check,
    every_backend,
    exact,
    gradients,
)
from tests.experts.problems import assert_right, oracle, problem, transposed

GPT_OSS = {"activation": "swiglu_clamped", "interleaved": True}


def routed(ids, E, device, H=16, I=16, **options):
    """A problem with biases and these ids."""
    ids = torch.as_tensor(ids, device=device)
    args = problem(len(ids), E, 1, H, I, device=device, bias=True, **options)
    return args | {"routing": Routing(ids, 0.5 + torch.rand(ids.shape, device=device))}


def small(device, **options):
    return routed([[0, 1], [1, 0], [1, -1]], 2, device, **options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_reference_agrees_with_an_oracle_that_shares_no_code(activation, interleaved):
    """It is the oracle of `moelab.testing`. The ids repeat, name no expert, and leave one idle."""
    options = {"activation": activation, "interleaved": interleaved and activation != "relu2"}
    args = routed(torch.randint(-1, 3, (9, 3)), 4, "cpu", dtype=torch.float64, **options)
    assert_right(run_experts(**args), args)
    grad = torch.randn_like(args["x"])
    assert_near(exact(args, grad), gradients(args, grad, run=oracle, dtype=torch.float64))


@pytest.mark.parametrize("name", NAMES)
def test_the_check_fails_one_dropped_pair_in_any_gradient(name):
    args = routed(torch.randint(4, (500, 2)), 4, "cpu")
    grad = torch.randn_like(args["x"])
    want = exact(args, grad)
    assert_near(want, want, torch.float16)
    args["routing"].ids[0, 0] = -1
    with pytest.raises(AssertionError, match=name):
        assert_near(want | {name: exact(args, grad)[name]}, want, torch.float16)


def test_the_check_fails_a_quiet_expert_a_nan_and_a_near_zero():
    want = {"down": torch.ones(3, 2, 2) * torch.tensor([1, 1e-9, 0])[:, None, None]}
    for expert, value in ((1, 0), (0, torch.nan), (2, torch.nan), (2, 1e-30)):
        with pytest.raises(AssertionError, match="down"):
            assert_near({"down": want["down"].index_fill(0, torch.tensor(expert), value)}, want)


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("absent", [["gate_up_bias"], ["down_bias"]])
def test_without_biases(backend, device, absent):
    check(small(device) | dict.fromkeys(absent), backend)


@pytest.mark.parametrize("backend", ["triton", DENSE_ON_GPU])
@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["llama-4", "gpt-oss"])
def test_a_transposed_view_gets_its_gradient_in_its_parameters_layout(backend, device, options):
    """Otherwise autograd would copy each gradient once more to store it."""
    args = small(device, I=24, **options)
    args |= {name: transposed(args[name]) for name in ("gate_up", "down")}
    got = check(args, backend)
    assert got["gate_up"].mT.is_contiguous() and got["down"].mT.is_contiguous()


@every_backend
def test_interleaved_rows(backend, device):
    got = check(small(device, I=24, **GPT_OSS), backend)
    assert got["gate_up"].is_contiguous() and got["down"].is_contiguous()


@backends
def test_the_gradient_of_a_sum_has_no_strides_at_all(backend, device):
    check(small(device), backend, torch.randn((), device=device).expand(3, 16))


@backends
def test_half_precision_routing_weights(backend, device):
    args = small(device)
    args["routing"] = Routing(args["routing"].ids, args["routing"].weights.half())
    grad = torch.randn_like(args["x"])
    got = gradients(args, grad, backend=backend)
    assert got["weights"].dtype == torch.float16
    assert_near(got, exact(args, grad), torch.float16)


@backends
@pytest.mark.parametrize("option", [{"weight_input": True}, {"max_tokens": 2}, {"batch_invariant": True}])
def test_options(backend, device, option):
    check(small(device, **option), backend)


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.gpu)])
def test_experts_that_end_at_a_tiles_edge(backend, device, dtype, monkeypatch):
    if device.type == "cpu":  # the wide tiles, which a GPU reaches at real sizes
        wide = tiles.backward_tiling(tiles.Shape(8192, 8, 32, 2048, 768), H100)
        assert wide.through_down.block_n == 256 == wide.through_up.block_n == wide.weight_grad.block_n
        monkeypatch.setattr(tiles, "backward_tiling", lambda *_: wide)
    ids = torch.repeat_interleave(torch.arange(-1, 4), torch.tensor([9, 63, 64, 65, 129]))
    check(routed(ids[torch.randperm(330)].view(11, 30), 4, device, dtype=dtype), backend)


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(("H", "I"), [(1, 1), (65, 33), (17, 131)])
def test_odd_widths(backend, device, H, I):
    check(small(device, H=H, I=I), backend)


@backends
@pytest.mark.parametrize("case", range(1, 3))
def test_random_problems(backend, device, case):
    draw = random.Random(case)
    T, E, K, H, I = (draw.randint(2, top) for top in (6, 4, 12, 40, 40))
    ids = torch.randint(-1, E + 1, (T, K), generator=torch.Generator().manual_seed(case))
    check(routed(ids, E, device, H, I, activation=draw.choice(list(ACTIVATIONS))), backend)


@backends
def test_weighting_the_input_skips_ids_that_name_no_expert_whatever_their_weight(backend, device):
    """As on a rank that holds only some of a token's experts."""
    args = routed([[1, -1, 2], [(1 << 32) + 1, 0, -1]], 2, device) | {"weight_input": True}
    local = (args["routing"].ids == 0) | (args["routing"].ids == 1)
    args["routing"].weights[~local] = torch.tensor([torch.nan, torch.inf, 0, torch.nan], device=device)
    assert torch.equal(check(args, backend)["weights"] != 0, local)


@pytest.mark.parametrize("backend", ["triton"])
def test_the_rest_of_a_tile_is_not_summed_into_the_matrices(backend, device):
    """100 real rows of 128, with junk after them."""
    args = routed([[0] * 10] * 10 + [[-1] * 10] * 3, 1, device, dtype=torch.float16)
    grad = torch.randn_like(args["x"])
    args["x"][10:] = grad[10:] = args["routing"].weights[10:] = torch.inf
    check(args, backend, grad)


@backends
@pytest.mark.parametrize("spoiled", ["x", "gate_up"])
def test_nan_stays_within_its_expert(backend, device, spoiled):
    """The middle expert's row lies in the tiles of both neighbours."""
    args = routed([[0], [1], [2]], 3, device)
    grad = torch.randn_like(args["x"])
    want = exact(args, grad)
    args[spoiled][1] = torch.nan
    got = gradients(args, grad, backend=backend)
    assert got["x"][1].isnan().all() and got["down"][1].isnan().all()
    assert_near(*({name: g[::2] for name, g in found.items()} for found in (got, want)))
