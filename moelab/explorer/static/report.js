// The explorer in a file, which holds its answers.
import { mount } from "./app.js";
import { unpack } from "./source.js";

const held = JSON.parse(document.getElementById("answers").textContent);
const byQuestion = new Map(
  Object.entries(held.answers).map(([key, answer]) => [JSON.stringify(JSON.parse(key)), answer]),
);
const lookUp = async (question) => byQuestion.get(JSON.stringify(question));
mount(document.getElementById("explorer"), await unpack(held.about), held.selection, lookUp, () => {});
