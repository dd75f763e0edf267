import pytest
import torch

import moelab
from moelab.parallel import record_exchange

WRITES = {
    "take_slots": "local_token_counter send_counters recv_counters topk_target_ranks topk_send_indices",
    "send": "activations expert_ids weights",
    "meet": "epoch dispatch_flags",
    "clear_unused": "expert_ids",
    "compute": "combine",
    "meet_again": "epoch combine_flags",
    "pull": "",
}


@pytest.mark.parametrize(
    ("router", "top_k", "counts", "earlier"),
    [
        ("mixtral", 2, [3, 2, 2], [3, 3, 3]),
        ("gpt_oss", 4, [1, 0, 2, 1], [4, 4, 4, 4]),  # biases, an empty rank, and stale bytes of other types
        ("llama4", 1, [4, 1], [1, 1]),  # weighted inputs, and a step that grows
        ("mixtral", 2, [2], None),
    ],
)
def test_the_result_is_the_layer_s_and_each_copy_is_on_its_path(router, top_k, counts, earlier, device):
    layer = moelab.MoE(16, 16, 7, top_k, router=router, device=device).requires_grad_(False)
    for bias in (layer.gate_up_bias, layer.down_bias):
        if bias is not None:
            bias.normal_()
    x = torch.randn(sum(counts), 16, device=device)
    earlier = earlier and torch.randn(sum(earlier), 16, device=device).split(earlier)
    recording = record_exchange(layer, x.split(counts), earlier=earlier)
    torch.testing.assert_close(recording.y, layer(x).cpu())
    for token, ids in enumerate(recording.routing.ids.tolist()):
        home, copies = recording.path(token)
        owners = [rank for rank, own in enumerate(recording.experts) if set(own) & set(ids)]
        assert sorted(target for target, _ in copies) == owners
        for target, slot in copies:
            assert torch.equal(recording.view("send", target, "activations")[home, slot], x[token].cpu())


def test_each_phase_changes_the_regions_that_the_docs_name():
    layer = moelab.MoE(8, 8, 6, 2)
    recording = record_exchange(layer, torch.randn(7, 8).split(3), earlier=torch.randn(9, 8).split(3))
    phases = list(recording.workspaces)
    assert phases == ["before", *WRITES]
    for last, phase in zip(phases, WRITES, strict=False):
        changed = {
            name
            for name in recording.regions
            for rank in range(3)
            if not torch.equal(recording.view(last, rank, name), recording.view(phase, rank, name))
        }
        assert changed == set(WRITES[phase].split())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layer": "moe"}, TypeError, "layer must be"),
        ({"layer": moelab.MoE(8, 8, 6, 5)}, ValueError, "top_k must be between 1 and 4"),
        ({"inputs": torch.zeros(2, 8)}, TypeError, "inputs must be a list"),
        ({"inputs": [torch.zeros(1, 8)] * 5}, ValueError, "ranks in inputs"),
        ({"inputs": [torch.zeros(5, 8)]}, ValueError, "most tokens"),
        ({"inputs": [torch.zeros(0, 8)]}, ValueError, "most tokens"),
        ({"inputs": [torch.zeros(1, 9)]}, ValueError, "each of inputs"),
        ({"earlier": [torch.zeros(1, 8)]}, ValueError, "earlier must have the 2 ranks"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        record_exchange(**{"layer": moelab.MoE(8, 8, 6, 2), "inputs": [torch.zeros(1, 8)] * 2} | change)
