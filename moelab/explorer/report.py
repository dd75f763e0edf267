"""`save_report`: the explorer as one HTML file, with the answers that fit."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

from moelab.explorer.answers import Answers
from moelab.explorer.assets import script, style
from moelab.explorer.packing import pack
from moelab.explorer.views import VIEWS
from moelab.traces.display import PAGE
from moelab.traces.files import TraceOrPath
from moelab.traces.format import check_target, replacing

MAX_BYTES = 25_000_000
_CAPACITIES = (1, 1.25, 2)
_HTML = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; \
style-src 'unsafe-inline'">
<title>moelab: routing</title>
<style>:root {{ color-scheme: light dark }}
{style}</style>
<noscript>This report needs JavaScript.</noscript>
<div id="explorer"></div>
<script id="answers" type="application/json">{data}</script>
<script type="module">{script}</script>
</html>
"""


def save_report(trace: TraceOrPath, path: str | os.PathLike[str], **options: Any) -> None:
    """Write the explorer as one HTML file of at most 25 MB, which opens with no kernel and no network.

    Statistics cover the whole trace. The page names what did not fit. `options` are those of `explore`.
    """
    if check_target(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"cannot save {path}: a report's name must end in .html")
    answers = Answers(trace, **options)
    page = report(answers, answers.start(), MAX_BYTES, answers.trace.layers).encode()
    if len(page) > MAX_BYTES:
        raise ValueError(f"cannot save {path}: its map or one page is over 25 MB. Select fewer layers")
    with replacing(path) as draft:
        draft.write_bytes(page)


def report(answers: Answers, selection: dict[str, Any], size: int, layers: Sequence[int]) -> str:
    """A page that opens at `selection`, of about `size` bytes at most, with cards and views for `layers`."""
    about, code = answers.about(), {"style": style("explorer.css"), "script": script("report.js")}
    packed: dict[str, str] = {}
    space = size - sum(map(len, (_HTML, pack(about), *code.values()))) - 2000  # the notes need less

    def add(question: tuple[Any, ...], limit: float, *extra: Any) -> bool:
        """Pack an answer, unless that would leave less space than `limit`. `extra` is not in its key."""
        nonlocal space
        if (key := json.dumps(question)) not in packed:
            if space <= limit:
                return False
            value = pack(answers.answer(*question, *extra), 6 if size == MAX_BYTES else 1)
            if space - (cost := len(value) + 2 * len(key) + 10) < limit:
                return False
            packed[key], space = value, space - cost
        return True

    def add_all(what: str, questions: Iterable[tuple[Any, ...]], share: float) -> int:
        """Until they have taken this share of the space. Returns how many fit."""
        limit, asked = max(0, space * (1 - share)), list(questions)
        with tqdm(asked, desc=f"Report: {what}", delay=2, leave=False) as bar:
            return next((count for count, question in enumerate(bar) if not add(question, limit)), len(asked))

    def pages(text: int) -> list[tuple[Any, ...]]:
        return [("page", text, number) for number in range(-(-len(answers.rows(text)) // PAGE))]

    text, has_tokens = selection["text"], bool(len(answers.rows(selection["text"])))
    add(("load", text), -float("inf"))
    if has_tokens:
        add(("page", text, selection["token"] // PAGE), -float("inf"))
    layers = sorted(layers, key=lambda layer: layer != selection["layer"])
    depth, notes = len(about["layers"]), []
    if has_tokens and (count := add_all("cards", [("cards", layer) for layer in layers], 0.6)) < depth:
        notes.append(f"the experts' cards of {count} of the {depth} layers")

    ranks = sorted({0, max(n for n in about["ranks"] if n <= 8), selection["ranks"]})
    capacities = sorted({*_CAPACITIES, selection["capacity"]})
    settings: dict[str, list[tuple[int, float]]] = {
        "balance": [(n, 1) for n in ranks],
        "drops": [(0, c) for c in capacities],
    }
    views = [(name, *each) for name in list(VIEWS)[1:] for each in settings.get(name, [(0, 1)])]
    views.sort(key=lambda view: view[0] == "co-activation")  # which is the largest
    questions = [("view", name, -1, layer, *rest) for name, *rest in views for layer in layers]
    if add_all("statistics", questions, 0.5) < len(views) * depth:
        notes.append("only some of the statistics' views")

    tokens = len(answers.rows(text))
    if (shown := min(tokens, add_all("text", pages(text), 0.9) * PAGE)) < tokens:
        notes.append(f"the first {shown:,} of the {tokens:,} tokens")
    add(("words", text), 0, shown)
    texts = [text]
    for other in (each for each in answers.texts() if each != text and shown == tokens):
        questions = [("load", other), ("words", other), *pages(other)]
        if add_all("texts", questions, 1) < len(questions):
            break
        texts.append(other)

    about |= {"ranks": ranks, "capacities": capacities, "textCount": 0, "report": True, "notes": notes}
    about["texts"] = [option for option in about["texts"] if option[0] in texts]
    data = {"about": pack(about), "selection": selection, "answers": packed}
    return _HTML.format(data=json.dumps(data), **code)
