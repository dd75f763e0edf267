"""The backward among torch's machinery: what it keeps and skips, autocast, checkpoints and the compiler."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from moelab import run_experts
from tests.experts.gradients import (
    DENSE_ON_GPU,
    NAMES,
    PER_EXPERT,
    assert_near,
    assert_same_bits,
    backends,
    check,
    every_backend,
    exact,
    gradients,
    with_leaves,
)
from tests.experts.problems import problem, transposed

kernels = pytest.mark.parametrize("backend", ["triton", DENSE_ON_GPU])


@pytest.fixture
def args(device):
    return problem(3, 2, 2, 16, 16, device=device, bias=True)


@pytest.fixture
def grad(args):
    return torch.randn_like(args["x"])


@pytest.fixture
def tracing(monkeypatch):
    monkeypatch.undo()  # tracing must see torch's own new_empty
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize("name", NAMES)
def test_one_gradient_alone(backend, args, name):
    check(args, backend, names=[name])


@kernels
def test_frozen_inputs_cost_no_launches(backend, args, grad, monkeypatch):
    from moelab.kernels.launch import Launcher

    launches, launch = [], Launcher.__call__
    monkeypatch.setattr(Launcher, "__call__", lambda *a: launches.append(a) or launch(*a))

    def count(*names):
        given, leaves = with_leaves(args, names)
        y = run_experts(**given, backend=backend)
        launches.clear()
        y.backward(grad)
        assert_near({name: leaf.grad for name, leaf in leaves.items()}, exact(args, grad, names))
        return len(launches)

    everything = count(*NAMES)
    assert 0 < count("weights") < count("x", "weights") <= everything - 2  # a product for each matrix
    assert count("weights", *PER_EXPERT) < everything


@pytest.mark.parametrize("backend", ["triton", "dense"])
@pytest.mark.parametrize(("activation", "columns"), [("swiglu", 32), ("relu2", 16)])
def test_only_the_inputs_and_the_pre_activations_are_kept(backend, device, activation, columns):
    args, leaves = with_leaves(problem(3, 2, 2, 48, 16, device=device, activation=activation, bias=True))
    kept = {}

    def pack(t):
        kept[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
        return t

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        run_experts(**args, backend=backend)
    for t in (*leaves.values(), args["routing"].ids):
        kept.pop(t.untyped_storage().data_ptr(), None)
    assert sum(kept.values()) == (3 * 2 * columns * 4 if backend == "triton" else 0)  # dense recomputes them


@kernels
def test_a_backward_changes_nothing_that_it_reads(backend, args, grad):
    args, leaves = with_leaves(args)
    read = {"grad": grad, **leaves}
    before = {name: t.detach().clone() for name, t in read.items()}
    y = run_experts(**args, backend=backend)
    first, second = (torch.autograd.grad(y, list(leaves.values()), grad, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_same_bits(read, before)


@backends
def test_the_output_may_be_changed_in_place(backend, args, grad):
    got = gradients(args, grad, run=lambda **given: run_experts(**given).mul_(2), backend=backend)
    assert_near(got, exact(args, 2 * grad))


@pytest.mark.parametrize("backend", ["triton"])
def test_a_matrix_that_changed_since_the_forward_is_refused(backend, args, grad):
    y = run_experts(**with_leaves(args)[0], backend=backend)
    args["down"].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(grad)


@every_backend
def test_autocast_gives_fp32_gradients_to_fp32_weights(backend, device, args, grad):
    got = gradients(args, grad, run=torch.autocast(device.type, torch.float16)(run_experts), backend=backend)
    assert {g.dtype for g in got.values()} == {torch.float32}
    rounded = {name: args[name].half() for name in ("x", *PER_EXPERT)}
    assert_near(got, exact(args | rounded, grad.half()), torch.float16)


@pytest.mark.parametrize("backend", ["triton"])
def test_autocast_around_the_backward_alone_changes_nothing(backend, device, args, grad):
    with torch.autocast(device.type, torch.float16):
        run = torch.autocast(device.type, enabled=False)(run_experts)
        got = gradients(args, grad, run=run, backend=backend)
    assert_near(got, exact(args, grad))


@backends
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, args, grad, reentrant):
    given, leaves = with_leaves(args)
    run = lambda x: run_experts(**given | {"x": x}, backend=backend)  # noqa: E731
    checkpoint(run, given["x"], use_reentrant=reentrant).backward(grad)
    assert_near({name: leaf.grad for name, leaf in leaves.items()}, exact(args, grad))


@pytest.mark.parametrize(
    ("backend", "cap"),
    [("triton", None), ("triton", 3), pytest.param("dense", 3, marks=pytest.mark.gpu), ("reference", 3)],
)
def test_one_compiled_graph_serves_every_batch(backend, device, cap, tracing):
    from torch._dynamo.testing import CompileCounterWithBackend

    compiler = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    run = torch.compile(functools.partial(run_experts, max_tokens=cap), fullgraph=True, backend=compiler)
    for tokens in (3, 4):  # with the cap, one chunk and then two
        args = problem(tokens, 2, 2, 16, 16, device=device, bias=True)
        args["down"] = transposed(args["down"])
        args["routing"].ids[1, 0] = -1
        grad = torch.randn_like(args["x"])

        def dynamic(**given):
            for t in (given["x"], *given["routing"]):
                torch._dynamo.mark_dynamic(t, 0)
            return run(**given)

        assert_near(gradients(args, grad, run=dynamic, backend=backend), exact(args, grad))
    assert compiler.frame_count == 1


class OpCalls(TorchDispatchMode):
    """Records the arguments of moelab's ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "moelab":
            self.calls[op] = args
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("backend", "names"), [("triton", NAMES), pytest.param("dense", ["x"], marks=pytest.mark.gpu)]
)
def test_both_ops_pass_opcheck(backend, names, device, tracing):
    """No id is skipped here, since the kept rows of skipped pairs are unset."""
    args = problem(2, 2, 2, 16, 16, device=device, bias=True) | {"gate_up_bias": None}
    args["down"] = transposed(args["down"])
    with OpCalls() as mode:
        gradients(args, torch.randn_like(args["x"]), names, backend=backend)
    forward, backward = torch.ops.moelab.experts.default, torch.ops.moelab.experts_backward.default
    assert list(mode.calls) == [forward, backward]
    torch.library.opcheck(forward, mode.calls[forward])
    torch.library.opcheck(backward, tree_map_only(torch.Tensor, torch.Tensor.detach, mode.calls[backward]))


def test_the_references_op_passes_opcheck(args, tracing, monkeypatch):
    with monkeypatch.context() as patch, OpCalls() as mode:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)  # it is an op only when it is traced
        run_experts(**with_leaves(args)[0], backend="reference")
    torch.library.opcheck(torch.ops.moelab.experts.default, mode.calls[torch.ops.moelab.experts.default])


@kernels
def test_a_second_derivative_is_refused(backend, args):
    given, leaves = with_leaves(args)
    y = run_experts(**given, backend=backend)
    with pytest.raises(RuntimeError, match=r"""backend=['"]reference['"]"""):
        # The output's gradient is a constant here, which `once_differentiable` would let through in silence.
        (first,) = torch.autograd.grad(y.sum(), leaves["x"], create_graph=True)
        (first.square().sum() + leaves["down"].sum()).backward()


def test_the_reference_has_second_derivatives():
    args = problem(3, 2, 2, 3, 2, device="cpu", dtype=torch.float64)
    leaves = [args[name].requires_grad_() for name in ("x", "gate_up")]
    assert torch.autograd.gradgradcheck(
        lambda x, gate_up: run_experts(**args | {"x": x, "gate_up": gate_up}), leaves, fast_mode=True
    )
