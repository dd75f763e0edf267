"""Every public name gives the same result, on the same device, whatever torch's default device is."""

import copy
import inspect
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn

import moelab
from moelab import balancing, bench, numerics, parallel, reference, stats, testing
from moelab.report import Report
from tests.hf.models import tiny_config, transformers

ipywidgets = pytest.importorskip("ipywidgets")
Figure = pytest.importorskip("matplotlib.figure").Figure
plots, widgets = moelab.plots, moelab.widgets

# (the default device, the inputs'). A meta tensor has no data, so one that is made by mistake raises.
ARMS = [("meta", "cpu"), *(pytest.param(("cuda", own), marks=pytest.mark.gpu) for own in ("cpu", "cuda"))]


@pytest.fixture(scope="module", params=ARMS, ids="-".join)
def s(request, tmp_path_factory):
    """The inputs, made with no default device."""
    torch.manual_seed(0)
    s = types.SimpleNamespace(folder=tmp_path_factory.mktemp("files"))
    s.default, s.device = request.param
    s.layer = moelab.MoE(64, 64, 8, 2, router="deepseek_v3", shared_width=64, device=s.device)
    s.x, s.logits = torch.randn(12, 64, device=s.device), torch.randn(12, 8, device=s.device)
    s.routing, s.probs = moelab.route(s.logits, 2), s.logits.softmax(1)
    s.bits, s.row = torch.randint(2**53, (12,), device=s.device), s.x[:1].cpu()
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config("mixtral", 8), experts_implementation="eager"
    )
    s.model = model.eval().to(s.device)
    s.ids = torch.randint(1, 64, (2, 6), device=s.device)
    s.mask = (torch.arange(6) >= torch.tensor([[0], [2]])).long().to(s.device)
    s.recorded = record(s)[0]
    s.trace, s.other = moelab.example_trace(), moelab.example_trace("bf16")
    s.steps = moelab.RoutingTrace.from_counts(s.trace.counts_by_step(step_tokens=64))
    s.plan = moelab.Placement.contiguous(s.trace, ranks=4)
    s.layout = parallel.WorkspaceLayout(ranks=2, max_tokens=6, hidden=64, top_k=2, dtype=torch.float32)
    s.exchange = parallel.record_exchange(s.layer, s.x[:4].chunk(2))
    s.traffic = parallel.count_traffic(s.trace, ranks=4, hidden=64)
    s.audit = audit(s)
    return s


def record(s):
    with moelab.record(s.layer) as ours:
        s.layer(s.x)
    with moelab.record(s.model) as generated:
        s.model.generate(s.ids, attention_mask=s.mask, max_new_tokens=2, do_sample=False)
    with moelab.record(s.model) as padded:
        s.model(s.ids, attention_mask=s.mask)
    return padded.trace, generated.trace, ours.trace


def record_texts(s):
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    return moelab.record_texts(s.model, tokenizer, {"one": ["abc", "b"], "two": ["cab"]}, batch_size=2)


def replay(s):
    with moelab.replay(s.model, s.recorded):
        return s.model(s.ids, attention_mask=s.mask).logits


def train(layer, x):
    y = layer(x)
    return y, torch.autograd.grad(y.square().sum(), list(layer.parameters()))


def use_trace(s):
    trace, kind = s.trace, moelab.RoutingTrace
    made = [kind.from_ids(trace.ids.tolist(), 32), kind.from_counts(s.steps.step_counts.tolist())]
    made += [kind.from_router_logits([s.logits], 2), kind.from_pandas(trace.to_pandas(), 32)]
    parts = [trace.text(0), trace.steps(slice(1, 3), step_tokens=8), trace.select(tokens=[1, 5])]
    return made, parts, kind.concat([trace, trace]), trace.counts(), trace.margins(), repr(trace)


def load_trace(s):
    s.trace.save(s.folder / "trace.safetensors")
    s.trace.text(0).to_pandas().to_csv(s.folder / "trace.csv")
    table = moelab.load_trace(s.folder / "trace.csv", num_experts=32)
    return moelab.load_trace(s.folder / "trace.safetensors"), table


def save_report(s):
    moelab.save_report(s.trace.select(layers=[0]), s.folder / "report.html", other=s.other)
    return (s.folder / "report.html").read_bytes()


def from_pretrained(s):
    if s.default == "meta":
        pytest.skip("under this default, transformers itself reads no weights")
    s.model.save_pretrained(s.folder / "model")
    return moelab.from_pretrained(s.folder / "model", format="fp8", device_map=s.device)(s.ids).logits


