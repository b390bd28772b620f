// Long names, cut so that what differs between them stays in view.

import { element } from "./elements.js";

const MOST_KEPT = 12;

export const withoutScheme = (url) => url.replace(/^http:\/\//, "");

// Gives a function that shows a name in three parts. The middle one tells it from the name most like it, and
// style.css cuts only the other two.
export function namer(names) {
  const sorted = [...new Set(names)].sort();
  const differsAt = new Map(
    sorted.map((name, index) => [name, Math.max(shared(name, sorted[index - 1]), shared(name, sorted[index + 1]))]),
  );
  return (name) => {
    const at = differsAt.get(name) ?? 0;
    const start = at - name.slice(0, at).match(/[^\W_]{0,6}$/)[0].length;
    const end = Math.min(start + MOST_KEPT, at + name.slice(at).match(/^[^\W_]*/)[0].length);
    const parts = [name.slice(0, start), name.slice(start, end), name.slice(end)];
    return element("span", { class: "long-name", title: name }, ...parts.map((part) => element("span", {}, part)));
  };
}

function shared(name, other = "") {
  let length = 0;
  while (length < name.length && name[length] === other[length]) length++;
  return length;
}
