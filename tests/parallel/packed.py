"""Quantised layers, and what real ranks do with them."""

import copy

import pytest
import torch

import moelab
from moelab.parallel import average_gradients, data_parallel, shard
from tests.parallel.layers import VALID, assert_same
from tests.quantized.oracles import pack


def quantized_layer(recipe, hidden=32, width=384, experts=3, **options):
    """In float64, where the order of a sum hardly ever changes an activation's code."""
    options |= {"bias": True, "backend": "reference", "dtype": torch.float64}
    layer = moelab.MoE(hidden, width, experts, 2, **options)
    torch.nn.init.normal_(layer.down_bias)
    layer.gate_up, layer.down = pack(layer.gate_up, recipe, 5.0), pack(layer.down, recipe, 2.0)
    return layer


def dequantized(layer):
    plain = copy.deepcopy(layer)
    for name in ("gate_up", "down"):
        delattr(plain, name)
        setattr(plain, name, torch.nn.Parameter(getattr(layer, name).dequantize(torch.float64)))
    return plain


def inputs_for(mode, counts):
    inputs = [torch.randn(count, 32, dtype=torch.float64) for count in counts]
    return inputs if mode[0] == "D" else [inputs[0]] * len(counts)


@torch.enable_grad()
def train(rank):
    layer = quantized_layer("mxfp4")
    plain = dequantized(layer)
    for mode, comm in VALID:
        sharded, x = shard(layer, mode=mode, comm=comm), inputs_for(mode, [5, 2])[rank].requires_grad_()
        got, want = (torch.autograd.grad(own(x).square().sum(), x)[0] for own in (sharded, plain))
        assert_same(got, want, 1e-6)
        pair, norms = (sharded, shard(plain, mode=mode, comm=comm)), []
        for own in pair:
            own(x).square().sum().backward()
            own.gate_up.grad = own.down.grad = None
            norms.append(average_gradients(own))
        assert_same(*norms, 1e-6)
        assert_same(*(own.gate_up_bias.grad for own in pair), 1e-6)
    with pytest.raises(RuntimeError, match="no gradients through quantised tokens"):
        shard(quantized_layer("fp8_block"))(x).sum().backward()


@torch.no_grad()
def walk(rank, size):
    train(rank)
    for recipe, interleaved in (("nvfp4+activations", False), ("fp8_block", False), ("fp8_block", True)):
        layer = quantized_layer(recipe, interleaved=interleaved)
        for mode, comm in VALID:
            sharded, x = shard(layer, mode=mode, comm=comm), inputs_for(mode, [5, 2])[rank]
            assert_same(sharded(x), layer(x))
            for row in ([2, 0, 1, 2], [1, 1, 0, 2]) * mode.endswith("EP"):  # more slots, and then in place
                sharded.place(row)
                assert_same(sharded(x), layer(x))
            sharded.load_state_dict(sharded.state_dict())
            whole = sharded.unshard()
            assert_same(whole(x), layer(x))
            for name in ("gate_up", "down"):
                assert torch.equal(getattr(whole, name).dequantize(), getattr(layer, name).dequantize())

    x = inputs_for("DEP", [5, 2])[rank]
    assert_same(data_parallel(shard(layer, mode="DTP", comm="allgather"))(x), layer(x))
    with pytest.raises(ValueError, match="then shard it"):
        moelab.quantize_experts(shard(quantized_layer("")), "fp8")
    layer = quantized_layer("mxfp4", experts=4)
    with pytest.raises(RuntimeError, match="takes this layer's experts for replicated"):
        torch.nn.parallel.DistributedDataParallel(shard(layer))(x)