def use_placement(s):
    s.plan.save(s.folder / "plan.yaml", "tensorrt-llm")
    plan = moelab.Placement.load(s.folder / "plan.yaml", ranks=4)
    return plan, plan.replicas, plan.moves_from(s.plan), plan.score(s.trace), plan.rank_loads(s.trace)


def use_quantized(s):
    packed = moelab.quantize(s.layer.down.detach(), "nvfp4")
    return packed[[1, 0]], moelab.Quantized.stack([packed[0], packed[1]]).dequantize()


def update_bias(s):
    balancing.update_bias(bias := s.logits[0].clone(), s.routing)
    return bias


def exchange(s):
    ranks = parallel.AllToAll(s.layout, 8, device=s.device)
    for batch in ranks.dispatch(s.x, s.routing, [6, 6]):
        batch.out.copy_(batch.x)
    return ranks.combine()


@mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
def shard(s):
    backend = "nccl" if s.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = parallel.data_parallel(nn.Sequential(parallel.shard(copy.deepcopy(s.layer))))
        model(s.x).square().sum().backward()
        return parallel.average_gradients(model), [p.grad for p in model.parameters()]
    finally:
        dist.destroy_process_group()


def audit(s):
    return numerics.audit(numerics.exhibit("cdf_fp32"), budget=1e5, vocab=64, device=s.device, progress=False)


