// The selected token's experts and margin in each layer.
import { spelt } from "./card.js";
import { chip } from "./controls.js";
import { el, fill, whole } from "./dom.js";
import { whenChanged } from "./source.js";

/** Unlike `scrollIntoView`, it does not move the notebook. */
export function scrollWithin(box, child) {
  const [outer, inner] = [box.getBoundingClientRect(), child.getBoundingClientRect()];
  if (inner.top < outer.top + 20 || inner.bottom > outer.bottom)
    box.scrollTop += inner.top - outer.top - outer.height / 2;
}

/** A token's experts in one layer, with their weights. Of two traces, those that only one chose get a sign. */
export function choices(app, page, at, row) {
  const ids = page.ids[at][row];
  const other = page.differs?.[at][row] ? page.other[at][row] : ids;
  const choice = (id, sign, weight) =>
    el(
      sign ? "span.choice.swapped" : "span.choice",
      { dataset: { expert: id, weight: weight ?? "" } },
      sign,
      chip(app, id),
    );
  const weight = (k) => page.weights && (page.weights[at][row][k]?.toFixed(2) ?? "NaN");
  const found = [
    ...ids.flatMap((id, k) => (id < 0 ? [] : choice(id, other.includes(id) ? null : "−", weight(k)))),
    ...other.flatMap((id) => (id < 0 || ids.includes(id) ? [] : choice(id, "+", null))),
  ];
  return found.length ? found : "no expert";
}

export function tokenPath(app) {
  const { about } = app;
  const [head, body, note] = [el("div.bar"), el("div.body"), el("div.faint")];
  let rows = [];
  let timer;

  function explain(page, at) {
    if (about.diff) {
      const first = page.firstLayer[at];
      if (first < 0) return "Both traces agree on this token.";
      return `It first flips in layer ${first}. − is only in this trace, + only in the other.`;
    }
    if (!page.margins) return "The trace has no logits, so there are no margins.";
    if (about.overridden || page.margins[at].some((margin) => margin < 0)) {
      return `This router does not choose by ${about.unit}s alone, so margins do not say how close a choice was.`;
    }
    return `Margin: the lowest ${about.unit} chosen minus the highest not chosen.`;
  }

  const build = whenChanged((page, at, token) => {
    rows = [];
    if (!page?.ids?.[at]) return [head, body, note].map((node) => fill(node));
    rows = about.layers.map((layer, row) =>
      el(
        "tr",
        { dataset: { layer } },
        el("th", `${layer}`),
        el("td", el("div.inline")),
        page.margins && el("td", `${page.margins[at][row] ?? "none"}`),
      ),
    );
    // The rows in view come first: filling every layer of a deep model takes several frames.
    const cells = rows.map((line) => line.querySelector(".inline"));
    const complete = (near) =>
      cells.forEach((cell, row) => {
        if (Math.abs(row - app.row) <= near && !cell.firstChild) fill(cell, choices(app, page, at, row));
      });
    complete(8);
    clearTimeout(timer);
    timer = setTimeout(complete, 120, rows.length);
    const label = el("bdi.faint", page.labels[page.texts[at]]);
    fill(head, el("b", `Token ${whole(token)}`), page.words && el("bdi.word", spelt(page.words[at])), label);
    const titles = ["layer", page.weights ? "experts and weights" : "experts", page.margins && "margin"];
    fill(
      body,
      el(
        "table",
        el(
          "thead",
          el(
            "tr",
            titles.map((title) => title && el("th", title)),
          ),
        ),
        el("tbody", rows),
      ),
    );
    fill(note, explain(page, at));
  });

  const outline = whenChanged((line) => {
    body.querySelector(".picked")?.classList.remove("picked");
    line?.classList.add("picked");
    if (line) scrollWithin(body, line);
  });

  body.onclick = ({ target }) => {
    const [line, choice] = [target.closest("[data-layer]"), target.closest(".choice")];
    if (line)
      app.select({
        layer: Number(line.dataset.layer),
        ...(choice && { expert: Number(choice.dataset.expert) }),
      });
  };
  return {
    node: el("section.path", head, body, note),
    update() {
      build(app.page, app.offset, app.state.token);
      outline(rows[app.row]);
    },
  };
}
