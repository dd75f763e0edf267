// The menus above the explorer, and the small controls that its panels share.
import { el, fill } from "./dom.js";
import { whenChanged } from "./source.js";

export const button = (text, title, onclick) => el("button", { title, ariaLabel: title, onclick }, text);

export function checkbox(text, onchange) {
  const box = el("input", { type: "checkbox", onchange: () => onchange(box.checked) });
  return el("label", box, text);
}

/** `options` are [value, name] pairs. A value that Python sets joins them if it is not there. */
export function menu(text, options, onchange) {
  const all = [...options];
  const select = el("select", { ariaLabel: text, onchange: () => onchange(all[select.selectedIndex][0]) });
  const show = whenChanged((value, name = `${value}`) => {
    if (!all.some(([known]) => known === value)) all.push([value, null]);
    if (select.length < all.length)
      fill(
        select,
        all.map(([, label]) => el("option", label ?? "")),
      );
    select.selectedIndex = all.findIndex(([known]) => known === value);
    if (all[select.selectedIndex][1] === null) select.selectedOptions[0].text = name;
  });
  return { node: el("label", text, select), show };
}

/** An expert's number in its colour. */
export function chip(app, expert) {
  return el("span.chip", { style: { "--color": app.about.colors[expert] } }, `${expert}`);
}

/** Arrow keys on `node` call `move(across, down)`. JupyterLab must not see them. */
export function onArrows(node, move) {
  const steps = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
  node.tabIndex = 0;
  node.onkeydown = (event) => {
    if (!steps[event.key]) return;
    event.preventDefault();
    event.stopPropagation();
    move(...steps[event.key]);
  };
}

export function toolbar(app) {
  const { about } = app;
  const named = (values, zero) => values.map((value) => [value, value === 0 && zero ? zero : `${value}`]);
  const options = {
    view: named(Object.keys(about.views)),
    text: about.texts,
    layer: named(about.layers),
    expert: [[-1, "none"], ...named([...about.colors.keys()])],
    ranks: named(about.ranks, "one per expert"),
    capacity: named(about.capacities),
  };
  const choose = (name) => (value) =>
    app.select(name === "text" ? { text: value, token: 0 } : { [name]: value });
  const menus = Object.entries(options).map(([name, list]) => [name, menu(name, list, choose(name))]);
  const number = el("input", { type: "number", min: 0, max: about.textCount - 1, ariaLabel: "text number" });
  number.onchange = () => {
    number.value = Math.max(0, Math.min(about.textCount - 1, Math.round(number.value)));
    choose("text")(number.valueAsNumber);
  };
  const unlisted = about.textCount > 1 && !about.texts.some(([text]) => text === 0);
  const nodes = menus.map(([name, { node }]) => [
    node,
    name === "text" && unlisted && el("label", "or number", number),
  ]);
  return {
    node: el("div.bar", nodes, el("span.faint.end", about.title)),
    update() {
      const { state } = app;
      const alone = (about.texts.length < 2 && !unlisted) || (about.report && state.view !== "tokens");
      for (const [name, { node, show }] of menus) {
        show(state[name], name === "text" ? app.get("load", state.text)?.name : undefined);
        node.hidden =
          name !== "view" && (!about.views[state.view].includes(name) || (name === "text" && alone));
      }
    },
  };
}
