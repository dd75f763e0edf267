"""The explorer's views of `moelab.stats`, each for one layer: sentences, and the numbers of its charts."""

from typing import Any

from torch import Tensor

from moelab.explorer.packing import rounded
from moelab.traces import RoutingTrace, stats
from moelab.traces.display import printable, relative_load
from moelab.traces.stats.steps import ENGINES

VIEWS = {  # and the controls that each uses
    "tokens": ("text", "layer", "expert"),
    "balance": ("text", "layer", "ranks"),
    "entropy": ("text", "layer"),
    "co-activation": ("text", "layer"),
    "specialisation": ("layer",),
    "drops": ("text", "layer", "capacity"),
}
_MOST_STEPS, _MOST_LABELS = 128, 20  # in a picture
_MEASURES = (
    "vLLM's balancedness",
    "SGLang's balancedness",
    "TensorRT-LLM's imbalance ratio",
    "Megatron's imbalance factor",
)
View = tuple[list[str], list[dict[str, Any]]]


def view(
    name: str,
    part: RoutingTrace,
    totals: RoutingTrace,
    ranks: int | None,
    capacity: float,
    step_tokens: int | None,
) -> dict[str, Any]:
    """`part` is the one layer, and `totals` has the counts of them all."""
    (layer,) = part.layers
    if not totals.counts()[totals.layers.index(layer)].any():
        raise ValueError(f"layer {layer} routed no tokens")
    lines, charts = {
        "balance": lambda: _balance(part, ranks, step_tokens),
        "entropy": lambda: _entropy(totals, layer),
        "co-activation": lambda: _coactivation(part),
        "specialisation": lambda: _specialization(part),
        "drops": lambda: _drops(part, capacity, step_tokens),
    }[name]()
    return {"lines": lines, "charts": charts}


def _balance(part: RoutingTrace, ranks: int | None, step_tokens: int | None) -> View:
    balance = stats.balance(part, ranks=ranks, step_tokens=step_tokens)
    shown, note = _sample(part, balance.steps, step_tokens)
    load = stats.load(part.steps(shown, step_tokens=step_tokens), ranks=ranks).counts[:, 0]
    values = [f"{who} {getattr(balance, name):.3f}" for who, name in zip(_MEASURES, ENGINES, strict=True)]
    over = "experts" if ranks is None else f"{ranks} ranks of consecutive experts"
    lines = [
        f"Layer {part.layers[0]}, over {over}. {note}",
        f"{values[0]} and {values[1]} (mean / max; they differ only in how they join layers).",
        f"{values[2]} ((max - mean) / mean). {values[3]} (max / mean).",
    ]
    steps = balance.steps[shown].tolist()
    return lines, [
        _heat("Load over an even share", "step", steps, balance.unit, relative_load(load), "ratio"),
        _bars(
            f"The busiest {balance.unit} over the mean", "step", steps, (balance.max / balance.mean)[shown, 0]
        ),
    ]


def _drops(part: RoutingTrace, capacity: float, step_tokens: int | None) -> View:
    drops = stats.drops(part, capacity, step_tokens=step_tokens)
    shown, note = _sample(part, drops.steps, step_tokens)
    line = (
        f"Layer {part.layers[0]}. If an expert took at most {capacity:g} times an even share of each step, "
        f"{int(drops.dropped.sum()):,} of {int(drops.pairs.sum()):,} (token, expert) pairs would be "
        f"dropped: {drops.share:.1%}."
    )
    shares = 100 * (drops.dropped / drops.pairs)[shown, 0]
    return [line, note], [_bars("Pairs dropped, in %", "step", drops.steps[shown].tolist(), shares)]


def _sample(part: RoutingTrace, steps: Tensor, step_tokens: int | None) -> tuple[slice, str]:
    """The steps to draw, and what the steps are."""
    note = f"Steps: the trace's own {len(steps):,}."
    if part.ids is not None and (part.step_ids is None or step_tokens is not None):
        size = step_tokens or f"about {len(part.ids) // len(steps):,}"
        note = f"The tokens are cut into {len(steps):,} steps of {size}; step_tokens= sets the size."
    if (every := -(-len(steps) // _MOST_STEPS)) > 1:
        note += f" The figures count them all, and the picture shows one in {every}."
    return slice(None, None, every), note


def _entropy(totals: RoutingTrace, layer: int) -> View:
    entropy, dead, index = stats.entropy(totals), stats.dead_experts(totals).dead, totals.layers.index(layer)
    names = dead[index].nonzero()[:, 0].tolist()
    listed = ", ".join(map(str, names[:20])) + (f" and {len(names) - 20} more" if names[20:] else "")
    line = (
        f"Layer {layer} has {entropy.bits[index]:.2f} bits, as if {entropy.effective_experts[index]:.1f} of "
        f"its {totals.num_experts} experts shared the load evenly. "
        f"Experts with no tokens: {listed or 'none'}."
    )
    return [line], [
        _bars("Effective experts", "layer", totals.layers, entropy.effective_experts),
        _bars("Experts with no tokens", "layer", totals.layers, dead.sum(1)),
    ]


def _coactivation(part: RoutingTrace) -> View:
    result, layer = stats.coactivation(part), part.layers[0]
    if not len((best := result._summary())["layer"]):
        raise ValueError(f"layer {layer} has no pair of experts to compare")
    line = (
        f"Layer {layer}. The closest pair is experts {best['expert'][0]} and {best['other'][0]}: they share "
        f"{best['tokens'][0]:,} tokens, a correlation of {best['correlation'][0]:.2f}. Pairs above 0 serve "
        "the same tokens, and those below it different ones."
    )
    values = result.correlation[0].fill_diagonal_(float("nan")).round(decimals=2)
    return [line], [
        _heat("Correlation of visits", "expert", range(part.num_experts), "expert", values, "signed")
    ]


def _specialization(part: RoutingTrace) -> View:
    result = stats.specialization(part)
    if len(result.labels) < 2:
        raise ValueError("the texts do not have two labels. Pass your own to moelab.stats.specialization")
    counts, lift = result.counts[0], result.lift[0]
    excess = counts - counts.sum(1, keepdim=True).double() * counts.sum(0) / counts.sum()
    label, expert = divmod(int(excess.where(counts > 0, -1).argmax()), counts.shape[1])
    names = [printable(str(name)) for name in result.labels]
    lines = [
        f"Layer {part.layers[0]}. An expert tells {result.bits[0]:.3f} bits about the label. The largest "
        f"surplus is expert {expert} on “{names[label]}”, with a lift of {lift[label, expert]:.2f}.",
        "Lift is an expert's share of a label's load, over its share of all load.",
    ]
    rows = counts.sum(1).topk(min(_MOST_LABELS, len(names))).indices.sort().values.tolist()
    title = "Lift" if len(rows) == len(names) else f"Lift for the {len(rows)} commonest labels"
    return lines, [_heat(title, "label", [names[row] for row in rows], "expert", lift[rows], "ratio")]


def _heat(title: str, row: str, names: Any, column: str, values: Tensor, scale: str) -> dict[str, Any]:
    return dict(title=title, row=row, names=list(names), column=column, values=rounded(values), scale=scale)


def _bars(title: str, column: str, names: Any, values: Tensor) -> dict[str, Any]:
    return dict(title=title, column=column, names=list(names), values=rounded(values))
