"""`explore`: the explorer's page as a widget, which asks the kernel for what it shows."""

import html
import io
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import anywidget
import traitlets
from matplotlib.figure import Figure

from moelab.checks import check_choice, check_number
from moelab.explorer.answers import Answers
from moelab.explorer.assets import script, style
from moelab.explorer.packing import pack
from moelab.explorer.report import report
from moelab.explorer.views import VIEWS
from moelab.plots import plot_load
from moelab.plots.style import WIDTH
from moelab.traces.display import PAGE
from moelab.traces.files import TraceOrPath
from moelab.traces.integers import as_int
from moelab.traces.trace import layer_index

_FRAME = '<iframe sandbox="allow-scripts" style="width:100%;height:660px;border:0" srcdoc="{}"></iframe>'
_SNAPSHOT_BYTES, _SNAPSHOT_IDS = 400_000, 4_000_000  # a larger trace's cards would delay the widget


class Control(traitlets.HasTraits):
    """One of the explorer's settings. Read or set its `value`, or `observe` it."""

    value: Any = traitlets.Any()

    def __init__(self, value: Any, check: Callable[[Any], Any]) -> None:
        self._check = check
        super().__init__(value=value)

    @traitlets.validate("value")
    def _validate(self, proposal: dict[str, Any]) -> Any:
        return self._check(proposal["value"])

    def __repr__(self) -> str:
        return f"Control(value={self.value!r})"


class Explorer(anywidget.AnyWidget):
    _esm, _css = script("widget.js"), style("explorer.css")
    _selection = traitlets.Dict().tag(sync=True)
    # The first screen, which then needs no answer from a busy kernel.
    _opening = traitlets.Dict().tag(sync=True)

    def __init__(self, trace_or_path: TraceOrPath, **options: Any) -> None:
        self._answers = answers = Answers(trace_or_path, **options)
        start, trace = answers.start(), answers.trace
        about = answers.about()
        questions: list[Any] = [("load", -1)]
        if len(answers.rows(-1)):
            questions.append(("page", -1, start["token"] // PAGE))
        known = [(question, pack(answers.answer(*question))) for question in questions]
        super().__init__(_selection=start, _opening={"about": pack(about), "answers": known})
        self._ranks = about["ranks"]
        self.view = Control(start["view"], _check_view)
        self.text = Control(-1, self._check_text)
        self.layer = Control(start["layer"], lambda layer: trace.layers[layer_index(trace.layers, layer)])
        self.expert = Control(-1, lambda expert: as_int("expert", expert, -1, trace.num_experts - 1))
        self.token = Control(start["token"], self._check_token)
        self.ranks = Control(0, self._check_ranks)
        self.capacity = Control(start["capacity"], _check_capacity)
        for name in start:
            getattr(self, name).observe(self._from_python, "value")
        self.observe(self._from_page, "_selection")
        self.on_msg(self._answer)

    def _answer(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        answer: dict[str, Any] = {"missing": "The kernel could not answer. JupyterLab's log has the reason."}
        try:
            answer = self._answers.answer(*message["question"])
        finally:
            self.send({"question": message["question"], "answer": pack(answer)})

    def _from_python(self, change: Any) -> None:
        if change.owner is self.text and self._text_number() != self._selection["text"]:
            self._selection = self._selection | {"text": self._text_number(), "token": 0}
        values = {name: getattr(self, name).value for name in self._selection}
        self._selection = values | {"text": self._text_number()}

    def _from_page(self, change: Any) -> None:
        values, text = dict(change.new), change.new["text"]
        values["text"] = text if text >= -1 else self._answers.labels[-2 - text]
        with ExitStack() as together:  # so that a user's observer sees the whole of a click
            for name, value in values.items():
                together.enter_context(getattr(self, name).hold_trait_notifications())
                getattr(self, name).value = value

    def _text_number(self) -> int:
        text = self.text.value
        return -2 - self._answers.labels.index(text) if isinstance(text, str) else text

    def _check_text(self, text: Any) -> int | str:
        """A label of one text becomes its index, and a label of all texts becomes -1."""
        labels = self._answers.trace.labels
        if not isinstance(text, str):
            return as_int("text", text, -1, len(labels) - 1)
        if not (count := labels.count(text)):
            raise ValueError(f"text must be an index or one of the labels {labels[:20]}, got {text!r}")
        return -1 if count == len(labels) else labels.index(text) if count == 1 else text

    def _check_token(self, token: Any) -> int:
        last = len(self._answers.rows(self._text_number())) - 1
        return max(0, min(as_int("token", token, 0), last))

    def _check_ranks(self, ranks: Any) -> int:
        if (ranks := as_int("ranks", ranks, 0)) not in self._ranks:
            raise ValueError(
                f"ranks must be one of {self._ranks}, where 0 is one for each expert, got {ranks}"
            )
        return ranks

    def _repr_mimebundle_(self, **options: Any) -> Any:
        """An exported notebook shows the HTML: a small report, which needs no kernel."""
        data, metadata = super()._repr_mimebundle_(**options)
        ids = self._answers.trace.ids
        layers = [self.layer.value] if ids is None or ids.numel() <= _SNAPSHOT_IDS else []
        page = html.escape(report(self._answers, self._selection, _SNAPSHOT_BYTES, layers))
        return data | {
            "image/png": self._picture(),
            "text/html": _FRAME.format(page),
            "text/plain": repr(self),
        }, metadata

    def _picture(self) -> bytes:
        """The load map, for where no script may run."""
        figure, png = Figure((WIDTH, 3.5), layout="constrained"), io.BytesIO()
        plot_load(self._answers.totals(self._selection["text"]), ax=figure.subplots())
        figure.savefig(png, format="png")
        return png.getvalue()

    def __repr__(self) -> str:
        return f"The explorer of {self._answers.trace!r}. Run the notebook in JupyterLab to use it."


def _check_view(view: Any) -> str:
    check_choice("view", view, VIEWS)
    return view


def _check_capacity(capacity: Any) -> float:
    check_number("capacity", capacity)
    return float(capacity)
