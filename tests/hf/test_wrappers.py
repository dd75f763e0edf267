"""A wrapped model gives the trace of the bare one, replays, and can be accelerated."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import moelab
from tests.hf.models import tiny_config

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")

TOKENS = torch.tensor([[3, 4, 5, 6], [0, 0, 7, 8]])
INPUTS = dict(input_ids=TOKENS, attention_mask=(TOKENS > 0).long())


def lora(model, _folder):
    targets = dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **targets))


def own_router(model, _folder):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["gate"]))


def checkpointed(model, _folder):
    for index, layer in enumerate(model.model.layers):
        for name in ("experts", "gate"):
            setattr(layer.mlp, name, checkpoint_wrapper(getattr(layer.mlp, name)))
        model.model.layers[index] = checkpoint_wrapper(layer)
    return model


def offloaded(model, folder):
    return accelerate.disk_offload(model, folder, execution_device="cpu")


def compiled(model, _folder):
    for layer in model.model.layers:
        layer.mlp.experts = torch.compile(layer.mlp.experts, backend="eager")
    return torch.compile(model, backend="eager")


def fsdp2(model, _folder):
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    for layer in model.model.layers:
        fully_shard(layer.mlp.experts, mesh=mesh)
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp1(model, _folder):
    for layer in model.model.layers:
        layer.mlp.experts = FullyShardedDataParallel(layer.mlp.experts, device_id=torch.device("cpu"))
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


@pytest.fixture
def model(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    config = tiny_config("qwen3_moe", 8, num_hidden_layers=3, mlp_only_layers=[], initializer_range=0.2)
    yield transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    dist.destroy_process_group()


def run(model):
    with torch.no_grad(), moelab.record(model) as recording:
        return model(**INPUTS, use_cache=False).logits, recording.trace


@pytest.mark.filterwarnings("ignore:.*(FSDP|LoRA|target_parameters)")
@pytest.mark.parametrize("wrap", [lora, own_router, checkpointed, offloaded, compiled, fsdp2, fsdp1])
def test_record_replay_and_accelerate(model, tmp_path, wrap, monkeypatch):
    trace = run(model)[1]
    other = replace(trace, ids=(trace.ids + 3) % 8)
    with moelab.replay(model, other):
        forced = run(model)[0]
    wrapped = wrap(copy.deepcopy(model), tmp_path / "weights")
    seen = run(wrapped)[1]
    assert seen.layers == (0, 1, 2) and torch.equal(seen.ids, trace.ids)
    torch.testing.assert_close(seen.logits, trace.logits)

    calls, run_experts = [], moelab.run_experts
    monkeypatch.setattr(
        "moelab.hf.experts.run_experts", lambda *a, **k: calls.append(1) or run_experts(*a, **k)
    )
    assert moelab.accelerate(wrapped) is wrapped
    with moelab.replay(wrapped, other):
        logits, seen = run(wrapped)
    assert torch.equal(seen.ids, other.ids) and len(calls) == 3
    real = INPUTS["attention_mask"].bool()
    torch.testing.assert_close(logits[real], forced[real], atol=1e-4, rtol=0)


def test_a_trained_lora_on_the_experts_counts_and_learns(model):
    wrapped = lora(model, None)
    adapters = [parameter for parameter in wrapped.parameters() if parameter.requires_grad]
    for parameter in adapters:
        parameter.data.normal_(std=0.2)
    expected = torch.autograd.grad(wrapped(**INPUTS, labels=TOKENS).loss, adapters)
    found = torch.autograd.grad(moelab.accelerate(wrapped)(**INPUTS, labels=TOKENS).loss, adapters)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)
    with moelab.record(wrapped) as recording:
        new = wrapped.generate(**INPUTS, max_new_tokens=3)
    assert recording.trace.text(1).token_ids.tolist() == new[1, 2:-1].tolist()
    with pytest.raises(ValueError, match="has an adapter"):
        moelab.quantize_experts(wrapped, "fp8")


@pytest.mark.filterwarnings("ignore:Position ids")
def test_prompt_tuning_adds_its_virtual_tokens_to_a_padded_generate(model):
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with moelab.record(tuned) as recording:
        tuned.generate(**INPUTS, max_new_tokens=3)
    assert recording.trace.text_ids.bincount().tolist() == [2 + 4 + 2, 2 + 2 + 2]


def test_checkpointed_experts_can_be_quantised(model):
    bare = moelab.quantize_experts(moelab.accelerate(copy.deepcopy(model)), "fp8", calibration=INPUTS)
    wrapped = moelab.quantize_experts(moelab.accelerate(checkpointed(model, None)), "fp8", calibration=INPUTS)
    assert torch.equal(run(wrapped)[0], run(bare)[0])


@pytest.mark.parametrize("whole_layer", [False, True])
def test_replay_trains_through_a_checkpoint_inside_the_block(model, whole_layer):
    other = replace(trace := run(model)[1], ids=(trace.ids + 3) % 8)

    def gradients(model):
        with moelab.replay(model, other):
            model(**INPUTS, labels=TOKENS, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    wrapped = copy.deepcopy(model)
    for layer in wrapped.model.layers:
        layer.mlp.experts = checkpoint_wrapper(layer.mlp.experts)
        layer.mlp = checkpoint_wrapper(layer.mlp) if whole_layer else layer.mlp
    torch.testing.assert_close(gradients(wrapped), gradients(model))
    with pytest.raises(ValueError, match="not its router alone"):
        gradients(checkpointed(model, None))
