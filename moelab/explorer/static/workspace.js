// The map of a workspace. Python sends every fact; this file places the regions and answers the pointer.
import { el, fill, tooltip, whole } from "./dom.js";

/** Polygons in a box whose sides run from 0 to 1. Each shape is [points, region's name]. */
function drawing(place, shapes) {
  const make = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
    return node;
  };
  return fill(
    make("svg", { class: place, viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true }),
    shapes.map(([points, name = ""]) => make("polygon", { points: points.join(" "), "data-region": name })),
  );
}

/** How far along `strip` a byte lies, from 0 to 1. */
const along = ({ span: [start, end] }, offset) => (offset - start) / (end - start);

function facts(name, region) {
  return [
    `${name}: ${region.type}`,
    `${region.holds}.`,
    `Offset ${whole(region.offset)}`,
    `Size ${whole(region.nbytes)} bytes${region.nbytes < 1000 ? "" : ` (${region.size})`}`,
    `Written by ${region.writer}.`,
  ];
}

/** A strip, the funnel from the strip that it magnifies, and labels on its far side. */
function stripRow(strip, parent, regions) {
  const block = (name) => {
    const { offset, nbytes, color, remote } = regions[name];
    const [left, right] = [along(strip, offset), along(strip, offset + nbytes)];
    const style = { left: `${100 * left}%`, width: `${100 * (right - left)}%`, "background-color": color };
    if (right - left > 0.01) style["border-right"] = "1px solid var(--paper)"; // it would hide a thinner one
    const text = !parent && right - left > 0.015 * name.length && el("span", name);
    return el(remote ? "div.remote" : "div", { style, dataset: { region: name } }, text);
  };
  const label = (name) =>
    el(
      "div",
      {
        tabIndex: 0,
        role: "img",
        ariaLabel: facts(name, regions[name]).join("\n"),
        dataset: { region: name },
      },
      name.split(/(?<=_)/).map((word) => [word, el("wbr")]),
      el("small", regions[name].size),
    );
  const leader = (name, index) => {
    const middle = along(strip, regions[name].offset + regions[name].nbytes / 2);
    return [[middle, 0, (index + 0.5) / strip.named.length, 1], name];
  };
  const last = regions[strip.parts.at(-1)];
  const used = along(strip, last.offset + last.nbytes);
  const unused =
    !parent && used < 0.7 && el("i", { style: { left: `${100 * used}%` } }, "not used in this step");
  return [
    parent && drawing("funnel", [[[...strip.span.flatMap((end) => [along(parent, end), 0]), 1, 1, 0, 1]]]),
    el(
      "div.strip",
      el("div.name", strip.title, el("small", strip.size)),
      el("div.bar", strip.parts.map(block), unused),
    ),
    parent && [drawing("leaders", strip.named.map(leader)), el("div.labels", strip.named.map(label))],
  ];
}

function render({ model, el: host }) {
  const map = el("div");
  const root = el("div.moelab.moelab-workspace", map);
  const tip = tooltip(root);
  host.append(root);

  function point(name, place) {
    for (const node of map.querySelectorAll("[data-region]")) {
      node.classList.toggle("pointed", node.dataset.region === name);
    }
    if (!name) return tip.hide();
    const [heading, ...lines] = facts(name, model.get("data").regions[name]);
    tip.show(place, el("b", heading), ...lines.map((line) => el("div", line)));
  }

  function draw() {
    const { title, note, regions, strips } = model.get("data");
    const [payloads, all, metadata, counters] = strips;
    tip.hide();
    fill(
      map,
      el("div.title", title),
      el("div.row.above", stripRow(payloads, all, regions)),
      el("div.row", stripRow(all, null, regions)),
      el("div.row", stripRow(metadata, all, regions)),
      el("div.row.nested", stripRow(counters, metadata, regions)),
      el("div.note", `Peers write the hatched regions. Point at a region, or Tab to its label. ${note}`),
    );
  }

  root.onpointermove = (event) => point(event.target.closest("div[data-region]")?.dataset.region, event);
  root.addEventListener("focusin", ({ target }) => {
    const { left, bottom, top } = target.getBoundingClientRect();
    const low = target.closest(".nested"); // the last row's tips open upwards
    point(target.dataset.region, { clientX: left, clientY: low ? top : bottom - 12 });
  });
  for (const type of ["pointerleave", "focusout"]) root.addEventListener(type, () => point());
  root.onkeydown = (event) => {
    if (event.key === "Tab") event.stopPropagation(); // JupyterLab would cancel it, and trap the focus
    if (event.key === "Escape") point();
  };
  model.on("change:data", draw);
  draw();
  return () => model.off("change:data", draw);
}

export default { render };
