// The selected expert's card; or, with none, where to look first.
import { button, chip } from "./controls.js";
import { digits, el, fill, percent, whole } from "./dom.js";
import { absent, whenChanged } from "./source.js";

/** A token, with its spaces and line breaks visible. */
export const spelt = (word) =>
  word
    .replaceAll("\n", "↵")
    .replaceAll("\t", "⇥")
    .replace(/^ +$/, (s) => "␣".repeat(s.length)) || "·";

function standing(ranks, expert) {
  const tied = ranks.filter((rank) => rank === ranks[expert]).length - 1;
  return `rank ${ranks[expert]} of ${ranks.length}${tied ? `, tied with ${tied} other${tied > 1 ? "s" : ""}` : ""}`;
}

const part = (title, items, className = "inline") =>
  items.length > 0 && [el("h4", title), el(`div.${className}`, items)];

export function expertCard(app) {
  const { about } = app;
  const [head, body] = [el("div.bar"), el("div.body")];
  const link = (onclick, ...children) => el("button.link", { onclick }, ...children);

  function overview(load) {
    const busiest = load.busiest
      .filter(([row, expert]) => load.counts[row][expert] > 0)
      .map(([row, expert]) => {
        const layer = about.layers[row];
        return link(
          () => app.select({ layer, expert }),
          `layer ${layer} `,
          chip(app, expert),
          ` ${digits(load.load[row][expert])}×`,
        );
      });
    fill(head, el("b", "Click an expert on the map"));
    fill(
      body,
      part("The busiest", busiest),
      el(
        "p",
        `${whole(load.idle)} of the ${whole(about.layers.length * about.experts)} experts got no tokens.`,
      ),
      about.diff && flips(),
    );
  }

  function flips() {
    const { share, first } = about.diff;
    const rows = about.layers.flatMap((layer, row) =>
      share[row]
        ? link(
            () => app.select({ layer }),
            `layer ${layer}: ${percent(share[row])} (${whole(first[row])} first)`,
          )
        : [],
    );
    return part("Tokens that flip in each layer, and how many flip there first", rows);
  }

  function details({ examples, typical, labels, partners }) {
    const example = ([token, weight, before, word, after]) =>
      link(
        () => app.select({ text: -1, token }),
        weight !== null && el("span.faint", `${weight.toFixed(2)} `),
        el("bdi", before && spelt(before), el("mark", spelt(word)), after && spelt(after)),
      );
    const kind = ([word, count, seen, lift]) =>
      el(
        "span",
        { title: `${digits(lift)}× as often as the average token` },
        el("bdi.word", spelt(word)),
        ` ${whole(count)}/${whole(seen)}`,
      );
    const label = ([name, share, lift]) =>
      el("span", el("bdi", name), `: ${percent(share)} `, el("span.faint", `(${digits(lift)}×)`));
    const partner = ([expert, share]) =>
      link(() => app.select({ expert }), chip(app, expert), ` ${percent(share)}`);
    return [
      app.state.text !== -1 && el("p.faint", "The rest is of all texts."),
      part(
        examples[0]?.[1] === null ? "Some of its tokens" : "Strongest tokens, by weight",
        examples.map(example),
        "lines",
      ),
      part("Over-represented tokens: visits of occurrences", typical.map(kind)),
      part("Share by label, and its lift", labels.map(label)),
      part("Partners, by share of its tokens", partners.map(partner)),
    ];
  }

  const draw = whenChanged((load, row, expert, cards) => {
    if (absent(load)) return [fill(head), fill(body, absent(load))];
    if (expert < 0) return overview(load);
    const [count, times] = [load.counts[row][expert], load.load[row][expert]];
    const scores = Object.entries(about.scores).map(([name, { values, rank }]) =>
      el("div", `${name} ${digits(values[row][expert])}: ${standing(rank[row], expert)}`),
    );
    const close = button("×", "Select no expert", () => app.select({ expert: -1 }));
    fill(head, el("b", `Layer ${about.layers[row]}, expert `, chip(app, expert)), el("span.end", close));
    fill(
      body,
      el(
        "div",
        `${whole(count)} tokens${times === null ? "" : `, ${digits(times)}× an even share`}: ${standing(load.rank[row], expert)}`,
      ),
      scores,
      cards !== null && (absent(cards) ? el("p.faint", absent(cards)) : details(cards.cards[expert])),
    );
  });

  return {
    node: el("section.card", head, body),
    update() {
      const { text, layer, expert } = app.state;
      draw(
        app.get("load", text),
        app.row,
        expert,
        about.hasIds && expert >= 0 ? app.get("cards", layer) : null,
      );
    },
  };
}
