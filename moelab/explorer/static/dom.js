// Making elements. Strings only ever become text nodes, so a user's text is never parsed as HTML.

/** `el("b.busy", { title: "x" }, "text", child)`. Properties are optional; false and null children are skipped. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, dataset, ...properties } = children.shift();
    for (const [key, value] of Object.entries(style ?? {})) node.style.setProperty(key, value);
    Object.assign(node.dataset, dataset);
    Object.assign(node, properties);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return node;
}

/** A box beside the pointer that stays inside `root`, which has the class `moelab`. */
export function tooltip(root) {
  const box = el("div.moelab-tip", { role: "tooltip", hidden: true });
  root.append(box);
  return {
    show(event, ...children) {
      fill(box, ...children).hidden = false;
      const frame = root.getBoundingClientRect();
      const [x, y] = [event.clientX - frame.left, event.clientY - frame.top];
      const below = y + 18 + box.offsetHeight < frame.height;
      box.style.left = `${Math.max(0, Math.min(x + 12, frame.width - box.offsetWidth - 2))}px`;
      box.style.top = `${Math.max(0, below ? y + 18 : y - 10 - box.offsetHeight)}px`;
    },
    hide() {
      box.hidden = true;
    },
  };
}

export const whole = (number) => number.toLocaleString("en-US");
export const digits = (number) => (Number.isFinite(number) ? `${Number(number.toPrecision(3))}` : "none");
export const percent = (share) => (Number.isFinite(share) ? `${digits(100 * share)}%` : "none");
