// Stacked bars of usage over time. The legend has the span's sums, or those of the bar that is pointed at.

import { roundedUp } from "./charts.js";
import { element, sum, update } from "./elements.js";
import { barName, tickName } from "./usage_spans.js";

const MARGIN = { left: 46, right: 2, top: 8, bottom: 18 };
const TICK_PX = 70;
const WIDEST_BAR_PX = 56;

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

export class UsagePlot {
  #shown = null;
  #pointed = null;

  constructor(card) {
    const parts = ["h2", ".note", "svg", ".legend"].map((each) => card.querySelector(each));
    [this.title, this.note, this.svg, this.legend] = parts;
    this.svg.addEventListener("pointermove", (event) => this.#point(this.#barAt(event.clientX)));
    this.svg.addEventListener("pointerleave", () => this.#point(null));
    this.svg.addEventListener("blur", () => this.#point(null));
    this.svg.addEventListener("keydown", (event) => this.#step(event));
    new ResizeObserver(() => this.#draw()).observe(card);
  }

  // It takes { starts, series, period, measure, spanName }.
  show(shown) {
    this.#shown = shown;
    this.#point(null);
  }

  #barAt(clientX) {
    const { left, width } = this.svg.getBoundingClientRect();
    const share = (clientX - left - MARGIN.left) / (width - MARGIN.left - MARGIN.right);
    return Math.floor(share * this.#shown?.starts.length);
  }

  #step(event) {
    const bar = this.#pointed;
    const bars = { ArrowLeft: (bar ?? Infinity) - 1, ArrowRight: (bar ?? -1) + 1, Home: 0, End: Infinity };
    if (!(event.key in bars)) return;
    event.preventDefault();
    this.#point(bars[event.key]);
  }

  #point(bar) {
    if (!this.#shown) return;
    this.#pointed = bar === null ? null : Math.max(0, Math.min(this.#shown.starts.length - 1, bar));
    this.#draw();
  }

  #draw() {
    if (!this.#shown) return;
    const [{ starts, series, period, measure, spanName }, bar] = [this.#shown, this.#pointed];
    const figureOf = ({ values }) => (bar === null ? sum(values, Number) : values[bar]);
    const when = bar === null ? spanName : `${barName(starts[bar], period)}, UTC`;
    this.title.textContent = `${measure.title} by ${period}`;
    this.note.textContent = `${when}: ${measure.format(sum(series, figureOf))}`;
    const entry = (each) => [
      element("span", { title: each.name }, each.name),
      element("b", {}, measure.format(figureOf(each))),
    ];
    update(this.legend, series.map((each) => element("div", { class: each.tone }, ...entry(each))));
    const figures = series.map((each) => `${each.name} ${measure.format(figureOf(each))}`);
    this.svg.ariaValueText = `${when}: ${figures.join(", ")}`;
    [this.svg.ariaValueMin, this.svg.ariaValueNow, this.svg.ariaValueMax] = [0, bar ?? 0, starts.length - 1];
    const box = this.svg.getBoundingClientRect();
    if (box.width) this.svg.replaceChildren(...plot(this.#shown, bar, box));
  }
}

function plot({ starts, series, period, measure }, pointed, { width, height }) {
  const highest = Math.max(...starts.map((_, bar) => sum(series, ({ values }) => values[bar])));
  const top = roundedUp(highest || 1);
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const step = (right - left) / starts.length;
  const barWidth = Math.min(WIDEST_BAR_PX, step * 0.8);
  const middle = (bar) => left + step * (bar + 0.5);
  const y = (value) => bottom - ((bottom - MARGIN.top) * value) / top;
  const label = (atX, atY, anchor, text) => element("text", { x: atX, y: atY, "text-anchor": anchor }, text);
  const block = (tone, bar, wide, low, high) =>
    element("rect", { class: tone, x: middle(bar) - wide / 2, width: wide, y: y(high), height: y(low) - y(high) });

  const parts = pointed === null ? [] : [block("pointed", pointed, step, 0, top)];
  for (const value of [0, top / 2, top]) {
    parts.push(element("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }));
    if (highest || !value) parts.push(label(left - 6, y(value) + 3.5, "end", short(value)));
  }
  if (!highest) parts.push(label((left + right) / 2, y(top / 2) - 12, "middle", `No ${measure.title.toLowerCase()}`));
  starts.forEach((start, bar) => {
    const hasTick = bar % Math.ceil(TICK_PX / step) === 0 && middle(bar) < right - TICK_PX / 4;
    if (hasTick) parts.push(label(middle(bar), height - 2, "middle", tickName(start, period)));
    let low = 0;
    for (const { tone, values } of series.filter((each) => each.values[bar])) {
      parts.push(block(tone, bar, barWidth, low, (low += values[bar])));
    }
  });
  return parts;
}
