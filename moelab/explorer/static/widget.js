// The explorer in a notebook, where the kernel answers and hears of each click.
import { mount } from "./app.js";
import { unpack } from "./source.js";

export default {
  async render({ model, el: host }) {
    const opening = model.get("_opening");
    const known = new Map(opening.answers.map(([question, answer]) => [JSON.stringify(question), answer]));
    const waiting = new Map();
    model.on("msg:custom", ({ question, answer }) => {
      waiting.get(JSON.stringify(question))?.(answer);
      waiting.delete(JSON.stringify(question));
    });

    async function ask(question) {
      const key = JSON.stringify(question);
      if (known.has(key)) return known.get(key);
      model.send({ question });
      return new Promise((resolve) => waiting.set(key, resolve));
    }

    function tell(selection) {
      model.set("_selection", selection);
      model.save_changes();
    }

    const show = mount(host, await unpack(opening.about), model.get("_selection"), ask, tell);
    model.on("change:_selection", () => show(model.get("_selection")));
  },
};
