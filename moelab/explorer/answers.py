"""What the explorer's page can ask about a trace. A question is a method's name and its arguments.

A `text` here is -1 for the whole trace, a text's index, or -2 - n for all texts with the n-th distinct label.
"""

import functools
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moelab.explorer.cards import Cards
from moelab.explorer.packing import rounded
from moelab.explorer.views import VIEWS, view
from moelab.host import on_host
from moelab.traces import RoutingTrace, diff
from moelab.traces.counting import cut_into_steps
from moelab.traces.display import PAGE, expert_colors, printable, relative_load, top_experts
from moelab.traces.fields import number_labels
from moelab.traces.files import TraceOrPath, open_trace

SCORES = ("fisher", "reap", "max_output")  # of an `importance`
_LISTED = 200  # the most texts, and the most labels, in the menu
_SEARCHED = 2_000_000  # tokens
_SAMPLE = 4096  # tokens searched for a choice that the logits do not explain


@on_host
class Answers:
    def __init__(
        self,
        trace_or_path: TraceOrPath,
        *,
        other: TraceOrPath | None = None,
        importance: Any = None,
        step_tokens: int | None = None,
    ) -> None:
        trace = open_trace(trace_or_path)
        self.other = self.diff = None
        if other is not None:
            second = open_trace(other, "other")
            self.diff = diff(trace, second)
            trace, self.other = (each.select(layers=self.diff.layers) for each in (trace, second))
        if step_tokens is not None:
            cut_into_steps(trace, step_tokens)  # which checks it
        self.trace, self.step_tokens = trace, step_tokens
        self.scores = {} if importance is None else _scores(importance, trace)
        self.labels, self._label_of_text = number_labels(trace.labels)
        self.rows = functools.lru_cache(4)(self._find_rows)
        self._counts = functools.lru_cache(16)(self._count)
        self.cards = Cards(trace)

    def answer(self, name: str, *arguments: Any) -> dict[str, Any]:
        try:
            if name not in ("load", "page", "words", "cards", "view"):
                raise ValueError(f"there is no question {name!r}")
            return getattr(self, name)(*arguments)
        except ValueError as error:  # the trace holds too little for this, or too much
            return {"missing": f"Nothing to show: {error}"}

    def start(self) -> dict[str, Any]:
        """The first selection. With two traces it is where they first differ."""
        layers, token = self.trace.layers, 0
        layer = layers[len(layers) // 2]
        if self.diff is not None and self.diff.share.any():
            column = int(self.diff.share.nonzero()[0])
            layer, token = layers[column], int(self.diff.differs[:, column].nonzero()[0])
        return dict(view="tokens", text=-1, layer=layer, expert=-1, token=token, ranks=0, capacity=1.25)

    def about(self) -> dict[str, Any]:
        """What the page needs before its first question."""
        trace, experts = self.trace, self.trace.num_experts
        sample = trace.select(tokens=slice(_SAMPLE)) if trace.has_margins else None
        about = {
            "title": repr(trace).removeprefix("RoutingTrace(").removesuffix(")").partition(";")[0],
            "layers": trace.layers,
            "experts": experts,
            "colors": expert_colors(experts),
            "page": PAGE,
            "hasIds": trace.ids is not None,
            "hasWords": trace.tokens is not None,
            "unit": "logit" if trace.score_margins is None else "score",
            "overridden": sample is not None and bool((sample.margins() < 0).any()),
            "textCount": len(trace.labels),
            "texts": [(text, self._name(text)) for text in self.texts()],
            "views": VIEWS,
            "ranks": [0, *(n for n in range(2, experts) if experts % n == 0)],
            "capacities": [1, 1.1, 1.25, 1.5, 2, 3, 4],
            "scores": {
                name: {
                    "values": rounded(values),
                    "relative": rounded(values / values.nanmean()),
                    "rank": _rank(values),
                }
                for name, values in self.scores.items()
            },
            "notes": [],
        }
        if self.diff is not None:
            table, flipped = self.diff.to_dict(), int((self.diff.first_layer >= 0).sum())
            about["diff"] = {"tokens": flipped, "share": table["share"], "first": table["first_flips"]}
        return about

    def texts(self) -> list[int]:
        """Those that the menu lists: each text, and each label that several share."""
        count, sizes = len(self.trace.labels), Counter(self.trace.labels)
        shared = [-2 - place for place, label in enumerate(self.labels) if 1 < sizes[label] < count]
        return [-1, *shared[:_LISTED], *range(count if 1 < count <= _LISTED else 0)]

    def load(self, text: int) -> dict[str, Any]:
        counts = self._counts(text)
        load = relative_load(counts)
        busiest = load.nan_to_num().flatten().topk(min(8, load.numel())).indices.tolist()
        return {
            "name": self._name(text),
            "tokens": len(self.rows(text)),
            "counts": counts.tolist(),
            "load": rounded(load),
            "share": rounded(load / counts.shape[1]),
            "rank": _rank(counts),
            "busiest": [divmod(cell, counts.shape[1]) for cell in busiest],
            "idle": int((counts == 0).sum()),
        }

    def page(self, text: int, number: int) -> dict[str, Any]:
        """A page of the text's tokens in every layer, so that the browser can answer by itself within it."""
        rows, start = self.rows(text), number * PAGE
        page = self.trace.select(tokens=(shown := rows[start : start + PAGE]))
        assert page.ids is not None and page.text_ids is not None
        answer = {
            "words": _words(page),
            "texts": page.text_ids.tolist(),
            "labels": {text: printable(page.labels[text]) for text in page.text_ids.unique().tolist()},
            "ids": page.ids.tolist(),
            "top": top_experts(page.ids, page.weights).tolist(),
            "weights": None if page.weights is None else rounded(page.weights),
            "margins": rounded(page.margins(), 4) if page.has_margins else None,
        }
        if self.other is not None and self.diff is not None:
            other, first = self.other.select(tokens=shown), self.diff.first_layer[rows]
            flipped = (first >= 0).nonzero()[:, 0]
            before, after = flipped[flipped < start][-1:], flipped[flipped >= start + PAGE][:1]
            assert other.ids is not None
            answer |= {
                "other": other.ids.tolist(),
                "differs": self.diff.differs[shown].int().tolist(),
                "firstLayer": self.diff.first_layer[shown].tolist(),
                "flipBefore": [{"token": int(at), "layer": int(first[at])} for at in before],
                "flipAfter": [{"token": int(at), "layer": int(first[at])} for at in after],
            }
        return answer

    def words(self, text: int, most: int = _SEARCHED) -> dict[str, Any]:
        """For the search."""
        tokens = self.trace.tokens or ()
        return {"words": [tokens[row] for row in self.rows(text)[:most].tolist()] if tokens else []}

    def view(self, name: str, text: int, layer: int, ranks: int, capacity: float) -> dict[str, Any]:
        part = self._part(text, self.trace.select(layers=[layer]))
        return view(name, part, self.totals(text), ranks or None, capacity, self.step_tokens)

    def totals(self, text: int) -> RoutingTrace:
        return RoutingTrace.from_counts(self._counts(text)[None], layers=self.trace.layers)

    def _name(self, text: int) -> str:
        if text < 0:
            return "all" if text == -1 else f"every “{printable(self.labels[-2 - text])}”"
        return f"{text}: {printable(self.trace.labels[text])}"

    def _find_rows(self, text: int) -> Tensor:
        if (texts := self.trace.text_ids) is None or text == -1:
            return torch.arange(0 if texts is None else len(texts))
        return (texts == text if text >= 0 else self._label_of_text[texts] == -2 - text).nonzero()[:, 0]

    def _part(self, text: int, trace: RoutingTrace) -> RoutingTrace:
        bare = replace(trace, weights=None, logits=None, score_margins=None, tokens=None)
        return bare if text == -1 else bare.select(tokens=self.rows(text))

    def _count(self, text: int) -> Tensor:
        return self._part(text, self.trace).counts()


def _words(trace: RoutingTrace) -> list[str] | None:
    return None if trace.tokens is None else [printable(word) for word in trace.tokens]


def _rank(values: Tensor) -> Any:
    """[L,E]: 1 for the largest in its layer. Equal values share the best of their ranks."""
    negated = -values.double().nan_to_num()
    return (torch.searchsorted(negated.sort().values, negated.contiguous()) + 1).tolist()


def _scores(importance: Any, trace: RoutingTrace) -> dict[str, Tensor]:
    if not all(hasattr(importance, name) for name in ("layers", *SCORES)):
        raise TypeError(f"importance must be a result of moelab.importance, got {type(importance).__name__}")
    layers = list(importance.layers)
    if not set(trace.layers) <= set(layers) or importance.fisher.shape[1] != trace.num_experts:
        raise ValueError(f"importance must cover the layers and experts of {trace!r}")
    rows = [layers.index(layer) for layer in trace.layers]
    return {name: getattr(importance, name)[rows].double() for name in SCORES}
