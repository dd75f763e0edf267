"""Gradients through frozen quantised experts, against float64 autograd on their dequantised matrices."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import moelab
from moelab import Quantized, Routing, run_experts
from moelab.experts import dequantized_op
from tests.experts.gradients import assert_near, assert_same_bits, every_backend, exact
from tests.quantized.oracles import RECIPES, quantized_problem

pytestmark = pytest.mark.usefixtures("poisoned_scratch")
NAMES = ("x", "weights", "gate_up_bias", "down_bias")


@pytest.fixture(autouse=True)
def two_experts_at_a_time(monkeypatch):
    monkeypatch.setattr(dequantized_op, "UNPACKED_BYTES", 2 * 3 * 32 * 32 * 4)


def small(recipe, device, **options):
    args = quantized_problem(recipe, 6, 3, 2, 32, 32, device=device, bias=True, **options)
    args["routing"].ids[:3] = torch.tensor([[-1, 2], [1, 1], [0, 3]])  # no expert, and one twice
    return args, torch.randn_like(args["x"])


def with_leaves(args, names):
    given = args | {"weights": args["routing"].weights}
    leaves = {name: given[name].detach().requires_grad_() for name in names}
    given |= leaves
    weights = given.pop("weights")
    return given | {"routing": Routing(args["routing"].ids, weights)}, leaves


def gradients(args, grad, names=NAMES, run=run_experts, **options):
    args, leaves = with_leaves(args, names)
    y = run(**args | options)
    y.backward(grad.to(y.dtype))
    return {name: leaf.grad for name, leaf in leaves.items()}


def dequantized(args):
    return {k: v.dequantize(torch.float64) if isinstance(v, Quantized) else v for k, v in args.items()}


def check(args, grad, names=NAMES, **options):
    assert_near(gradients(args, grad, names, **options), exact(dequantized(args), grad, names), grad.dtype)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_format(device, recipe):
    check(*small(recipe, device), backend="reference")


@every_backend
def test_every_backend(device, backend):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    args, grad = small("mxfp4", device, dtype=dtype, activation="geglu", interleaved=True)
    check(args, grad, backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8_block"])
def test_a_large_batch(recipe, monkeypatch):
    monkeypatch.setattr(dequantized_op, "UNPACKED_BYTES", 16 * 3 * 512 * 256 * 2)
    args = quantized_problem(recipe, 700, 32, 4, 512, 256, device="cuda", dtype=torch.bfloat16)
    check(args, torch.randn_like(args["x"]), NAMES[:2])


@pytest.mark.parametrize("name", NAMES)
def test_each_input_alone(name):
    check(*small("nvfp4", "cpu"), [name])


@pytest.mark.parametrize(("up", "down", "name"), [("", "fp8", "gate_up"), ("mxfp8", "", "down")])
def test_a_float_matrix_beside_a_packed_one_trains(up, down, name):
    check(*small(up, "cpu", down_recipe=down), ["x", name])


@pytest.mark.parametrize("options", [{"max_tokens": 4}, {"weight_input": True}, {"batch_invariant": True}])
def test_options(options):
    args, grad = small("fp8_block", "cpu")
    check(args | options, grad)


def test_no_tokens():
    args, grad = small("nvfp4", "cpu")
    args |= {"x": args["x"][:0], "routing": Routing(*(part[:0] for part in args["routing"]))}
    got = gradients(args, grad[:0])
    assert got["x"].shape == (0, 32) and not got["down_bias"].any()


def test_a_users_backend_needs_no_backward():
    class Untracked(moelab.Backend):
        @torch.no_grad()
        def run_moe(self, x, scales, routing, weights, *, out=None):
            biases = {name: getattr(weights, name) for name in NAMES[2:]}
            return run_experts(x, routing, *(w.dequantize() for w in weights[:2]), **biases)

    args, grad = small("nvfp4", "cpu")
    assert_same_bits(gradients(args, grad, backend=Untracked()), gradients(args, grad))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_checkpointed_offloaded_and_compiled(device, backend):
    args, grad = small("fp8_block", device, backend=backend)
    want = gradients(args, grad)

    def checkpointed(**args):
        return checkpoint(run_experts, **args, use_reentrant=False)

    def offloaded(**args):
        with torch.autograd.graph.save_on_cpu():
            return run_experts(**args)

    compiler = "inductor" if device.type == "cuda" and backend == "triton" else "aot_eager"
    compiled = torch.compile(run_experts, backend=compiler, fullgraph=True)
    for run in (checkpointed, offloaded, compiled):
        assert_same_bits(gradients(args, grad, run=run), want)
    torch.compiler.reset()


def test_autocast(device):
    args, grad = small("mxfp4", device)
    with torch.autocast(device.type, torch.bfloat16):
        got = gradients(args, grad)
    assert all(own.dtype == torch.float32 for own in got.values())
    assert_near(got, exact(dequantized(args), grad, NAMES), torch.bfloat16)


def test_few_experts_are_unpacked_at_a_time_and_none_are_kept(monkeypatch):
    args = quantized_problem("nvfp4", 9, 7, 2, 32, 32, device="cpu")
    alive, held, dequantize = weakref.WeakSet(), [], Quantized.dequantize

    def spy(self, dtype):
        out = dequantize(self, dtype)
        alive.add(out.untyped_storage())
        held.append(sum(storage.nbytes() for storage in alive))
        return out

    monkeypatch.setattr(Quantized, "dequantize", spy)
    y = run_experts(**args | {"x": args["x"].requires_grad_()})
    assert not alive
    y.sum().backward()
    assert not alive and max(held) < 1.5 * dequantized_op.UNPACKED_BYTES


def test_other_derivatives_are_refused():
    args, grad = small("fp8", "cpu")

    def run(x):
        return run_experts(**args | {"x": x})

    x = args["x"].requires_grad_()
    (first,) = torch.autograd.grad(run(x), x, grad, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first.sum().backward()
    with pytest.raises(ValueError, match="no forward-mode derivative"):
        torch.func.vjp(run, x)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode derivative"):
        run(forward_ad.make_dual(x, grad))
