// Finding a phrase, which may span tokens, or going to a token by its number.
import { el, fill, whole } from "./dom.js";
import { absent } from "./source.js";

/** The tokens at which `phrase` starts, whatever its case. */
function find(words, phrase) {
  const lower = words.map((word) => word.toLowerCase());
  const [text, found] = [lower.join(""), []];
  let [token, end] = [-1, 0];
  for (let at = text.indexOf(phrase); at >= 0; at = text.indexOf(phrase, end)) {
    while (end <= at) end += lower[++token].length;
    found.push(token);
  }
  return found;
}

export function searchBox(app) {
  const placeholder = app.about.hasWords ? "search, or #token" : "#token";
  const input = el("input", { type: "search", placeholder, ariaLabel: "search" });
  const status = el("span.faint", { role: "status" });
  let step = 0; // 1 or -1 while a search waits for the words
  let last = {};

  function update() {
    if (!step) return;
    const { text, token } = app.state;
    const answer = app.get("words", text);
    if (absent(answer)) return fill(status, absent(answer));
    const phrase = input.value.toLowerCase();
    const fresh = last.phrase !== phrase || last.answer !== answer;
    if (fresh) last = { phrase, answer, found: find(answer.words, phrase) };
    const { found } = last;
    const next =
      step > 0
        ? Math.max(
            0,
            found.findIndex((at) => (fresh ? at >= token : at > token)),
          )
        : found.findLastIndex((at) => at < token);
    const index = next < 0 ? found.length - 1 : next;
    const within =
      answer.words.length < app.tokens ? ` in the first ${whole(answer.words.length)} tokens` : "";
    fill(status, found.length ? `${index + 1} of ${whole(found.length)}` : "not found", within);
    step = 0;
    if (found.length) app.select({ token: found[index] });
  }

  input.oninput = () => fill(status);
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || !input.value) return;
    event.stopPropagation();
    const number = input.value.match(app.about.hasWords ? /^#([\d,]+)$/ : /^#?([\d,]+)$/);
    if (number) return app.goTo(Number(number[1].replaceAll(",", "")));
    if (!app.about.hasWords) return fill(status, "the trace has no text");
    step = event.shiftKey ? -1 : 1;
    update();
  };
  return { nodes: [input, status], update };
}
