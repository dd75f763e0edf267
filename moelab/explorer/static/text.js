// A page of tokens, each in the colour of its heaviest expert in the selected layer.
import { spelt } from "./card.js";
import { button, checkbox, onArrows } from "./controls.js";
import { el, fill, whole } from "./dom.js";
import { choices, scrollWithin } from "./path.js";
import { searchBox } from "./search.js";
import { absent, whenChanged } from "./source.js";

export function textPanel(app) {
  const { about } = app;
  const [body, range, note] = [el("div.body.words"), el("span"), el("div.faint")];
  const search = searchBox(app);
  let spans = [];
  let shown = {}; // the page that `spans` are of, and its first token

  const turn = (pages) => () => app.goTo(app.start + pages * about.page);
  const [back, forth] = [button("‹", "Previous page", turn(-1)), button("›", "Next page", turn(1))];

  function toFlip(step) {
    const { page, start, offset } = app;
    if (!page?.firstLayer) return;
    const flipped = page.firstLayer.flatMap((layer, at) =>
      layer >= 0 && (at - offset) * step > 0 ? at : [],
    );
    const at = flipped.at(step > 0 ? 0 : -1);
    const [beyond] = step > 0 ? page.flipAfter : page.flipBefore;
    if (at !== undefined) app.select({ token: start + at, layer: page.firstLayer[at] });
    else if (beyond) app.select(beyond);
  }

  const build = whenChanged((page, start, message) => {
    spans = [];
    shown = { page, start };
    if (message) return fill(body, el("p.faint", message));
    const paragraphs = [];
    page.texts.forEach((text, at) => {
      if (text !== page.texts[at - 1]) {
        paragraphs.push(el("div.label", el("bdi", page.labels[text])), el("p", { dir: "auto" }));
      }
      const word = page.words ? page.words[at].replaceAll("\n", "↵\n") || "·" : ` ${start + at} `;
      spans.push(el("span.token", { dataset: { at } }, word));
      paragraphs.at(-1).append(spans.at(-1));
    });
    fill(body, paragraphs).scrollTop = 0;
  });

  const paint = whenChanged((page, row, expert) => {
    let visits = 0;
    spans.forEach((span, at) => {
      const visited = expert >= 0 && page.ids[at][row].includes(expert);
      const color = expert < 0 ? page.top[at][row] : visited ? expert : -1;
      visits += visited;
      span.style.setProperty("--color", about.colors[color] ?? "transparent");
      span.dataset.expert = color < 0 ? "" : color;
      span.classList.toggle("visits", visited);
      span.classList.toggle("recedes", expert >= 0 && !visited);
      span.classList.toggle("flips", page.differs?.[at][row] === 1);
      span.classList.toggle("flips-elsewhere", page.firstLayer?.[at] >= 0);
    });
    const colour = `Colour: the ${page?.weights ? "heaviest" : "first"} expert in layer ${about.layers[row]}.`;
    fill(
      note,
      spans.length > 0 && [
        expert < 0 ? colour : `Bold: the ${visits} of these tokens that visit expert ${expert}.`,
        about.diff && " Wavy: flips here. Dotted: in another layer.",
        !page.words && " The trace has no text, so these are positions.",
        page.words?.includes("") && " A dot is part of the next character.",
      ],
    );
  });

  const outline = whenChanged((span) => {
    body.querySelector(".picked")?.classList.remove("picked");
    span?.classList.add("picked");
    if (span) scrollWithin(body, span);
  });

  const offsetOf = (event) => Number(event.target.dataset?.at);
  body.onclick = (event) => offsetOf(event) >= 0 && app.select({ token: shown.start + offsetOf(event) });
  body.onmouseleave = app.tip.hide;
  body.onmousemove = (event) => {
    const [at, { page, start }] = [offsetOf(event), shown];
    if (!(at >= 0)) return app.tip.hide();
    const title = el("b", `Token ${whole(start + at)} `, page.words && el("bdi.word", spelt(page.words[at])));
    app.tip.show(
      event,
      title,
      ` in layer ${app.state.layer}`,
      el("div.inline", choices(app, page, at, app.row)),
    );
  };
  onArrows(body, (across, down) => {
    if (across) app.goTo(app.state.token + across);
    else app.select({ layer: about.layers[app.row + down] ?? app.state.layer });
  });
  body.ariaLabel = "Text. Left and right move between tokens, up and down between layers.";

  const numbers = checkbox("numbers", (on) => body.classList.toggle("numbered", on));
  const flips = about.diff && [
    button("‹ flip", "Previous flip", () => toFlip(-1)),
    button("flip ›", "Next flip", () => toFlip(1)),
  ];
  return {
    node: el("section.text", el("div.bar", back, range, forth, flips, search.nodes, numbers), body, note),
    update() {
      const { page, start, tokens } = app;
      const end = Math.min(tokens, start + about.page);
      fill(range, tokens ? `${whole(start)}–${whole(end - 1)} of ${whole(tokens)}` : "");
      [back.disabled, forth.disabled] = [start === 0, end >= tokens];
      build(page, start, tokens === 0 ? "There are no tokens." : absent(page));
      paint(page, app.row, app.state.expert);
      outline(spans[app.offset]);
      search.update();
      if (page && end < tokens) app.get("page", app.state.text, end / about.page); // so that it is there when wanted
    },
  };
}
