// Builds the page's elements, and puts numbers into words. Text goes in only as text nodes.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "rect", "text"]);
export const NONE = "–";

export function element(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Gives `parent` these children, but keeps the old ones that are equal, and so a selection or the focus.
export function update(parent, children) {
  const wanted = children.map((child) => (typeof child === "string" ? document.createTextNode(child) : child));
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old.cloneNode(false).isEqualNode(child.cloneNode(false))) update(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
}

// A column is { title, cell(row), kind?, hint?, when?(row) }. With `when`, it is shown only if a row passes.
export function fillTable(table, columns, rows, rowAttributes = () => ({})) {
  const shown = columns.filter(({ when }) => !when || rows.some(when));
  const header = ({ title, kind = "", hint = "" }) => element("th", { class: kind, title: hint }, title);
  const cell = (column, row) => {
    const content = column.cell(row);
    const title = typeof content === "string" && content.length > 20 ? content : ""; // it may be cut
    return element("td", { class: column.kind ?? "", title }, content);
  };
  const lines = rows.map((row) => element("tr", rowAttributes(row), ...shown.map((each) => cell(each, row))));
  table.hidden = rows.length === 0;
  update(table, [element("thead", {}, element("tr", {}, ...shown.map(header))), element("tbody", {}, ...lines)]);
}

// Fills a menu whose first entry chooses nothing. What is chosen stays in it, though it may be gone from `values`.
export function fillChoices(select, anything, values, label = (value) => value, chosen = select.value) {
  const listed = chosen && !values.includes(chosen) ? [...values, chosen] : values;
  const options = listed.map((value) => element("option", { value }, label(value)));
  update(select, [element("option", { value: "" }, anything), ...options]);
  if (select.value !== chosen) select.value = chosen;
}

export const toned = (tone, text) => element("span", { class: tone }, text);
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
export const badge = (tone, text) => toned(`badge ${tone}`, text);

export function meter(tone, share, text) {
  const fill = element("div", { class: "fill" });
  fill.style.width = percent(Math.min(1, share || 0));
  const track = element("div", { class: "track" }, fill);
  return element("div", { class: `meter ${tone}` }, track, element("span", {}, text));
}

export const count = (value) => (value === null ? NONE : Math.round(value).toLocaleString("en"));
export const percent = (share) => (share === null ? NONE : `${Math.round(share * 100)}%`);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (rows, value) => rows.reduce((total, row) => total + value(row), 0);

// It has no currency, since prices name none. Small sums keep two digits that are not zero.
export function money(value) {
  const digits = value > 0 ? Math.min(8, Math.max(2, 1 - Math.floor(Math.log10(value)))) : 2;
  return value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: digits });
}

export function seconds(value) {
  if (value === null) return NONE;
  if (value < 0.9995) return `${Math.round(value * 1000)} ms`;
  return value < 120 ? `${Number(value.toFixed(1))} s` : `${Math.round(value / 60)} min`;
}

export function rate(number, activity) {
  const perSecond = number / Math.max(1, activity.span_s);
  return perSecond < 100 ? perSecond.toFixed(1) : count(perSecond);
}