CALLS = {
    "route Routing": lambda s: moelab.route(s.logits, 2, selection_bias=s.probs[0], groups=2, top_groups=1),
    "MoE Router Backend run_experts": lambda s: train(s.layer, s.x),
    "from_transformers": lambda s: moelab.MoE.from_transformers(s.model.model.layers[0].mlp)(
        s.x[:, :32].contiguous()
    ),
    "tile_schedule plot_schedule": lambda s: plots.plot_schedule(
        moelab.tile_schedule(s.routing, num_experts=8, hidden=64, width=64), ax=ax()
    ),
    "accelerate": lambda s: moelab.accelerate(copy.deepcopy(s.model))(s.ids).logits,
    "quantize": lambda s: [moelab.quantize(s.x, format) for format in moelab.quantized.formats.FORMATS],
    "Quantized": use_quantized,
    "quantize_experts": lambda s: (
        moelab.quantize_experts(copy.deepcopy(s.layer), "nvfp4")(s.x),
        moelab.quantize_experts(moelab.accelerate(copy.deepcopy(s.model)), "fp8", calibration=s.ids)(
            s.ids
        ).logits,
    ),
    "record": record,
    "record_texts": record_texts,
    "replay": replay,
    "RoutingTrace": use_trace,
    "load_trace": load_trace,
    "example_trace example_drift": lambda s: (moelab.example_trace(), moelab.example_drift()),
    "diff": lambda s: moelab.diff(s.trace, s.other),
    "plan_placement": lambda s: moelab.plan_placement(s.trace, ranks=4, slots=36),
    "Placement": use_placement,
    "sample": lambda s: (moelab.sample(s.logits, top_k=5, top_p=0.9, seed=1), moelab.sample(s.logits)),
    "sampling_probs": lambda s: (
        moelab.sampling_probs(s.logits, min_p=0.1),
        reference.sampling_probs(s.logits),
    ),
    "verify_draft": lambda s: moelab.verify_draft(s.routing.ids[:4], None, s.probs.view(4, 3, 8), seed=0),
    **{name: lambda s, name=name: getattr(stats, name)(s.trace) for name in stats.__all__},
    "switch_loss z_loss": lambda s: (balancing.switch_loss(s.logits, s.routing), balancing.z_loss(s.logits)),
    "update_bias": update_bias,
    "drop_over_capacity": lambda s: balancing.drop_over_capacity(s.routing, 8, capacity_factor=1.0),
    "simulate": lambda s: [
        parallel.simulate(s.layer, s.x.chunk(2), comm=comm).outputs
        for comm in ("one_sided", "two_sided", "allgather")
    ],
    "shard data_parallel average_gradients": shard,
    "AllToAll WorkspaceLayout": exchange,
    "record_exchange": lambda s: parallel.record_exchange(s.layer, s.x[:4].chunk(2)).y,
    "count_traffic": lambda s: parallel.count_traffic(s.trace, ranks=4, hidden=64),
    "fit_time_model": lambda s: parallel.fit_time_model().estimate(s.traffic),
    "sparse_mixer round_robin": lambda s: (
        reference.sparse_mixer(s.logits, 2),
        reference.round_robin(s.logits, 2),
    ),
    "sum_experts activate ExpertWeights": lambda s: reference.sum_experts(
        s.x, s.routing, s.layer.expert_weights
    ),
    "inverse_cdf": lambda s: reference.inverse_cdf(s.probs, s.bits),
    "check_experts experts_cases": lambda s: testing.check_experts(
        "reference", device=s.device, hidden=32, width=32, max_tokens=40, skip="*many experts"
    ),
    "check_routing routing_cases": lambda s: testing.check_routing(moelab.route, device=s.device),
    "audit exhibit EXHIBITS": audit,
    "sampled_probs": lambda s: [
        numerics.sampled_probs(name, s.logits[0]) for name in ("moelab", "gumbel_fp32")
    ],
    "tail_ratio plot_tail_ratios": lambda s: plots.plot_tail_ratios(
        [4, 8], {"fp16": numerics.tail_ratio("cdf_fp16", [4, 8], vocab=64)}, ax=ax()
    ),
    "reply_cost plot_reply_cost": lambda s: plots.plot_reply_cost(
        [numerics.reply_cost("cdf_fp16", s.logits)], ax=ax()
    ),
    "example_logits example_weights": lambda s: (
        numerics.example_logits().logits,
        numerics.example_weights(),
    ),
    "explore": lambda s: moelab.explore(s.trace)._repr_mimebundle_()[0]["text/html"],
    "save_report": save_report,
    "panels": lambda s: plots.panels(1)[0],
    "token_errors": lambda s: repr(numerics.token_errors("cdf_fp16", s.logits[0])),
    "plot_noise": lambda s: plots.plot_noise(["gumbel_bf16"], ax=ax()),
    "compare_strategies": lambda s: parallel.compare_strategies(s.trace, ranks=4, hidden=64, tokens=2),
    "importance": lambda s: (scores := moelab.importance(s.model, s.ids), scores.lowest(2)),
    "intervene compare": lambda s: moelab.compare(
        s.model, moelab.intervene(s.model, ban=[(0, 1)], bias={(1, 1): 1}, scale={(1, 2): 0}), s.ids
    ),
    "prune": lambda s: moelab.prune(copy.deepcopy(s.model), [(0, 1), (1, 2)]),
    "example_importance plot_ablations": lambda s: (
        repr(study := moelab.example_importance()),
        plots.plot_ablations(study.scores, study.ablations, ax=ax()),
    ),
    "skewed_ids": lambda s: bench.skewed_ids(8, num_experts=4, top_k=2, skew=1),
    "tile_cost": lambda s: repr(
        bench.tile_cost(
            moelab.tile_schedule(s.routing, num_experts=8, hidden=64, width=32), hidden=64, width=32
        )
    ),
    "from_pretrained": from_pretrained,
    "color_text": lambda s: widgets.color_text(s.trace, 0).data,
    "explore_routers": lambda s: widgets.explore_routers(s.trace),
    "explore_tiles": lambda s: widgets.explore_tiles(s.trace),
    "explore_placement": lambda s: widgets.explore_placement(s.trace),
    "explore_training": lambda s: widgets.explore_training({"run": s.steps}),
    "explore_formats": lambda s: widgets.explore_formats(s.row),
    "explore_workspace": lambda s: widgets.explore_workspace()._repr_mimebundle_()["image/png"],
    "explore_exchange": lambda s: widgets.explore_exchange(s.exchange),
    "explore_traffic": lambda s: widgets.explore_traffic(s.trace, hidden=64),
    "explore_sampling": lambda s: widgets.explore_sampling(s.logits),
    "explore_speculation": lambda s: widgets.explore_speculation(s.logits),
    "explore_tail": lambda s: widgets.explore_tail(),
}
PLOTTED = {
    "plot_routing": lambda s: (s.routing, 8),
    "plot_router_loads": lambda s: ({"one": s.routing}, 8),
    "plot_quantized_errors": lambda s: (s.row, [moelab.quantize(s.row, "nvfp4")]),
    "plot_load": lambda s: (s.trace,),
    "plot_path": lambda s: (s.trace, 3),
    "plot_margins": lambda s: (s.trace, 3),
    "plot_stats": lambda s: (stats.balance(s.trace),),
    "plot_repetition": lambda s: (stats.repetition(s.trace),),
    "plot_diff": lambda s: (moelab.diff(s.trace, s.other),),
    "plot_flip_margins": lambda s: (moelab.diff(s.trace, s.other), s.trace),
    "plot_placement": lambda s: (s.plan, s.trace, 0),
    "plot_placement_scores": lambda s: ({"plain": s.plan}, s.trace),
    "plot_training": lambda s: ({"run": s.steps},),
    "plot_load_by_step": lambda s: (s.steps, 0),
    "plot_speedups load_results": lambda s: (bench.load_results(),),
    "plot_roofline": lambda s: (bench.load_results(),),
    "plot_dense_vs_grouped": lambda s: (bench.load_results(),),
    "plot_sampling_times": lambda s: (bench.load_results(suite="sampling"),),
    "plot_quantized": lambda s: (s.row, moelab.quantize(s.row, "nvfp4")),
    "plot_quantized_runs example_quantized_runs": lambda s: (numerics.example_quantized_runs(),),
    "plot_workspace": lambda s: (s.layout,),
    "plot_exchange": lambda s: (s.exchange,),
    "plot_traffic": lambda s: (s.traffic,),
    "plot_traffic_costs": lambda s: ([s.traffic],),
    "plot_time_model": lambda s: (parallel.fit_time_model(),),
    "plot_next_token": lambda s: (s.logits[0],),
    "plot_speculation": lambda s: (s.probs[0], s.probs[1]),
    "plot_audit": lambda s: (s.audit,),
}
for names, arguments in PLOTTED.items():
    plot = getattr(plots, names.split()[0])
    CALLS[names] = lambda s, plot=plot, arguments=arguments: plot(*arguments(s), ax=ax())


