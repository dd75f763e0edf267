// Answers come from Python, through the kernel or inside a report, and are kept here.

const KEPT = 48;

export async function unpack(packed) {
  const text = atob(packed);
  const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** Returns `get(...question)`: the answer, or undefined until `ask` has brought it and `arrived` is called. */
export function answerCache(ask, arrived) {
  const answers = new Map();
  return (...question) => {
    const key = JSON.stringify(question);
    if (!answers.has(key)) {
      ask(question)
        .then((packed) => (packed ? unpack(packed) : { missing: "This part is not in the report." }))
        .then((answer) => {
          answers.set(key, answer);
          arrived();
        });
    }
    const answer = answers.get(key);
    answers.delete(key);
    answers.set(key, answer);
    if (answers.size > KEPT) answers.delete(answers.keys().next().value);
    return answer;
  };
}

/** What to say in place of an answer that cannot be shown, or undefined. */
export const absent = (answer) =>
  answer ? answer.missing : "Waiting for the data… If the kernel has restarted, run the cell again.";

/** Returns a function that calls `draw(...values)` when a value differs from the last call's. */
export function whenChanged(draw) {
  let last;
  return (...values) => {
    if (last?.every((value, index) => value === values[index])) return;
    last = values;
    draw(...values);
  };
}
