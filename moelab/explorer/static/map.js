// The load map: a row for each layer and a column for each expert.
import { checkbox, menu, onArrows } from "./controls.js";
import { digits, el, fill, percent, whole } from "./dom.js";
import { heatMap, legend } from "./heat.js";
import { whenChanged } from "./source.js";

export function loadMap(app) {
  const { about } = app;
  const settings = { color: "load", sorted: false, fit: false, path: false };
  const change = (name) => (value) => {
    settings[name] = value;
    app.render();
  };
  let load;
  let order; // the expert in each column of each row

  function describe(row, column) {
    const expert = order[row][column];
    const [count, times] = [load.counts[row][expert], load.load[row][expert]];
    const score = about.scores[settings.color];
    return [
      el("b", `Layer ${about.layers[row]}, expert ${expert}`),
      el(
        "div",
        `${whole(count)} tokens`,
        times !== null && `: ${percent(load.share[row][expert])} of the layer`,
      ),
      times !== null && el("div", `${digits(times)}× an even share`),
      score && el("div", `${settings.color} ${digits(score.values[row][expert])}`),
    ];
  }

  const pick = (row, column) => app.select({ layer: about.layers[row], expert: order[row][column] });
  const heat = heatMap(app.tip, describe, (row, column) => {
    const again = row === app.row && order[row][column] === app.state.expert;
    return again ? app.select({ expert: -1 }) : pick(row, column);
  });
  onArrows(heat.node, (across, down) => {
    const column = order[app.row].indexOf(app.state.expert) + across;
    const row = app.row + down;
    if (order[row]?.[column] !== undefined) pick(row, column);
    else if (order[row] && down) app.select({ layer: about.layers[row] });
  });
  heat.node.ariaLabel = "Load map. Arrow keys move between experts and layers.";

  const colors = menu(
    "colour",
    ["load", ...Object.keys(about.scores)].map((name) => [name, name]),
    change("color"),
  );
  colors.node.hidden = !Object.keys(about.scores).length;
  const fit = checkbox("whole map", change("fit"));
  fit.classList.add("fit");
  const [title, note] = [el("b"), el("span.faint.end")];

  const draw = whenChanged((answer, color, sorted, fitted) => {
    load = answer;
    const { relative = load.load, rank = load.rank } = about.scores[color] ?? {};
    order = rank.map((ranks) => [...ranks.keys()].sort((a, b) => (sorted ? ranks[a] - ranks[b] : a - b)));
    const values = relative.map((each, row) => order[row].map((expert) => each[expert]));
    const columns = order[0].map((_, column) => column + (sorted ? 1 : 0));
    heat.draw({ values, rows: about.layers, columns, scale: "ratio", fit: fitted });
    fill(title, color === "load" ? "Load over an even share" : `${color} over its mean`);
    fill(note, `layers ↓, ${sorted ? "ranks" : "experts"} →`);
  });
  const reveal = whenChanged((row, column) => heat.reveal(row, column < 0 ? Number.NaN : column));

  return {
    node: el(
      "section.map",
      el(
        "div.bar",
        title,
        colors.node,
        checkbox("sort", change("sorted")),
        about.hasIds && checkbox("token's path", change("path")),
        fit,
      ),
      heat.node,
      el("div.bar.legend", legend("ratio"), note),
    ),
    update() {
      const answer = app.get("load", app.state.text);
      heat.node.style.visibility = answer ? "" : "hidden"; // or it would show another text's load
      if (!answer) return;
      colors.show(settings.color);
      draw(answer, settings.color, settings.sorted, settings.fit);
      const column = order[app.row].indexOf(app.state.expert);
      const path = (app.page?.ids?.[app.offset] ?? []).flatMap((ids, row) =>
        ids.filter((id) => id >= 0).map((id) => ["visited", row, order[row].indexOf(id)]),
      );
      heat.mark([
        ["row", app.row],
        ...(settings.path ? path : []),
        ...(column < 0 ? [] : [["picked", app.row, column]]),
      ]);
      reveal(app.row, column);
    },
  };
}
