"""The layer under torch's tracers and transforms: the right answer or an error, never a silent zero."""

from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import moelab


def tangent_by_jvp(layer, x, direction):
    return torch.func.jvp(layer, (x,), (direction,))[1]


def tangent_by_duals(layer, x, direction):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, direction))).tangent


@pytest.mark.parametrize("tangent", [tangent_by_jvp, tangent_by_duals])
def test_forward_mode_on_the_reference_includes_the_router(tangent):
    layer = moelab.MoE(16, 8, 4, 2, backend="reference", dtype=torch.float64).requires_grad_(False)
    x, direction = torch.randn(2, 5, 16, dtype=torch.float64)
    difference = (layer(x + 1e-6 * direction) - layer(x - 1e-6 * direction)) / 2e-6
    torch.testing.assert_close(tangent(layer, x, direction), difference, rtol=1e-6, atol=1e-9)


@pytest.mark.filterwarnings("ignore:moelab is routing with its reference")
@pytest.mark.parametrize("tangent", [tangent_by_jvp, tangent_by_duals])
@pytest.mark.parametrize("backend", ["triton", "dense"])
def test_the_kernels_refuse_forward_mode(backend, device, tangent):
    x = torch.randn(5, 16, device=device)
    with pytest.raises(ValueError, match=r"forward-mode .*backend='reference'"):
        tangent(moelab.MoE(16, 8, 4, 2, backend=backend, device=device), x, x)


def test_invariant_logits_refuse_forward_mode():
    x = torch.randn(5, 16)
    with pytest.raises(ValueError, match="batch_invariant must be False"):
        tangent_by_jvp(moelab.MoE(16, 8, 4, 2, batch_invariant=True), x, x)


def test_one_graph_serves_every_number_of_chunks(device):
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    layer = moelab.MoE(16, 8, 4, 2, max_tokens=8, device=device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=count)
    for tokens in range(5, 100, 9):
        x = torch.randn(tokens, 16, device=device)
        assert torch.equal(compiled(x), layer(x))
    assert len(graphs) == 1


def test_shapes_flow_through_a_layer_on_the_meta_device():
    y = moelab.MoE(16, 8, 4, 2, shared_width=8, device="meta")(torch.empty(2, 3, 16, device="meta"))
    assert y.shape == (2, 3, 16) and y.is_meta


def test_top_k_follows_the_router():
    layer = moelab.MoE(16, 8, 4, 2)
    with pytest.raises(AttributeError, match="top_k"):
        layer.top_k = 3
    layer.router.top_k = 3
    assert layer.top_k == layer.router(torch.randn(5, 16)).ids.shape[1] == 3


@pytest.fixture
def on_kernels(device):
    layer = moelab.MoE(16, 16, 4, 2, backend="triton", device=device)
    layer.router.backend = "triton"
    return layer, torch.randn(5, 16, device=device, requires_grad=True)


@pytest.mark.parametrize("wrapped", ["input", "gradient"])
def test_the_result_of_a_functional_collective_trains_like_a_plain_tensor(on_kernels, wrapped):
    layer, x = on_kernels
    grad, parameters = torch.randn_like(x), list(layer.parameters())
    expected = torch.autograd.grad(layer(x), parameters, grad)
    y = layer(AsyncCollectiveTensor(x.detach()) if wrapped == "input" else x)
    found = torch.autograd.grad(y, parameters, AsyncCollectiveTensor(grad) if wrapped == "gradient" else grad)
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_the_result_of_a_functional_collective_is_routed_run_and_sampled(on_kernels):
    layer, x = on_kernels
    packed = [moelab.quantize(torch.randn(4, rows, 16, device=x.device), "fp8") for rows in (32, 16)]
    routing = layer.router(x)
    for run in (
        layer,
        lambda x: moelab.run_experts(x, routing, *packed, backend="triton"),
        lambda x: moelab.route(x, 2, backend="triton").weights,
        lambda x: moelab.sample(x, seed=1, backend="triton"),
    ):
        assert torch.equal(run(AsyncCollectiveTensor(x.detach())), run(x))


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_a_checkpointed_layer_with_only_one_pass_under_a_dispatch_mode(on_kernels, counted):
    layer, x = on_kernels
    expected = torch.autograd.grad(layer(x).sum(), x)
    with FlopCounterMode(display=False) if counted == "forward" else nullcontext():
        y = checkpoint(layer, x, use_reentrant=False).sum()
    with FlopCounterMode(display=False) if counted == "backward" else nullcontext():
        y.backward()
    torch.testing.assert_close(x.grad, expected[0])


def test_a_vectorised_jacobian_of_the_routing_kernel(device):
    logits = torch.randn(3, 8, device=device)
    kernel, reference = (
        torch.autograd.functional.jacobian(
            lambda z, backend=backend: moelab.route(z, 2, backend=backend).weights, logits, vectorize=True
        )
        for backend in ("triton", "reference")
    )
    torch.testing.assert_close(kernel, reference)
