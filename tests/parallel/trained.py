"""What real ranks check of training. Each also runs the whole layer on all ranks' tokens, for comparison."""

import collections
import copy
import itertools
import re
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from moelab import MoE, Routing
from moelab.layer.balancing import update_bias
from moelab.parallel import average_gradients, data_parallel, modes, shard
from moelab.weights import ExpertWeights
from tests.parallel.layers import H, Lazy, Untracked, assert_same, draw_row, make_inputs, make_layer, poison
from tests.parallel.placed import PARTS

PAGE = (Path(__file__).parents[2] / "docs/parallel.md").read_text("utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
WAYS = [
    lambda layer, x: layer(x),
    lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    lambda layer, x: checkpoint(layer, x, use_reentrant=True),
]


def own_part(layer, sharded, of=lambda p: p):
    """By name, this rank's part of `of` each of the whole layer's parameters."""
    found = {name: of(p) for name, p in layer.named_parameters()}
    whole = {name: found.get(name) for name in PARTS}
    stand_ins = {name: getattr(layer, name) for name in PARTS if whole[name] is None}
    peers = sharded.peers
    part = modes.cut(
        ExpertWeights(**whole | stand_ins), sharded.mode, peers.held.start, peers.size, sharded.row
    )
    return found | {name: getattr(part, name) for name in PARTS if name not in stand_ins}


def assert_replicas_equal(sharded, name, of=lambda p: p.grad):
    own = of(getattr(sharded, name)).detach().cpu()
    everyone = [torch.empty_like(own) for _ in range(sharded.peers.size)]
    dist.all_gather(everyone, own, sharded.peers.group)
    slots, row = torch.cat(everyone), sharded.row
    assert torch.equal(slots, slots[[row.index(expert) for expert in row]])


def meet(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    dist.barrier()


def compare_gradients(layers, mode, comm, counts, way=WAYS[0], *, tolerance=2e-5, constant=(), **options):
    """Run `layers` one after another. The inputs of the ranks in `constant` need no gradient."""
    rank, options = dist.get_rank(), {"max_tokens": 4, **options}
    wholes = copy.deepcopy(layers)
    shards = {layer: shard(copy.deepcopy(layer), mode=mode, comm=comm, **options) for layer in wholes}
    inputs = make_inputs(layers[0], mode, counts)
    seeds = make_inputs(layers[0], mode, counts)

    def loss(call, x, seed):
        for layer in wholes:
            x = x + call(layer, x)
        return (x * seed).sum()

    x, twin = (inputs[rank].clone().requires_grad_(rank not in constant) for _ in range(2))
    got = loss(lambda layer, x: way(shards[layer], x), x, seeds[rank])
    with torch.inference_mode():
        for sharded in shards.values():
            sharded(seeds[rank])
    if comm == "one_sided":
        meet(x.device)
        poison(sharded.peers.exchanges.values())
        meet(x.device)
    got.backward()

    if (want := loss(nn.Module.__call__, twin, seeds[rank])).requires_grad:
        want.backward()
    parts = [
        p for layer in shards for name, p in layer.named_parameters() if name in PARTS and p.requires_grad
    ]
    if mode[0] == "D" and parts:  # the experts get the other ranks' gradients too
        others = [torch.cat(own[:rank] + own[rank + 1 :] + [x.detach()[:0]]) for own in (inputs, seeds)]
        loss(nn.Module.__call__, *others).backward(inputs=parts)
    if x.requires_grad:
        assert_same(x.grad, twin.grad, tolerance)
    for layer, sharded in shards.items():
        want = own_part(layer, sharded, lambda p: p.grad)
        for name, p in sharded.named_parameters():
            if not p.requires_grad:
                assert p.grad is None
                continue
            assert_same(p.grad, want[name], tolerance)
            if name in PARTS and sharded.row:
                assert_replicas_equal(sharded, name)


def gradients(rank, size, mode, comm):
    row = draw_row(12) if mode.endswith("EP") else None
    first, second = make_layer(router="gpt_oss", shared_width=8), make_layer(router="gpt_oss")
    if size > 2:
        return compare_gradients([first], mode, comm, [6, 0, 1, 4], placement=row)
    compare_gradients([first, second, first], mode, comm, [3, 0], placement=row)
    for way in WAYS[1:]:
        compare_gradients([first], mode, comm, [5, 1], way, placement=row)
    compare_gradients([make_layer(router="llama4", weight_input=True)], mode, comm, [1, 2])
    with torch.autocast("cpu", torch.bfloat16):
        compare_gradients([first], mode, comm, [3, 4], tolerance=0.03, placement=row)

    # Nothing on rank 1 needs a gradient, but rank 0's passes through it. Then only a shared expert does.
    frozen = copy.deepcopy(first).requires_grad_(False)
    compare_gradients([frozen], mode, comm, [3, 2], constant=[1])
    frozen.shared_down.requires_grad_()
    compare_gradients([frozen], mode, comm, [3, 2], WAYS[1], constant=[0, 1])

    # Megatron-LM #1877: every token picks rank 0's experts.
    for backend in ("reference", Lazy()) if mode.endswith("EP") else ():
        layer = make_layer(backend, experts=4, top_k=2, router="gpt_oss")
        layer.router.bias.data[:2] += 100
        compare_gradients([layer], mode, comm, [3, 3], constant=[1])

    # transformers #48687: the router's gradient, with `tokens_per_rank` in place of the roll call.
    layer = make_layer(experts=4, top_k=2)
    compare_gradients([layer], mode, comm, [3, 3], lambda sharded, x: sharded(x, tokens_per_rank=[3, 3]))


def recipe(rank, size, mode, comm, copies, group):
    """The page's own code, against one process with the whole batch. Some steps are clipped."""
    exec(EXAMPLES[4], scope := {})
    layers = {"into": nn.Linear(H, H), "moe": make_layer(router="gpt_oss", shared_width=8)}
    layers["out"] = make_layer()
    whole = nn.Sequential(collections.OrderedDict(layers)).double()
    whole.out.router.requires_grad_(False)
    model = copy.deepcopy(whole)
    model.moe = shard(model.moe, group, mode=mode, comm=comm)
    model.out = checkpoint_wrapper(shard(model.out, group, mode=mode, comm=comm))  # which changes its names
    kind = partial(torch.optim.SGD, lr=0.3, momentum=0.9) if copies else partial(torch.optim.AdamW, lr=0.01)
    optimizers = [kind(each.parameters()) for each in (whole, model)]
    number, own = (size, rank) if mode[0] == "D" else (size // 2, rank // 2)
    data = [torch.randn(2, number, 3, H).double() * scale for scale in (6, 0.3, 6, 0.3)]

    def batches():
        for (x, target), slots in zip(data, (0, 12, 12, 8), strict=True):
            if slots and mode.endswith("EP"):
                model.moe.place(draw_row(slots), optimizer=optimizers[1])
            yield x[own], target[own]

    scope["train"](model, optimizers[1], batches(), copies)
    clipped = set()
    for x, target in data:
        optimizers[0].zero_grad()
        nn.functional.mse_loss(whole(x), target).backward()
        clipped.add(bool(nn.utils.clip_grad_norm_(whole.parameters(), 1.0) > 1))
        optimizers[0].step()
    assert clipped == {True, False}
    assert_same(model.into.weight, whole.into.weight, 1e-12)
    if mode.endswith("EP"):
        assert_replicas_equal(model.moe, "down")
        for slots in (8, 12):  # gradients move too
            model.moe.place(draw_row(slots))
    for of in (lambda p: p, lambda p: p.grad):
        want = own_part(whole.moe, model.moe, of)
        for name, p in model.moe.named_parameters():
            assert_same(of(p), want[name], 1e-12)
    for name in ("moe", "out"):
        got, want = getattr(model, name).unshard().state_dict(), getattr(whole, name).state_dict()
        torch.testing.assert_close(got, want, rtol=0, atol=1e-12)
    if copies:
        with pytest.raises(ValueError, match=r"copies must be given.* 2 of 4"):
            average_gradients(model)
        with pytest.raises(ValueError, match="copies must all hold the same"):
            average_gradients(model, group)
        model.moe.down.data += rank // 2
        with pytest.raises(ValueError, match="copies must all hold the same"):
            average_gradients(model, copies)


def recipes(rank, size):
    """One group of two ranks, or two copies of such a group."""
    mesh = init_device_mesh("cpu", (2, 2)).get_all_groups() if size == 4 else (None, None)
    for mode in modes.MODES:
        recipe(rank, size, mode, "one_sided" if (mode, size) == ("DEP", 4) else "auto", *mesh)


def averaging(rank, size):
    """No call of `average_gradients`, one and two, with and without DDP. Four ranks are two copies."""
    copies, group = init_device_mesh("cpu", (2, 2)).get_all_groups() if size == 4 else (None, None)
    for mode, wrap in itertools.product(modes.MODES, (data_parallel, lambda layer: layer)):
        whole = make_layer(bias=True, dtype=torch.float64)
        sharded = shard(copy.deepcopy(whole), group, mode=mode)
        model, optimizer = wrap(sharded), torch.optim.SGD(sharded.parameters(), lr=0)
        number, own = (size, rank) if mode[0] == "D" else (size // 2, rank // 2)
        for x in torch.randn(2, number, 3, H).double():  # the second's gradients add to averaged ones
            model(x[own]).square().mean().backward()
            whole(x).square().mean().backward()
            want = own_part(whole, sharded, lambda p: p.grad)
            for calls in range(3):
                if calls:
                    average_gradients(model, copies)
                elif model is sharded:
                    continue
                elif copies:
                    with pytest.raises(RuntimeError, match=r"call moelab\.parallel\.average_gradients"):
                        optimizer.step()
                    continue
                optimizer.step()
                for name, part in sharded.parts.items():
                    assert_same(part.grad, want[name], 1e-12)


def drift(rank, size):
    x = torch.randn(size, 20, H)[rank]
    for mode in ("DEP", "DTP"):
        sharded = shard(make_layer(router="glm4_moe", shared_width=4), mode=mode)
        router = sharded.router
        update_bias(router.selection_bias, router(x), group=dist.group.WORLD)
        sharded(x)
        for tensor in (router.selection_bias, router.weight, sharded.shared_down):
            before = tensor.detach().clone()
            if tensor is router.selection_bias:
                update_bias(tensor, router(x))
            else:
                tensor.data += rank
            with pytest.raises(RuntimeError, match="of rank 1 has drifted"):
                sharded(x)
            tensor.data.copy_(before)
            sharded(x)


def drift_under_ddp(rank, size):
    """DDP's first sync makes the biases equal. Its later ones must not hide a missing `group`."""
    x, alone = torch.randn(size, 20, H)[rank], [dist.new_group([own]) for own in range(size)][rank]
    for group, copies, message in ((None, None, "has drifted"), (alone, dist.group.WORLD, "copies must")):
        sharded = shard(make_layer(router="glm4_moe"), group=group)
        bias = sharded.router.selection_bias
        bias += rank
        wrapped = data_parallel(nn.Sequential(sharded))
        for over in (dist.group.WORLD, None):
            wrapped(x).sum().backward()
            average_gradients(wrapped, copies)
            update_bias(bias, sharded.router(x), group=over)
        with pytest.raises((RuntimeError, ValueError), match=message):
            wrapped(x).sum().backward()
            average_gradients(wrapped, copies)


def left_behind(rank, size):
    """An optimiser that would train the wrong experts, or none, refuses to step."""
    layer, x = make_layer(), torch.randn(3, H)

    def step(optimizer):
        optimizer.zero_grad()
        sharded(x).sum().backward()
        optimizer.step()

    early, sharded = torch.optim.Adam(layer.parameters()), shard(layer, mode="TEP")
    unused = torch.optim.Adam(sharded.parameters())
    sharded.place(draw_row(12))
    for optimizer in (early, unused):
        with pytest.raises(RuntimeError, match=r"shard\(\) or place\(\) has replaced"):
            step(optimizer)
    adam, stateless = torch.optim.Adam(sharded.parameters()), torch.optim.SGD(sharded.parameters())
    step(adam), step(stateless)
    state, row = copy.deepcopy(adam.state_dict()), sharded.placement
    sharded.place(row.flip(0))
    step(stateless)
    for call in (adam.step, partial(sharded.place, row, optimizer=adam)):
        with pytest.raises(RuntimeError, match="pass optimizer="):
            call()
    sharded.place(row)
    adam.load_state_dict(state)
    step(adam)


def round_trips(size):
    """Sizes that the ranks do not divide, without a gate, and drawn again."""
    for mode, options in (("DEP", {}), ("DTP", {"router": "gpt_oss"}), ("TTP", {"activation": "relu2"})):
        layer = MoE(H, 2 * size + 1, 2 * size + 1, 2, shared_width=3, **options)
        for name, p in layer.named_parameters():
            p.requires_grad_(name not in ("down", "down_bias"))
        sharded = shard(copy.deepcopy(layer), mode=mode)
        for each in (layer, sharded):
            torch.manual_seed(1)
            each.reset_parameters()
        whole = sharded.unshard()
        torch.testing.assert_close(whole.state_dict(), layer.state_dict(), rtol=0, atol=0)
        assert type(whole) is MoE
        for name, p in whole.named_parameters():  # in DTP, only rank 0 knows that down_bias is frozen
            assert p.requires_grad == layer.get_parameter(name).requires_grad


def beside_ddp(rank):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.moe, self.head, self.vision = (
                shard(make_layer(), timeout=20),
                nn.Linear(H, H),
                nn.Linear(H, H),
            )

        def forward(self, x):
            return self.head(self.moe(self.vision(x) if rank == 0 else x))

    # Rank 1 can reduce the unused branch before the layer's backward, and rank 0 only after it.
    model, x = Branching(), torch.randn(3, H)
    wrapped = data_parallel(model, find_unused_parameters=True, bucket_cap_mb=1e-4)
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=8), torch.optim.SGD(model.parameters(), lr=1)
    for overflow in (True, False):
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        scaler.scale(wrapped(x).sum()).backward()
        if overflow and rank == 1:
            model.moe.down.grad[1, 1, 1] = torch.inf
        assert average_gradients(wrapped).isfinite() != overflow
        scaler.step(optimizer)
        scaler.update()
        assert (
            torch.equal(model.vision.weight, before["vision.weight"]) == overflow and scaler.get_scale() == 4
        )

    alone = shard(make_layer(experts=4))
    before, wrapped = alone.down.clone(), data_parallel(alone)
    wrapped(x).sum().backward()
    assert torch.equal(alone.down, before)
    assert_same(alone.down.grad, torch.autograd.grad(alone(x).sum(), alone.down)[0])
    with pytest.raises(RuntimeError, match=r"wrap it with moelab\.parallel\.data_parallel"):
        nn.parallel.DistributedDataParallel(shard(make_layer(experts=4)))(x)
    del alone._ddp_params_and_buffers_to_ignore
    plain = nn.parallel.DistributedDataParallel(alone)
    for _ in range(2):  # neither an earlier, harmless wrapper nor a refusal lets it through
        with pytest.raises(RuntimeError, match="takes this layer's experts for replicated"), torch.no_grad():
            plain(x)
    with pytest.raises(ValueError, match="this MoE has none"):
        data_parallel(make_layer())


def mistakes(rank):
    """Each raises at once, and the group goes on working."""
    layer, x, odd, began = make_layer(), torch.randn(3, H), rank == 1, time.monotonic()

    def refused(message, call, *args, **options):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call(*args, **options)

    for comm in ("one_sided", "two_sided"):
        sharded = shard(layer, comm=comm)
        with torch.set_grad_enabled(not odd):
            y = sharded(x).sum()
        if not odd:
            refused("rank 1 ran with gradients off", y.backward)
        losses = [sharded(x).sum(), sharded(x).sum()]
        refused(r"rank 0 has the backward pass of .*call \d+.*rank 1 has the backward", losses[rank].backward)
        y = sharded(x).sum()
        refused("rank 0 has the backward pass.*rank 1 has layer", *((sharded, x) if odd else (y.backward,)))

    sharded = shard(make_layer(), placement=draw_row(8))
    y = sharded(x).sum()
    sharded.place(sharded.placement.flip(0))
    refused(r"place\(\) came between", y.backward)
    sharded.down.requires_grad_(not odd)
    refused(r"rank 1 has .*training \['gate_up'\] on replicas", sharded(x).sum().backward)
    sharded.down.requires_grad_()
    sharded(x).sum().backward()
    (optimizer := torch.optim.Adafactor(sharded.parameters())).step()
    refused("element by element, but row_var", sharded.place, draw_row(8), optimizer=optimizer)
    refused("must be a torch.optim.Optimizer", sharded.place, draw_row(8), optimizer="adam")
    refused("copies must be a" if odd else "rank 1 failed", average_gradients, sharded, 2 if odd else None)

    refused("need the same loss", (shard(layer, mode="TEP")(x).sum() * (1 + rank)).backward)
    refused("quantised tokens", shard(make_layer("fp8"))(x).sum().backward)
    to_rank_0 = Routing(torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1))
    refused("'Untracked' has no gradients", shard(make_layer(Untracked()))(x, to_rank_0).sum().backward)
    assert time.monotonic() - began < 40
    compare_gradients([layer], "DEP", "one_sided", [3, 2])
