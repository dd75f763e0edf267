"""What real ranks check of layers under FSDP. Each public function is a scenario of ranks.py."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard

from moelab.layer.balancing import switch_loss, update_bias
from moelab.parallel import average_gradients, shard
from tests.parallel.layers import H, assert_same, make_layer
from tests.parallel.trained import EXAMPLES, own_part

CPU, BF16 = torch.device("cpu"), torch.bfloat16


def _residual(layer, x):
    y = layer(x)
    y += x
    return y.square().sum()


def _biased():
    """In bf16 its biases would all be 7."""
    layer = make_layer(router="glm4_moe", shared_width=4)
    layer.router.weight.data *= 0.02
    layer.router.selection_bias.copy_(7 + torch.rand(7) / 100)
    return layer


def in_place(rank, size):
    """An edit in place of a view would drop the hook by which FSDP gathers the weights again."""
    mesh = init_device_mesh("cpu", (size,))
    for options in ({}, {"shared_width": 4}, {"router": "llama4"}, {"max_tokens": 2}, {"backend": "auto"}):
        for shape in ((H,), (5, H), (2, 3, H)):
            whole, x = make_layer(**options), torch.randn(size, *shape)
            layer = fully_shard(copy.deepcopy(whole), mesh=mesh, reshard_after_forward=True)
            _residual(layer, x[rank]).backward()
            (_residual(whole, x) / size).backward()
            for got, want in zip(layer.parameters(), whole.parameters(), strict=True):
                assert_same(got.grad.full_tensor(), want.grad, 2e-5)


def fully_sharded(rank, size):
    """Mixed precision, against one rank's layer in bf16."""
    whole, x, mesh = _biased(), torch.randn(size, 2, 20, H).bfloat16(), init_device_mesh("cpu", (size,))
    policy = MixedPrecisionPolicy(param_dtype=BF16, reduce_dtype=torch.float32)
    layer = fully_shard(copy.deepcopy(whole), mesh=mesh, mp_policy=policy)
    whole.bfloat16()
    assert torch.equal(layer(x[rank]), whole(x[rank]))
    _residual(layer, x[rank]).backward()
    (_residual(whole, x) / size).backward()
    for got, want in zip(layer.parameters(), whole.parameters(), strict=True):
        assert_same(got.grad.full_tensor().bfloat16(), want.grad, 0.03)


def older_fsdp(rank, size):
    """Its `buffer_dtype` casts buffers at first use, which may be a forward pass, a save or a load."""
    policy = MixedPrecision(param_dtype=BF16, reduce_dtype=torch.float32, buffer_dtype=BF16)
    for first in ("forward", "save", "load"):
        whole, x = _biased(), torch.randn(size, 2, 20, H).bfloat16()
        inner, bias = _biased() if first == "load" else copy.deepcopy(whole), whole.router.selection_bias
        layer = FullyShardedDataParallel(inner, mixed_precision=policy, device_id=CPU, use_orig_params=True)
        if first == "save":
            assert torch.equal(layer.state_dict()["router.selection_bias"], bias)
        if first == "load":
            layer.load_state_dict(whole.state_dict())
        before = copy.deepcopy(whole.state_dict())
        whole.bfloat16()
        with torch.no_grad():
            assert torch.equal(layer(x[rank]), whole(x[rank]))
        _residual(layer, x[rank]).backward()
        (_residual(whole, x) / size).backward()
        torch.optim.SGD(layer.parameters(), lr=1).step()
        after = layer.state_dict()
        for name, want in whole.named_parameters():
            assert_same((before[name] - after[name]).bfloat16(), want.grad, 0.03)
        update_bias(inner.router.selection_bias, whole.router(x[rank].view(-1, H)), group=dist.group.WORLD)
        update_bias(whole.router.selection_bias, whole.router(x.view(-1, H)))
        assert torch.equal(layer.state_dict()["router.selection_bias"], whole.router.selection_bias)

    # As when FSDP moves the layer to a GPU, and then overwrites it with rank 0's.
    layer = FullyShardedDataParallel(inner := _biased(), mixed_precision=policy, device_id=CPU)
    inner.router.selection_bias.data = torch.rand(7)
    with pytest.raises(RuntimeError, match="buffer_dtype"):
        layer(x[rank])


def sharded_layer(rank, size):
    """FSDP may take everything but the experts."""
    mesh, x = init_device_mesh("cpu", (size,)), torch.randn(size, 2, 3, H)
    for wrap in (
        lambda layer: fully_shard(layer, mesh=mesh),
        lambda layer: FullyShardedDataParallel(layer, device_id=CPU),
        lambda layer: FullyShardedDataParallel(layer, device_id=CPU, use_orig_params=True),
    ):
        with pytest.raises(TypeError, match="FSDP must ignore a sharded layer's experts"):
            wrap(shard(make_layer(experts=8)))
    whole = make_layer()
    layer = shard(copy.deepcopy(whole))
    fully_shard(layer, mesh=mesh, ignored_params={layer.gate_up, layer.down}, reshard_after_forward=True)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    _residual(layer, x[rank]).backward()
    (_residual(whole, x) / size).backward()
    for each in (optimizer, torch.optim.SGD([layer.gate_up, layer.down], lr=0)):
        with pytest.raises(RuntimeError, match="average_gradients"):
            each.step()
    assert_same(average_gradients(layer), nn.utils.get_total_norm([p.grad for p in whole.parameters()]), 2e-5)
    optimizer.step()
    assert_same(layer.router.weight.grad.full_tensor(), whole.router.weight.grad, 2e-5)
    assert_same(layer.down.grad, own_part(whole, layer, lambda p: p.grad)["down"], 2e-5)


def page(rank, size):
    """The page's step, in bf16 and with clipping, against one rank's in fp32."""
    exec(EXAMPLES[5], scope := {})
    whole, (x, target) = make_layer(bias=True, shared_width=4), 30 * torch.randn(2, size, 9, H)
    scope["wrap"](layer := shard(copy.deepcopy(whole)), [layer])
    scope["step"](layer, torch.optim.AdamW(layer.parameters(), foreach=False), x[rank], target[rank])
    nn.functional.mse_loss(whole(x), target).backward()
    assert nn.utils.clip_grad_norm_(whole.parameters(), 1.0) > 2
    assert_same(layer.shared_down.grad.full_tensor(), whole.shared_down.grad, 0.05)
    assert_same(layer.down.grad, own_part(whole, layer, lambda p: p.grad)["down"], 0.05)


def hooked_router(rank, size):
    """A balancing loss on the logits that a hook took, as in training.md."""
    whole, x, seen = make_layer(), torch.randn(9, H), {}
    layer = fully_shard(copy.deepcopy(whole), mesh=init_device_mesh("cpu", (size,)))
    for each in (layer, whole):
        each.router.register_forward_hook(lambda r, args, out: seen.update({r: (r.logits(*args), out)}))
        (each(x).square().mean() + switch_loss(*seen[each.router])).backward()
    assert_same(layer.router.weight.grad.full_tensor(), whole.router.weight.grad, 2e-5)
