// The views of the statistics: Python's sentences, and its numbers as heat maps and bars.
import { digits, el, fill } from "./dom.js";
import { heatMap, legend } from "./heat.js";
import { absent, whenChanged } from "./source.js";

function heatChart(app, { title, row, names, column, values, scale }) {
  const describe = (y, x) => [
    el("b", `${row} `, el("bdi", `${names[y]}`), `, ${column} ${x}`),
    `: ${digits(values[y][x])}`,
  ];
  const heat = heatMap(app.tip, describe);
  heat.draw({ values, rows: names, columns: [...values[0].keys()], scale, fit: true });
  const key = el("div.bar.legend", legend(scale), el("span.faint.end", `${row}s ↓, ${column}s →`));
  return el("section", el("div.bar", el("b", title)), heat.node, key);
}

function barChart(app, { title, column, names, values }) {
  const top = Math.max(...values) || 1;
  const bars = values.map((value, index) => {
    const slot = el("div", el("div", { style: { height: `${(100 * value) / top}%` } }));
    slot.onmousemove = (event) =>
      app.tip.show(event, el("b", `${column} ${names[index]}`), `: ${digits(value)}`);
    if (column === "layer") {
      slot.classList.toggle("picked", names[index] === app.state.layer);
      slot.onclick = () => app.select({ layer: names[index] });
    }
    return slot;
  });
  const scale = el(
    "div.scale",
    [top, top / 2, 0].map((value) => el("span", digits(value))),
  );
  return el(
    "section",
    el("div.bar", el("b", title)),
    el("div.bars", scale, el("div.slots", { onmouseleave: app.tip.hide }, bars)),
    el(
      "div.bar.ends.faint",
      el("span", `${column} ${names[0]}`),
      el("span.end", `${column} ${names.at(-1)}`),
    ),
  );
}

export function statistics(app) {
  const node = el("div.statistics");
  const draw = whenChanged((answer) => {
    if (absent(answer)) return fill(node, el("p.faint", absent(answer)));
    const charts = answer.charts.map((chart) => (chart.scale ? heatChart : barChart)(app, chart));
    fill(
      node,
      answer.lines.map((line) => el("p", line)),
      el("div.charts", charts),
    );
  });
  return {
    node,
    update() {
      const { view, text, layer, ranks, capacity } = app.state;
      const used = (name, value, otherwise) => (app.about.views[view].includes(name) ? value : otherwise);
      const which = app.about.report ? -1 : used("text", text, -1);
      draw(app.get("view", view, which, layer, used("ranks", ranks, 0), used("capacity", capacity, 1)));
    },
  };
}
