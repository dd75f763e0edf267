"""A `state_dict` that moelab 0.1.0 saved. Every later version must load it, so never write it again."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import moelab

TENSORS = {
    "gate_up": [[[-0.125, 0.75], [-1.25, -0.375]], [[0.5, 1.375], [-0.625, 0.25]]],
    "down": [[[-1.375], [-0.5]], [[0.375], [1.25]]],
    "gate_up_bias": [[1.125, -0.875], [0, 0.875]],
    "down_bias": [[-0.75, 0.125], [1, -1]],
    "shared_gate_up": [[-1, -0.125], [0.75, -1.25]],
    "shared_down": [[0.125], [1]],
    "router.weight": [[-0.5, 0.375], [1.25, -0.75]],
    "router.bias": [-1.125, -0.25],
    "router.selection_bias": [0.625, -1.375],
}


@pytest.fixture
def layer():
    router = moelab.Router(2, 2, 1, preset="sigmoid", normalize=False, bias=True, selection_bias=True)
    return moelab.MoE(2, 1, 2, 1, router=router, shared_width=1, bias=True)


@pytest.fixture
def state():
    return torch.load(Path(__file__).with_name("stored") / "version_1.pt", weights_only=True)


def test_a_stored_layer_loads_whole_and_means_the_same(layer, state):
    layer.load_state_dict(state)
    assert {name: t.tolist() for name, t in layer.state_dict().items()} == TENSORS
    # By hand for x = (1, -2). The selection bias picks expert 0, whose logit is the lower one.
    logit, gate, up, shared_gate, shared_up = torch.tensor([-2.375, -0.5, -1.375, -0.75, 3.25])
    routed = F.silu(gate) * up * torch.tensor([-1.375, -0.5]) + torch.tensor([-0.75, 0.125])
    shared = F.silu(shared_gate) * shared_up * torch.tensor([0.125, 1])
    torch.testing.assert_close(layer(torch.tensor([1.0, -2.0])), logit.sigmoid() * routed + shared)


def test_a_newer_version_is_refused(layer, state):
    state._metadata[""]["version"] = 2
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        layer.load_state_dict(state)
    assert not layer.down_bias.any()
