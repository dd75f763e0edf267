"""One test for each name in moelab/_compat.py, so that an upgrade which breaks one names it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moelab import _compat


def test_every_name_has_a_test():
    source = Path(_compat.__file__).read_text(encoding="utf-8")
    names = re.findall(r"^(?:def )?([a-z_]+|[A-Z_]+)(?:\(|: | = )", source, re.MULTILINE)
    assert len(names) > 20 and not [name for name in names if f"test_{name.lower()}" not in globals()]


# torch


@pytest.mark.gpu
def test_current_gpu():
    assert torch.cuda.current_device() == _compat.current_gpu()


@pytest.mark.gpu
def test_current_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _compat.current_stream(torch.cuda.current_device()) == stream.cuda_stream


def test_constant_when_compiled():
    @_compat.constant_when_compiled
    def untraceable():
        return os.getpid()

    assert (
        torch.compile(lambda x: x + untraceable(), backend="eager", fullgraph=True)(torch.tensor(0))
        == os.getpid()
    )


def test_transforming():
    seen = [_compat.transforming()]
    with forward_ad.dual_level():
        seen.append(_compat.transforming())
    torch.func.vmap(lambda x: seen.append(_compat.transforming()) or x)(torch.ones(2))
    assert seen == [False, True, True]


def test_needs_op():
    x, seen = torch.zeros(1), []
    assert not _compat.needs_op(x, None, nn.Parameter(x))
    assert _compat.needs_op(x.to("meta"))
    assert _compat.needs_op(x, AsyncCollectiveTensor(x))
    with FlopCounterMode(display=False):
        assert _compat.needs_op(x)
    assert torch.compile(lambda x: x + _compat.needs_op(x), backend="eager", fullgraph=True)(x) == 1
    y = x.requires_grad_() * 2
    y.register_hook(lambda grad: seen.append(_compat.needs_op(grad)))
    torch.autograd.grad(y, x, torch.ones(3, 1), is_grads_batched=True)
    assert seen == [True]


def test_compiler_loaded():
    script = """
import sys, torch, moelab
print(moelab._compat.compiler_loaded(), "triton" in sys.modules, "transformers" in sys.modules)
torch.compile(abs, backend="eager")
print(moelab._compat.compiler_loaded())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "False False False\nTrue\n", done.stderr


def test_view_base():
    whole = torch.ones(4)
    assert _compat.view_base(whole[1:][1:]) is whole and _compat.view_base(whole) is None


def test_grouped_mm(device):
    rows, matrices = (torch.randint(4, size, device=device).bfloat16() for size in [(48, 16), (2, 16, 16)])
    got = _compat.grouped_mm(rows, matrices.mT, torch.tensor([16, 48], dtype=torch.int32, device=device))
    assert torch.equal(got, torch.cat([rows[:16] @ matrices[0].T, rows[16:] @ matrices[1].T]))


