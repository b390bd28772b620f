// Long names, cut so that what differs between them stays in view.

import { element } from "./elements.js";

const MOST_KEPT = 12;

export const withoutScheme = (url) => url.replace(/^http:\/\//, "");

// Gives a function that shows a name in parts. Every second one tells it from some other name, and style.css cuts
// only those in between.
export function namer(names) {
  const sorted = [...new Set(names)].sort();
  const sharedWithNext = sorted.map((name, index) => shared(name, sorted[index + 1]));
  return (name) => {
    const parts = [];
    let shown = 0;
    for (const at of placesOfDifference(sharedWithNext, sorted.indexOf(name))) {
      if (at < shown) continue;
      const start = at - name.slice(shown, at).match(/[^\W_]{0,6}$/)[0].length;
      const end = Math.min(start + MOST_KEPT, at + name.slice(at).match(/^.?[^\W_]*/su)[0].length);
      parts.push(name.slice(shown, start), name.slice(start, end));
      shown = end;
    }
    parts.push(name.slice(shown));
    const attributes = { class: "long-name", title: name, "aria-label": name }; // Else its parts are read as words.
    return element("span", attributes, ...parts.map((part) => element("span", {}, part)));
  };
}

// In a sorted list, two names share as much as the least alike neighbours between them.
function placesOfDifference(sharedWithNext, index) {
  const places = new Set();
  for (const side of [sharedWithNext.slice(0, index).reverse(), sharedWithNext.slice(index, -1)]) {
    let least = Infinity;
    for (const length of side) places.add((least = Math.min(least, length)));
  }
  return places.size ? [...places].sort((a, b) => a - b) : [0];
}

function shared(name, other = "") {
  let length = 0;
  while (length < name.length && name[length] === other[length]) length++;
  return length;
}
