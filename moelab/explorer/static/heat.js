// A heat map on a canvas. Its colours are translucent, so they suit any theme.
import { el, fill } from "./dom.js";

const SMALLEST = 6; // pixels in a cell, unless the whole map must fit
const STOPS = [
  [-3, 33, 102, 210, 0.85],
  [-0.001, 33, 102, 210, 0],
  [0, 245, 160, 30, 0],
  [1, 245, 150, 30, 0.7],
  [2, 225, 50, 40, 0.95],
  [3, 190, 20, 140, 1],
  [4, 120, 30, 235, 1],
];
// Each maps a value to a level between -3 and 4, and lists its legend's values.
const SCALES = {
  ratio: { level: Math.log2, legend: [0.125, 0.5, 1, 2, 4, 8, 16] },
  signed: { level: (value) => 4 * value, legend: [-0.5, -0.25, 0, 0.25, 0.5, 1] },
};

function shade(level) {
  const at = Math.max(-3, Math.min(4, level));
  const upper = Math.max(
    1,
    STOPS.findIndex(([stop]) => stop >= at),
  );
  const [[from, ...low], [to, ...high]] = [STOPS[upper - 1], STOPS[upper]];
  return `rgba(${low.map((part, index) => part + ((high[index] - part) * (at - from)) / (to - from))})`;
}

/** High cells also get a dot, which grows with the level, so that colour is not the only sign. */
function paintCell(pen, level, x, y, width, height) {
  pen.fillStyle = shade(level);
  pen.fillRect(x, y, width, height);
  const side = Math.min(width, height);
  if (level < 1 || side < 5) return;
  const dot = side * (0.1 + 0.11 * Math.min(level, 4));
  pen.fillStyle = "white";
  pen.fillRect(x + (width - dot) / 2, y + (height - dot) / 2, dot, dot);
}

export function legend(scale) {
  return SCALES[scale].legend.map((value) => {
    const name = value === 0.125 ? "≤⅛" : value;
    const swatch = el("canvas.swatch", { width: 24, height: 24 });
    paintCell(swatch.getContext("2d"), SCALES[scale].level(value), 0, 0, 24, 24);
    return el("span.key", swatch, `${name}${scale === "ratio" ? "×" : ""}`);
  });
}

/** Labels at round steps, at least `gap` pixels apart. */
function ticks(names, size, gap, side) {
  const step = [1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096].find((each) => each * size >= gap) ?? 16384;
  const place = (index) => ({ [side]: `${(index + 0.5) * size}px` });
  return names.flatMap((name, index) => (index % step ? [] : el("bdi", { style: place(index) }, `${name}`)));
}

/** `describe(row, column)` gives a cell's tooltip, and `pick(row, column)` is called on a click. */
export function heatMap(tip, describe, pick) {
  const [canvas, marks] = [el("canvas"), el("div.marks")];
  const [left, bottom] = [el("div.axis.left"), el("div.axis.bottom")];
  const node = el(
    "div.heat",
    el("div.sheet", left, el("div.cells", canvas, marks), el("div.corner"), bottom),
  );
  let map;
  let width;
  let height;

  function paint() {
    if (!map || !node.offsetWidth) return;
    const [rows, columns] = [map.values.length, map.values[0].length];
    const margin = typeof map.rows[0] === "string" ? 110 : 34;
    const least = (count) => (map.fit || count > 2048 ? 0 : SMALLEST);
    const [across, down] = [node.offsetWidth - margin - 16, node.offsetHeight - 22];
    width = Math.max(least(columns), across / columns);
    height = Math.min(40, Math.max(least(rows), (down - (width * columns > across + 1 ? 16 : 1)) / rows));
    node.parentNode.dataset.large = across / columns < SMALLEST || down / rows < SMALLEST;
    node.style.setProperty("--margin", `${margin}px`);
    Object.assign(canvas.style, { width: `${width * columns}px`, height: `${height * rows}px` });
    const ratio = devicePixelRatio;
    [canvas.width, canvas.height] = [Math.ceil(width * columns * ratio), Math.ceil(height * rows * ratio)];
    const pen = canvas.getContext("2d");
    const cells = map.values.flatMap((values, row) =>
      values.flatMap((value, column) =>
        value === null ? [] : [[SCALES[map.scale].level(value), row, column]],
      ),
    );
    // Where cells are under two pixels, the high ones are drawn wider and last, so that none is lost.
    if (Math.min(width, height) < 2) cells.sort((a, b) => a[0] - b[0]);
    const edge = (index, size) => Math.round(index * size * ratio);
    for (const [level, row, column] of cells) {
      const [x, y, wide] = [edge(column, width), edge(row, height), level >= 1 ? 2 * ratio : 1];
      const size = [Math.max(wide, edge(column + 1, width) - x), Math.max(wide, edge(row + 1, height) - y)];
      paintCell(pen, level, x, y, ...size);
    }
    fill(left, ticks(map.rows, height, 13, "top"));
    fill(bottom, ticks(map.columns, width, 26, "left"));
  }

  function cellAt(event) {
    const at = (offset, size, count) => Math.max(0, Math.min(count - 1, Math.floor(offset / size)));
    return [at(event.offsetY, height, map.rows.length), at(event.offsetX, width, map.columns.length)];
  }

  canvas.onmousemove = (event) => tip.show(event, describe(...cellAt(event)));
  canvas.onmouseleave = tip.hide;
  canvas.onclick = (event) => pick?.(...cellAt(event));
  new ResizeObserver(paint).observe(node, { box: "border-box" });
  return {
    node,
    /** `next` has `values` by row, the names of its `rows` and `columns`, a `scale`, and maybe `fit`. */
    draw(next) {
      map = next;
      paint();
    },
    /** Outline cells, each given as [class, row, column]. With no column it is the whole row. */
    mark(cells) {
      const [down, across] = [100 / map.rows.length, 100 / map.columns.length];
      const box = ([kind, row, column]) => {
        const span =
          column === undefined
            ? { left: 0, width: "100%" }
            : { left: `${column * across}%`, width: `${across}%` };
        return el(`div.${kind}`, { style: { top: `${row * down}%`, height: `${down}%`, ...span } });
      };
      fill(marks, cells.map(box));
    },
    /** Scroll a cell into view. */
    reveal(row, column) {
      const [x, y] = [(column + 0.5) * width, (row + 0.5) * height];
      if (x < node.scrollLeft || x > node.scrollLeft + node.clientWidth - 34 - width)
        node.scrollLeft = x - node.clientWidth / 2;
      if (y < node.scrollTop || y > node.scrollTop + node.clientHeight - 20 - height / 2)
        node.scrollTop = y - node.clientHeight / 2;
    },
  };
}