def ax():
    return Figure(dpi=30).add_subplot()


def move_a_control(panel):
    """The picture before and after."""
    before = bytes(panel.image.value)
    control = next(c for c in panel.children[0].children if isinstance(c, ipywidgets.ValueWidget))
    if hasattr(control, "options"):
        control.index = int(not control.index)
    else:
        control.value += control.step
    return before, bytes(panel.image.value)


def plain(result):
    """A result as nested lists of tensors and plain values. It uses the result, as its reader would."""
    if isinstance(result, Tensor | str | bytes | int | float | None):
        return result
    if isinstance(result, list | tuple | dict):
        return list(map(plain, result.values() if isinstance(result, dict) else result))
    if isinstance(result, nn.Module):
        return plain(result.state_dict())
    if isinstance(result, ipywidgets.Widget):
        return plain(move_a_control(result))
    if hasattr(result, "figure"):
        canvas = pytest.importorskip("matplotlib.backends.backend_agg").FigureCanvasAgg(result.figure)
        return canvas.print_to_buffer()[0]
    if isinstance(result, Report):
        return result.verdicts
    properties = inspect.getmembers(type(result), lambda member: isinstance(member, property))
    names = [*vars(result), *(name for name, _ in properties)]
    return [repr(result), *(plain(getattr(result, name)) for name in names if not name.startswith("_"))]


def assert_same(got, expected):
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, Tensor | float):
        torch.testing.assert_close(got, expected, equal_nan=True)
    else:
        assert got == expected


@pytest.mark.parametrize("names", CALLS)
def test_a_default_device_changes_no_result(s, names):
    torch.set_default_device(s.default)  # first, so that no cache is warm
    try:
        got = plain(CALLS[names](s))
        assert torch.empty(0).device.type == s.default
    finally:
        torch.set_default_device(None)
    torch.manual_seed(0)
    assert_same(got, plain(CALLS[names](s)))


def test_every_public_name_is_called():
    modules = [
        moelab,
        stats,
        balancing,
        parallel,
        reference,
        *(getattr(moelab, name) for name in moelab._LAZY),
    ]
    public = {
        name for module in modules for name in module.__all__ if not inspect.ismodule(getattr(module, name))
    }
    missing = public.difference(*map(str.split, CALLS))
    assert not missing


def test_modules_follow_the_default_and_so_does_a_user_s_function(s):
    seen = set()

    def sampler(logits):
        seen.add(torch.empty(0).device.type)
        return logits.argmax(1)

    with torch.device(s.default):
        modules = nn.Sequential(
            moelab.MoE(8, 8, 4, 2, router="gpt_oss"), moelab.Router(8, 4, 2, preset="glm4_moe")
        )
        numerics.audit(sampler, budget=1e5, vocab=64, progress=False)
        testing.check_routing(lambda z, k: (sampler(z), moelab.route(z, k))[1], only="plain")
    assert {t.device.type for t in modules.state_dict().values()} == seen == {s.default}


def test_no_module_makes_a_tensor_on_the_default_device_as_it_loads():
    program = """
import gc, importlib, pkgutil, torch
torch.set_default_device("meta")
import moelab
for module in pkgutil.walk_packages(moelab.__path__, "moelab."):
    if not module.name.startswith("moelab.kernels") or moelab.checks.HAS_TRITON:
        importlib.import_module(module.name)
assert not [t for t in gc.get_objects() if type(t) is torch.Tensor and t.is_meta]
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)