@pytest.mark.gpu
def test_abandon_capture():
    """In a process of its own, since a failed capture may leave more behind."""
    script = """
import torch
from moelab import _compat
x, pool, stream = torch.ones(1, device="cuda"), torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=pool):
        x.item()
except RuntimeError:
    torch.cuda.set_stream(stream)
    _compat.abandon_capture(pool)
    _compat.abandon_capture(pool)
    torch.cuda.empty_cache()
    print((x + 1).item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2.0\n", done.stderr


def test_hook_tables():
    module = nn.Linear(2, 2)
    module.register_forward_pre_hook(pytest.fail, with_kwargs=True)
    module.register_forward_hook(pytest.fail, always_call=True)
    module.register_full_backward_hook(pytest.fail)
    for table in _compat.hook_tables(module):
        table.clear()
    module(torch.ones(2, requires_grad=True)).sum().backward()
    assert module.bias.grad.tolist() == [1, 1]


def in_a_backward_pass(probe):
    """What `probe` gives at a built-in node, and then at a custom one."""
    x, found = torch.ones(1, requires_grad=True), []
    y = checkpoint(torch.sin, x, use_reentrant=True)
    z = y.cos()
    for node in (y.grad_fn, z.grad_fn):
        node.register_prehook(lambda _: found.append(probe()))
    z.backward()
    return found


def test_in_backward():
    assert in_a_backward_pass(_compat.in_backward) == [True, True] and not _compat.in_backward()


def test_next_node_number():
    x, before = torch.ones(1, requires_grad=True), _compat.next_node_number()
    x.sin().cos()
    assert _compat.next_node_number() == before + 2


def test_running_node():
    first = _compat.next_node_number()
    later, earlier = in_a_backward_pass(_compat.running_node)
    assert earlier[1:] == (first, True) and later == (earlier[0], first + 1, False)
    assert in_a_backward_pass(_compat.running_node)[0][0] != later[0]


def test_checkpoint_region():
    found, x = [], torch.ones(1, requires_grad=True)

    def twice(x):
        found.append((_compat.checkpoint_region(), _compat.checkpoint_region()))
        return x.sin()

    for mode in (torch.no_grad(), torch.inference_mode(), torch.autograd.graph.save_on_cpu()):
        with mode:
            assert _compat.checkpoint_region() is None
    checkpoint(twice, x, use_reentrant=True)
    checkpoint(twice, x, use_reentrant=False)
    checkpoint(twice, x, use_reentrant=False).backward()
    reentrant, first, second, rerun = found
    assert reentrant == ("reentrant",) * 2 and rerun == (None, None)
    assert first[0] == first[1] != second[0] == second[1] is not None


# torch.distributed


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def kept_equal(ddp):
    ids = set(map(id, _compat.ddp_tensors(ddp)))
    return {name for name, t in ddp.module.state_dict(keep_vars=True).items() if id(t) in ids}


def test_ddp_tensors(one_rank):
    model = nn.BatchNorm1d(2)
    assert kept_equal(DistributedDataParallel(model)) == set(model.state_dict())


def test_ddp_ignore(one_rank):
    model = nn.BatchNorm1d(2)
    _compat.ddp_ignore(model, ["bias"])
    _compat.ddp_ignore(model, ["running_mean"])
    assert kept_equal(DistributedDataParallel(model)) == set(model.state_dict()) - {"bias", "running_mean"}


def test_ddp_stop_broadcasting(one_rank):
    ddp = DistributedDataParallel(nn.BatchNorm1d(2))
    _compat.ddp_stop_broadcasting(ddp, ["running_var"])
    assert kept_equal(ddp) == set(ddp.module.state_dict()) - {"running_var"}


def test_running_ddp(one_rank):
    ddp, seen = DistributedDataParallel(nn.Linear(2, 2)), []
    ddp.module.register_forward_pre_hook(lambda *_: seen.append(_compat.running_ddp()))
    ddp(torch.ones(2))
    assert seen == [ddp] and _compat.running_ddp() is None


def test_managed_by_fsdp(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(nn.Linear(2, 2))
    assert not _compat.managed_by_fsdp(model[0])
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    assert _compat.managed_by_fsdp(model[0])


@pytest.mark.gpu
def test_symmetric_buffers(one_rank):
    (own,) = _compat.symmetric_buffers(256, torch.device("cuda", torch.cuda.current_device()), one_rank)
    assert own.is_cuda and own.dtype == torch.uint8 and own.tolist() == [0] * 256


# Triton


def test_interpreting(monkeypatch):
    pytest.importorskip("triton")
    wanted = os.environ.get("TRITON_INTERPRET") == "1"
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not wanted)))
    assert _compat.interpreting() == wanted  # too late to change it
    monkeypatch.delitem(sys.modules, "triton")
    assert _compat.interpreting() != wanted


def test_triton_specializer():
    pytest.importorskip("triton")
    specialize, x = _compat.triton_specializer(), torch.ones(64)
    different = [(x, 3), (x[1:], 3), (x.half(), 3), (None, 3), (x, 1), (x, 16), (x, 2**31 + 3)]
    keys = {specialize(args, False, True, True) for args in different}
    assert len(keys) == len(different) and specialize((x[4:], 5), False, True, True) in keys


@pytest.mark.gpu
def test_triton_entry_point(monkeypatch):
    import triton
    import triton.language as tl

    monkeypatch.setitem(globals(), "tl", tl)  # where Triton looks for a kernel's names

    @triton.jit
    def store(out, value):
        tl.store(out, value)

    out = torch.zeros(1, dtype=torch.int32, device="cuda")
    run, handles = _compat.triton_entry_point(store[1, 1](out, 3))
    run(1, 1, 1, torch.cuda.current_stream().cuda_stream, *handles, out, 5)
    assert out.item() == 5


# transformers


@pytest.fixture
def model():
    from tests.hf.models import tiny_config, transformers

    return transformers.AutoModelForCausalLM.from_config(tiny_config("mixtral")).eval()


def spy_on_generate(model, name, monkeypatch):
    original, calls = getattr(type(model), name), []
    monkeypatch.setattr(type(model), name, lambda *a, **k: calls.append((a, k)) or original(*a, **k))
    return model.generate(torch.tensor([[3]]), max_new_tokens=2), *calls[0]


def test_check_mode_method(model, monkeypatch):
    _, (_, mode, config, *_), options = spy_on_generate(model, _compat.CHECK_MODE_METHOD, monkeypatch)
    assert (mode.value, config.max_new_tokens, options) == ("greedy_search", 2, {})


def test_decoding_loop_method(model, monkeypatch):
    ids, _, options = spy_on_generate(model, _compat.DECODING_LOOP_METHOD, monkeypatch)
    done = options["stopping_criteria"]
    assert done(ids, None).all() and not done(ids[:, :-1], None).any()


def test_experts_implementation(model):
    for name in ("eager", "batched_mm"):
        model.set_experts_implementation(name)
        assert _compat.experts_implementation(model.config) == name


def test_force_experts_implementation(model):
    _compat.force_experts_implementation(model.config, "unknown")
    with pytest.raises(KeyError, match="unknown"):
        model(torch.tensor([[3]]))


def test_hooked_by_device_map():
    module = nn.Linear(2, 2)
    assert not _compat.hooked_by_device_map(module)
    pytest.importorskip("accelerate.hooks").attach_align_device_hook(module, execution_device="cpu")
    assert _compat.hooked_by_device_map(module) and "forward" in vars(module)


def test_experts_activation(model):
    experts, h = model.model.layers[0].mlp.experts, torch.randn(3, 8)
    assert torch.equal(_compat.experts_activation(experts)(h), nn.functional.silu(h[:, :4]) * h[:, 4:])
    experts.has_gate = False
    assert torch.equal(_compat.experts_activation(experts)(h), nn.functional.silu(h))


def test_loading_dtypes(model, tmp_path, monkeypatch):
    monkeypatch.setattr(type(model), "_keep_in_fp32_modules_strict", ["q_proj"])
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    want = {name: t.dtype for name, t in loaded.state_dict().items()}
    assert set(want.values()) == {torch.float32, torch.bfloat16}
    assert _compat.loading_dtypes(loaded.bfloat16(), torch.bfloat16) == want


def test_forget_conversions(model, tmp_path):
    from transformers.core_model_loading import revert_weight_conversion

    model.save_pretrained(tmp_path, save_original_format=False)
    loaded = type(model).from_pretrained(tmp_path)
    assert revert_weight_conversion(loaded, loaded.state_dict()).keys() == loaded.state_dict().keys()
    _compat.forget_conversions(loaded)
    assert any("w1" in name for name in revert_weight_conversion(loaded, loaded.state_dict()))


def test_saves_only_adapters(model):
    assert not _compat.saves_only_adapters(model)
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))
    assert _compat.saves_only_adapters(model)
