"""A trace's text as HTML, each token in its expert's colour."""

import html
from collections import Counter

from IPython.display import HTML

from moelab.host import on_host
from moelab.plots.style import text_color
from moelab.traces import RoutingTrace
from moelab.traces.display import PAGE, expert_colors, printable, top_experts
from moelab.traces.integers import Integer, as_int
from moelab.traces.trace import ids_of, layer_index


@on_host
def color_text(
    trace: RoutingTrace, layer: Integer, *, expert: Integer | None = None, start: Integer = 0
) -> HTML:
    """200 tokens from `start`, each in the colour of its heaviest expert in `layer`. It needs no kernel.

    With `expert`, only the tokens that visited that expert are coloured.
    """
    every = ids_of(trace)
    index = layer_index(trace.layers, layer)
    if expert is not None:
        expert = as_int("expert", expert, 0, trace.num_experts - 1)
    start = as_int("start", start, 0, len(every) - 1)
    assert trace.text_ids is not None
    page = slice(start, start + PAGE)
    ids, texts = every[page, index], trace.text_ids[page].tolist()
    shown = top_experts(ids, None if trace.weights is None else trace.weights[page, index]).tolist()
    visited = ids.tolist()
    if expert is not None:
        shown = [expert if expert in row else -1 for row in visited]
    colors = expert_colors(trace.num_experts)

    def paint(expert: int) -> str:
        # Coloured tokens fix both colours and plain ones inherit both, so either theme is readable.
        return f"background-color:{colors[expert]};color:{text_color(colors[expert])};" if expert >= 0 else ""

    spans = []
    for offset, color in enumerate(shown):
        token = start + offset
        if offset and texts[offset] != texts[offset - 1]:
            spans.append("\n\n")
        names = ", ".join(str(e) for e in visited[offset] if e >= 0) or "none"
        # A margin between tokens would part the letters of a Persian word, or a joined emoji.
        style = paint(color) + "white-space:pre;border-radius:4px;padding:1px 0;"
        text = token_html(trace, token)
        if text[0] == " ":  # a line breaks before a token's leading space, which would otherwise hang
            spans.append("<wbr>")
        spans.append(f'<span title="token {token}: experts {names}" style="{style}">{text}</span>')

    if expert is None:
        common = Counter(e for e in shown if e >= 0).most_common(8)
        chips = " ".join(
            f'<span style="{paint(e)}padding:1px 6px;border-radius:3px">{e}</span>' for e, _ in common
        )
        which = "first" if trace.weights is None else "heaviest"
        legend = f"by their {which} expert in layer {trace.layers[index]}. Most common: {chips or 'none'}"
    else:
        legend = f"where they visit expert {expert} in layer {trace.layers[index]}: {shown.count(expert)} do."
    if trace.tokens is None:
        legend += "<br>The trace has no text, so tokens show as their positions."
    elif "" in trace.tokens[page]:
        legend += "<br>A dot (·) is a token that holds only part of the next character."
    return HTML(
        f'<div style="line-height:1.7">Tokens {start:,} to {start + len(shown) - 1:,} of {len(every):,}, '
        f"coloured {legend}</div>"
        '<pre style="white-space:pre-wrap;overflow-wrap:anywhere;word-break:normal;line-height:1.7;'
        'unicode-bidi:plaintext;max-height:22em;overflow-y:auto;margin:4px 0;padding:4px">'
        f"{''.join(spans)}</pre>"
    )


def token_html(trace: RoutingTrace, token: int) -> str:
    if trace.tokens is None:
        return f" {token} "
    return html.escape(printable(trace.tokens[token]).replace("\n", "↵\n")) or "·"


def quote_token(trace: RoutingTrace, token: int) -> str:
    """For use inside a line."""
    return "“<code>" + token_html(trace, token).replace("\n", "") + "</code>”"
