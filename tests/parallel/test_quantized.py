"""Quantised layers on virtual ranks. `packed.py` has what real ones run."""

import pytest
import torch

import moelab
from moelab.parallel import simulate
from tests.parallel.layers import VALID, assert_same
from tests.parallel.packed import dequantized, inputs_for, quantized_layer
from tests.quantized.oracles import RECIPES


@pytest.mark.parametrize(("mode", "comm"), VALID)
@pytest.mark.parametrize("recipe", RECIPES)
def test_ranks_and_chunks_change_nothing(recipe, mode, comm):
    layer = quantized_layer(recipe)
    inputs = inputs_for(mode, [5, 0, 2])
    outputs = simulate(layer, inputs, mode=mode, comm=comm, max_tokens=3).outputs
    for got, x in zip(outputs, inputs, strict=True):
        assert_same(got, layer(x))
    if layer.gate_up.input_format:
        with pytest.raises(RuntimeError, match="no gradients through quantised tokens"):
            outputs[0].sum().backward()


@pytest.mark.parametrize(("mode", "comm"), VALID)
def test_gradients_are_the_dequantised_layers(mode, comm):
    layer, inputs = quantized_layer("nvfp4"), [x.requires_grad_() for x in inputs_for(mode, [5, 0, 2])]
    plain, losses = dequantized(layer), slice(None if mode[0] == "D" else 1)
    outputs = simulate(layer, inputs, mode=mode, comm=comm, max_tokens=3).outputs
    found = [
        torch.autograd.grad(
            torch.cat(ys[losses]).square().sum(),
            [*inputs[losses], own.router.weight, own.gate_up_bias, own.down_bias],
        )
        for own, ys in ((layer, outputs), (plain, [plain(x) for x in inputs]))
    ]
    for got, want in zip(*found, strict=True):
        assert_same(got, want, 1e-6)


@pytest.mark.parametrize(
    ("backend", "recipe", "mode"),
    [
        ("dense", "nvfp4+activations", "DTP"),
        ("dense", "nvfp4+activations", "TTP"),
        ("triton", "fp8_block", "DEP"),
    ],
)
def test_the_kernels_take_what_arrives(device, backend, recipe, mode):
    layer = quantized_layer(recipe, experts=2, width=48).to(device).float()
    inputs = [x.to(device).float() for x in inputs_for(mode, [3, 1])]
    want = [layer(x) for x in inputs]
    layer.backend = backend
    for got, own in zip(simulate(layer, inputs, mode=mode).outputs, want, strict=True):
        assert_same(got, own, 8e-3 if device.type == "cuda" else None)


@pytest.mark.parametrize(("recipe", "size"), [("nvfp4", 14336), ("mxfp8", 7392), ("nvfp4+activations", 4032)])
def test_tokens_travel_packed(recipe, size):
    layer = quantized_layer(recipe, hidden=7168, width=32).bfloat16()
    regions = simulate(layer, [torch.randn(1, 7168).bfloat16()] * 2).all_to_all.regions
    assert sum(regions[name].nbytes for name in ("activations", "scales") if name in regions) == 2 * size


@pytest.mark.parametrize("recipe", RECIPES)
def test_slices_of_interleaved_rows(recipe):
    layer, x = quantized_layer(recipe, width=320, interleaved=True), inputs_for("TTP", [4, 4])
    assert_same(simulate(layer, x, mode="TTP").outputs[1], layer(x[1]))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("runs", [2, 8])
def test_a_slice_keeps_its_rows_global_scales(runs, interleaved):
    layer, x = quantized_layer("nvfp4", width=48, interleaved=interleaved), inputs_for("TTP", [4, 4])
    w = layer.gate_up
    layer.gate_up = moelab.Quantized(
        "nvfp4", w.values, w.scales, global_scale=w.global_scale * torch.rand(3, runs)
    )
    assert_same(simulate(layer, x, mode="TTP").outputs[1], layer(x[1]))


@pytest.mark.parametrize(
    ("recipe", "width", "message"),
    [("mxfp4", 32, "blocks of 32, which is too few for 2 ranks"), ("fp8_block", 192, "multiple of 128")],
)
def test_a_block_is_never_cut(recipe, width, message):
    with pytest.raises(ValueError, match=message):
        simulate(quantized_layer(recipe, width=width), inputs_for("TTP", [1, 1]), mode="TTP")


@pytest.mark.parametrize(("mode", "comm"), VALID)
def test_packed_tokens_travel_under_autocast(mode, comm):
    layer, inputs = quantized_layer("fp8_block").float(), [x.float() for x in inputs_for(mode, [3, 2])]
    with torch.autocast("cpu"):
        assert_same(simulate(layer, inputs, mode=mode, comm=comm).outputs[1], layer(inputs[1]), 2e-2)
