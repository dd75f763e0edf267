// The explorer: one selection, and the panels that show it.
import { expertCard } from "./card.js";
import { statistics } from "./charts.js";
import { toolbar } from "./controls.js";
import { el, fill, tooltip, whole } from "./dom.js";
import { loadMap } from "./map.js";
import { tokenPath } from "./path.js";
import { answerCache } from "./source.js";
import { textPanel } from "./text.js";

/**
 * Draw the explorer in `host`, and return a function that sets its selection.
 * `ask(question)` promises a packed answer, and `tell(selection)` hears of each choice that the reader makes.
 */
export function mount(host, about, selection, ask, tell) {
  const root = el("div.moelab.explorer");
  const app = {
    about,
    state: selection,
    tip: tooltip(root),
    get: answerCache(ask, render),
    render,
    select(change) {
      app.state = { ...app.state, ...change };
      tell(app.state);
      app.tip.hide();
      render();
    },
    goTo(token) {
      if (app.tokens) app.select({ token: Math.max(0, Math.min(token, app.tokens - 1)) });
    },
  };
  const [bar, views] = [toolbar(app), statistics(app)];
  const panels = [loadMap(app), expertCard(app), ...(about.hasIds ? [textPanel(app), tokenPath(app)] : [])];
  const grid = el(
    "div.panels",
    panels.map(({ node }) => node),
  );
  const notes = [
    about.diff &&
      (about.diff.tokens
        ? `${whole(about.diff.tokens)} of the tokens flip in some layer.`
        : "No token flips: the traces agree."),
    !about.hasIds && "Only counts were recorded, so there are no tokens to show.",
    about.notes.length > 0 &&
      `To stay small, this page holds ${about.notes.join(", and ")}. Its statistics cover the whole trace, and moelab.explore shows the rest.`,
  ].filter(Boolean);
  root.append(bar.node, el("div.notes", { hidden: !notes.length }, notes.join(" ")), grid, views.node);
  // JupyterLab would take these keys as commands: "d d" deletes the cell, and "1" makes it a heading.
  root.onkeydown = (event) => {
    if (!(event.ctrlKey || event.metaKey || (event.shiftKey && event.key === "Enter")))
      event.stopPropagation();
  };
  fill(host, root);

  function render() {
    const { view, text, layer, token } = app.state;
    app.row = about.layers.indexOf(layer);
    app.tokens = app.get("load", text)?.tokens;
    app.offset = token % about.page;
    app.start = token - app.offset;
    app.page = app.tokens ? app.get("page", text, app.start / about.page) : undefined;
    [grid.hidden, views.node.hidden] = [view !== "tokens", view === "tokens"];
    for (const panel of [bar, ...(view === "tokens" ? panels : [views])]) panel.update();
  }

  render();
  return (next) => {
    app.state = next;
    render();
  };
}
