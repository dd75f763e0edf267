"""What a user can do with no extra and no Triton. test_wheel.py runs this in such an environment."""

import importlib
import importlib.util
import pkgutil
import sys

import torch

import moelab
from moelab import balancing, bench, numerics, parallel, stats
from moelab.bench.__main__ import main as run_bench

assert moelab.__file__.startswith(sys.prefix)
for name in ("triton", "transformers", "matplotlib", "ipywidgets", "IPython", "pytest"):
    assert importlib.util.find_spec(name) is None, name
for module in pkgutil.walk_packages(moelab.__path__, "moelab."):
    subclasses_transformers = module.name == "moelab.hf.quantizer"  # from_pretrained imports it
    if module.name.split(".")[1] not in ("kernels", "plots", "widgets") and not subclasses_transformers:
        importlib.import_module(module.name)

torch.manual_seed(0)
layer, x = moelab.MoE(32, 32, 8, 2, router="deepseek_v3"), torch.randn(12, 32)
with moelab.record(layer) as recording:
    y = layer(x)
assert recording.trace.counts().sum() == 12 * 2
with moelab.replay(layer, recording.trace):
    torch.testing.assert_close(layer(x), y)
routing = layer.router(x)
(y.sum() + balancing.switch_loss(layer.router.logits(x), routing)).backward()
assert layer.down.grad.any() and layer.router.weight.grad.any()
assert len(moelab.tile_schedule(routing, num_experts=8, hidden=32, width=32).order) == 12 * 2
with torch.no_grad():
    torch.testing.assert_close(torch.cat(parallel.simulate(layer, list(x.chunk(2))).outputs), y)
    parallel.record_exchange(layer, list(x.chunk(3)))
    assert 0 < (moelab.quantize_experts(layer, "fp8")(x) - y).norm() < 0.2 * y.norm()

trace = moelab.example_trace()
trace.save("mine.safetensors")
assert moelab.load_trace("mine.safetensors").counts().equal(trace.counts())
moelab.save_report(trace.select(layers=[0]), "routing.html")
assert str(moelab.example_importance())
assert len(stats.entropy(trace).to_pandas()) == len(trace.layers)
for name in stats.__all__:
    assert str(getattr(stats, name)(trace))
assert str(moelab.diff(trace, moelab.example_trace("bf16"))) and moelab.example_drift().kl.any()
assert str(parallel.count_traffic(trace, ranks=4, hidden=1024)) and str(parallel.fit_time_model())
moelab.plan_placement(recording.trace, ranks=2).save("placement.yaml", "tensorrt-llm")

logits = numerics.example_logits().logits
greedy = moelab.sample(logits, top_k=1, seed=0)
assert greedy.equal(logits.argmax(1))
probs = moelab.sampling_probs(logits, top_p=0.9)
moelab.verify_draft(greedy[:, None], probs[:, None], torch.stack([probs, probs], dim=1), seed=0)
assert str(numerics.audit(moelab.sample, budget=1e5, vocab=256, progress=False))
assert str(numerics.example_weights()) and str(numerics.example_quantized_runs())

assert not moelab.testing.check_experts("reference", only=["plain", "gradients"]).failed
assert not moelab.testing.check_routing(moelab.route, only=["plain"]).failed

assert "H100" in bench.load_results()["device"]
assert run_bench(["--show"]) == 0


def refusal(call):
    try:
        call()
    except (ImportError, ValueError) as error:
        return str(error)
    raise AssertionError("it ran without the package that it needs")


for call in (
    lambda: moelab.plots,
    lambda: moelab.widgets,
    lambda: moelab.explore(trace),
):
    assert "'notebooks' extra: pip install jupyterlab matplotlib" in refusal(call)
for call in (lambda: moelab.accelerate(layer), lambda: moelab.from_pretrained("folder")):
    assert "'transformers' extra: pip install \"transformers>=" in refusal(call)
for call in (
    lambda: moelab.route(x, 2, backend="triton"),
    lambda: moelab.sample(logits, backend="triton"),
    lambda: moelab.run_experts(x, routing, layer.gate_up, layer.down, backend="dense"),
):
    assert "Triton is not installed" in refusal(call)
