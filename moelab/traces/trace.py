"""`RoutingTrace`: which experts each token visited in each MoE layer."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_int
from moelab.host import on_host
from moelab.traces.counting import count_by_group, cut_into_steps
from moelab.traces.fields import (
    MAX_EXPERTS,
    MAX_STEP_COUNTS,
    as_counts,
    as_tensor,
    check_token_axis,
    chunks,
    compact,
    layer_numbers,
    strings,
    token_fields,
)
from moelab.traces.format import PER_LAYER, write
from moelab.traces.frames import from_frame, to_frame
from moelab.traces.integers import Integer, as_int
from moelab.traces.joining import join, take_tokens
from moelab.traces.router_logits import read_router_logits
from moelab.traces.table import plural


@on_host
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RoutingTrace:
    """The routing of T tokens through L MoE layers. Its tensors are on the CPU.

    Get one from `record`, `load_trace` or one of the `from_` methods. What was not recorded is None.

    Attributes:
        num_experts: E.
        layers: the model's own number for each MoE layer. Dense layers are not in the trace.
        ids: [T,L,K] int16, with -1 for "no expert". None if the trace holds only counts.
        weights: [T,L,K] fp32, the routing weight of each id.
        logits: [T,L,E] fp32, the router's output before any score function or selection bias.
        score_margins: [T,L] fp32, for a router with a selection bias or groups; see `margins`.
        tokens: each token's text. A character split over tokens belongs to the last of them.
        token_ids: [T] int64, each token's number in the vocabulary.
        text_ids: [T] int64, which text each token is from, as an index into `labels`.
        labels: each text's name.
        step_ids: [T] int64, the forward pass that each token was in, where an engine recorded that.
        decode: [T] bool, True for the tokens that `generate` fed one at a time.
        step_counts: [steps,L,E] int64, held in place of `ids` by a trace made from counts.
    """

    num_experts: int
    layers: tuple[int, ...]
    ids: Tensor | None = None
    weights: Tensor | None = None
    logits: Tensor | None = None
    score_margins: Tensor | None = None
    tokens: tuple[str, ...] | None = None
    token_ids: Tensor | None = None
    text_ids: Tensor | None = None
    labels: tuple[str, ...] = ()
    step_ids: Tensor | None = None
    decode: Tensor | None = None
    step_counts: Tensor | None = None

    @classmethod
    def from_ids(
        cls,
        ids: Any,
        num_experts: Integer,
        *,
        no_expert: Integer | None = None,
        layers: Sequence[int] | None = None,
        weights: Any = None,
        logits: Any = None,
        score_margins: Any = None,
        tokens: Sequence[str] | None = None,
        token_ids: Any = None,
        text_ids: Any = None,
        labels: Sequence[str] | None = None,
        step_ids: Any = None,
        decode: Any = None,
    ) -> "RoutingTrace":
        """A trace of `ids` [T,L,K], in which -1 means "no expert", and so does `no_expert` if given.

        Each array may be a tensor, a NumPy array or nested lists, and is copied. `layers` defaults to
        0..L-1, for up to 128 layers, and `labels` to "text 0", "text 1" and so on.
        """
        num_experts = as_int("num_experts", num_experts, 1, MAX_EXPERTS)
        ids = as_tensor("ids", ids, ("T", "L", "K"))
        if layers is None:
            check_token_axis(ids.shape, "pass layers= if the first, and swap the two axes if the second")
        fields = token_fields(
            compact(ids, num_experts, no_expert),
            num_experts,
            layers=layers,
            weights=weights,
            logits=logits,
            score_margins=score_margins,
            tokens=tokens,
            token_ids=token_ids,
            text_ids=text_ids,
            labels=labels,
            step_ids=step_ids,
            decode=decode,
        )
        return cls(**fields)

    @classmethod
    def from_router_logits(
        cls,
        router_logits: Sequence[Any],
        top_k: Integer,
        *,
        attention_mask: Any = None,
        layers: Sequence[int] | None = None,
    ) -> "RoutingTrace":
        """The plain top-k of transformers' `router_logits`: [batch*seq,E] for each layer, or None if dense.

        `attention_mask` [batch,seq] leaves out padding and makes each row a text. A router with a selection
        bias or groups takes other routes than these, so `record` such a model.
        """
        return cls(**read_router_logits(router_logits, top_k, attention_mask, layers))

    @classmethod
    def from_counts(cls, counts: Any, *, layers: Sequence[int] | None = None) -> "RoutingTrace":
        """A trace that knows only how many tokens each expert got: `counts` is [steps,L,E], whole numbers."""
        counts = as_counts("counts", counts, ("steps", "L", "E"))
        check_int("E, the last size of counts,", counts.shape[2], 1, MAX_EXPERTS)
        numbers = layer_numbers(layers, counts.shape[1])
        return cls(num_experts=counts.shape[2], layers=numbers, step_counts=counts)

    @classmethod
    def from_pandas(cls, frame: Any, num_experts: Integer) -> "RoutingTrace":
        """A trace of a table with the columns token, layer and expert, such as `to_pandas` makes.

        `expert` may hold lists. Rows may be in any order; one that is missing or repeated is an error.
        """
        fields, notes = from_frame(frame)
        for note in notes:
            warnings.warn(note, stacklevel=3)
        return cls.from_ids(num_experts=num_experts, **fields)

    @classmethod
    def concat(cls, traces: Iterable["RoutingTrace"]) -> "RoutingTrace":
        """Traces of the same layers, experts and top-k, one after another. Texts and steps stay apart.

        A field that only some of them have is left out, with a warning.
        """
        if not isinstance(traces, Iterable):
            raise TypeError(f"traces must be a list of traces, got {traces!r:.80}")
        fields, note = join([check_trace(trace, "each of traces") for trace in traces])
        if note:
            warnings.warn(note, stacklevel=3)
        return cls(**fields)

    @property
    def top_k(self) -> int | None:
        """K, or None for a trace of counts."""
        return None if self.ids is None else self.ids.shape[2]

    def select(self, *, tokens: Any = None, layers: Iterable[Integer] | None = None) -> "RoutingTrace":
        """Some `tokens`, by a mask, a slice or indices, in some `layers`, by the model's own numbers.

        Texts keep their numbers and labels. As with a slice of a tensor, the two traces may share memory.
        """
        if tokens is None and layers is None:  # or select(tokens=trace.decode) might keep every token
            raise ValueError(
                "select needs tokens or layers, got None. Only a trace of generate has `decode`."
            )
        trace = self if tokens is None else replace(self, **take_tokens(self, tokens))
        if layers is None:
            return trace
        if not isinstance(layers, Iterable):
            raise TypeError(f"layers must be a list of the model's layer numbers, got {layers!r:.80}")
        places = [layer_index(self.layers, layer) for layer in layers]
        numbers = layer_numbers([self.layers[place] for place in places], len(places))
        run = range(places[0], places[-1] + 1)
        at = slice(run.start, run.stop) if places == list(run) else places  # a slice is not copied
        held = (name for name in (*PER_LAYER, "step_counts") if getattr(trace, name) is not None)
        return replace(trace, layers=numbers, **{name: getattr(trace, name)[:, at] for name in held})

    def counts(self) -> Tensor:
        """[L,E] int64: how many times each expert was chosen."""
        if self.step_counts is not None:
            return self.step_counts.sum(dim=0)
        assert self.ids is not None
        return count_by_group(self, torch.zeros(len(self.ids), dtype=torch.int64), 1)[0].contiguous()

    def counts_by_step(self, *, step_tokens: Integer | None = None) -> Tensor:
        """[steps,L,E] int64. For `step_tokens`, see `steps`."""
        numbers, step = cut_into_steps(self, step_tokens)
        if self.step_counts is not None:
            return self.step_counts
        number, depth, bins = len(numbers), len(self.layers), self.num_experts + 1
        if number * depth * bins > MAX_STEP_COUNTS:
            raise ValueError(
                f"{number:,} steps of {depth} layers and {self.num_experts} experts are over the limit of "
                f"{MAX_STEP_COUNTS:,} counts: take fewer with trace.steps(...), or pass a larger step_tokens"
            )
        return count_by_group(self, step, number)

    def steps(self, which: slice, *, step_tokens: Integer | None = None) -> "RoutingTrace":
        """Some of the trace's steps, such as `slice(0, None, 2)` for the even ones.

        `step_tokens` first cuts the tokens into new steps of that size; the rest join the last. Without it
        a trace keeps its own steps. One that has none is cut by 32, or into about 512 steps if it is longer.
        """
        if not isinstance(which, slice) or (which.step or 1) < 0:
            raise TypeError(f"which must be a forward slice, such as slice(0, None, 2), got {which!r:.80}")
        numbers, step = cut_into_steps(self, step_tokens)
        if self.step_counts is not None:
            return replace(self, step_counts=self.step_counts[which])
        step_ids = numbers[step]
        return replace(self, step_ids=step_ids).select(tokens=torch.isin(step_ids, numbers[which]))

    @property
    def has_margins(self) -> bool:
        return self.score_margins is not None or self.logits is not None

    def margins(self) -> Tensor:
        """[T,L] fp32, how close each token came to another route: lowest chosen minus highest not chosen.

        These are `score_margins` if the trace has them, in the scores that the router chose by. Otherwise
        they are in logits, and negative where a selection bias or groups passed over a higher logit, which
        is no measure of how close the choice was. NaN where no expert, or all, were chosen.
        """
        if self.score_margins is not None:
            return self.score_margins.clone()
        if self.ids is None or self.logits is None:
            raise ValueError(f"margins need the router's logits, which this trace lacks: {self!r}")
        margins = torch.empty(self.ids.shape[:2], dtype=torch.float32)
        for rows in chunks(self.logits.shape):
            logits = self.logits[rows]
            chosen = torch.zeros(*logits.shape[:2], self.num_experts + 1, dtype=torch.bool)
            chosen = chosen.scatter_(2, self.ids[rows].long() + 1, True)[..., 1:]
            gap = logits.where(chosen, math.inf).amin(2) - logits.where(~chosen, -math.inf).amax(2)
            margins[rows] = gap.where(chosen.any(2) & ~chosen.all(2), math.nan)
        return margins

    def text(self, which: Integer | str) -> "RoutingTrace":
        """The part of the trace that is one text, by its index, or all the texts with one label."""
        if self.text_ids is None:
            raise ValueError(f"this trace holds only counts, so it has no texts: {self!r}")
        if isinstance(which, str):
            wanted = [index for index, label in enumerate(self.labels) if label == which]
            if not wanted:
                raise ValueError(f"which must be one of the labels {self.labels[:20]}, got {which!r}")
        else:
            wanted = [as_int("which", which, 0, len(self.labels) - 1)]
        rows = torch.isin(self.text_ids, torch.tensor(wanted)).nonzero()[:, 0]
        return replace(
            self.select(tokens=rows),
            text_ids=torch.searchsorted(torch.tensor(wanted), self.text_ids[rows]),
            labels=tuple(self.labels[index] for index in wanted),
        )

    def with_labels(self, labels: Sequence[str]) -> "RoutingTrace":
        """The same trace with its texts renamed. Several texts may share a label."""
        labels = strings("labels", labels)
        if len(labels) != len(self.labels):
            raise ValueError(f"labels must name each of {len(self.labels)} texts, got {len(labels)} names")
        return replace(self, labels=labels)

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each choice: token, layer, choice, expert, and what else it has.

        `from_pandas` and `load_trace` give the trace back, but for `logits`: only chosen experts have a row.
        """
        return to_frame(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file for `load_trace`. A failed save leaves an earlier file as it was."""
        write(path, vars(self))

    def __repr__(self) -> str:
        layers = plural(len(self.layers), "layer")
        if self.ids is None:
            assert self.step_counts is not None
            steps = plural(len(self.step_counts), "step")
            return f"RoutingTrace(counts only: {steps}, {layers}, {plural(self.num_experts, 'expert')})"
        names = ("weights", "logits", "score_margins", "tokens")
        extras = [name for name in names if getattr(self, name) is not None]
        return (
            f"RoutingTrace({plural(len(self.ids), 'token')} in {plural(len(self.labels), 'text')}, {layers}, "
            f"top-{self.ids.shape[2]} of {plural(self.num_experts, 'expert')}"
            f"{'; with ' + ', '.join(extras) if extras else ''})"
        )


def check_trace(trace: Any, name: str = "trace") -> RoutingTrace:
    if not isinstance(trace, RoutingTrace):
        raise TypeError(f"{name} must be a RoutingTrace, as load_trace returns, got {type(trace).__name__}")
    return trace


def ids_of(trace: Any, name: str = "trace") -> Tensor:
    ids = check_trace(trace, name).ids
    if ids is None or not len(ids):
        counts = ", not only counts" * (ids is None)
        raise ValueError(f"{name} must hold the ids of at least one token{counts}, got {trace!r}")
    return ids


def layer_index(layers: tuple[int, ...], layer: Integer) -> int:
    if (number := as_int("layer", layer, 0)) not in layers:
        raise ValueError(f"layer must be one of the trace's layers {layers!r:.200}, got {number}")
    return layers.index(number)
