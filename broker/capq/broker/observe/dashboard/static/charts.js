// The four charts of the history.
// Pointing at one, or the arrow keys, show that moment's values in all of them.

import { count, element, percent, seconds, update } from "./elements.js";

const SHORTEST_SPAN_S = 30;
const STEP_S = 2; // The samples are this far apart.
const MARGIN = { left: 46, right: 2, top: 8, bottom: 18 };
const SHORTEST_AXIS_S = 0.01;

const use = (sample) => (sample.capacity ? sample.in_flight / sample.capacity : null);
const batchUse = (sample) => (sample.capacity ? sample.batch_in_flight / sample.capacity : null);
const timings = (name) => [
  { name: "mean", tone: "blue", value: (sample) => sample.recent[`${name}_mean_s`] },
  { name: "~p95", tone: "violet", value: (sample) => sample.recent[`${name}_p95_s`] },
];
// The others count a wait only once it ends in a grant.
const OLDEST = { name: "oldest", tone: "warning", value: (sample) => (sample.waiting ? sample.longest_wait_s : null) };
const CHARTS = [
  { title: "Queue wait", format: seconds, lines: [...timings("queue_wait"), OLDEST], empty: "No grants" },
  { title: "Time to first token", format: seconds, lines: timings("first_token"), empty: "No streamed answers" },
  {
    title: "Slot use",
    format: percent,
    lines: [
      { name: "in use", tone: "blue", value: use },
      { name: "batch", tone: "violet", value: batchUse, when: (sample) => sample.batch_in_flight },
    ],
    aside: (sample) => `${count(sample.in_flight)} of ${count(sample.capacity)}`,
    empty: "No replica is up",
  },
  {
    title: "Cache hits",
    format: percent,
    lines: [{ name: "of prompt tokens", tone: "good", value: (sample) => sample.recent.cache_hits }],
    empty: "No answers with usage",
  },
];

export class Charts {
  #samples = [];
  #pointedAge = null;

  constructor(parent) {
    this.cards = CHARTS.map((chart) => {
      const when = element("span", { class: "note" });
      const legend = element("div", { class: "legend" });
      const svg = element("svg", { role: "slider", tabindex: 0, "aria-label": `${chart.title} over time` });
      const heading = element("div", { class: "heading" }, element("h2", {}, chart.title), when);
      parent.append(element("article", {}, heading, legend, svg));
      svg.addEventListener("pointermove", (event) => this.#point(svg, event.clientX));
      svg.addEventListener("pointerleave", () => this.#point(svg, null));
      svg.addEventListener("blur", () => this.#point(svg, null));
      svg.addEventListener("keydown", (event) => this.#step(event));
      return { chart, when, legend, svg };
    });
    addEventListener("resize", () => this.#draw());
  }

  show(samples) {
    this.#samples = samples;
    this.#draw();
  }

  get #span() {
    return Math.max(SHORTEST_SPAN_S, this.#samples[0]?.age_s ?? 0);
  }

  #point(svg, clientX) {
    const { right, width } = svg.getBoundingClientRect();
    const share = (right - MARGIN.right - clientX) / (width - MARGIN.left - MARGIN.right);
    this.#pointedAge = clientX === null ? null : share * this.#span;
    this.#draw();
  }

  #step(event) {
    const age = this.#pointedAge ?? 0;
    const ages = { ArrowLeft: age + STEP_S, ArrowRight: age - STEP_S, Home: Infinity, End: 0 };
    if (!(event.key in ages)) return;
    event.preventDefault();
    this.#pointedAge = Math.max(0, Math.min(this.#samples[0]?.age_s ?? 0, ages[event.key]));
    this.#draw();
  }

  #draw() {
    const [span, samples] = [this.#span, this.#samples];
    const distance = (sample) => Math.abs(sample.age_s - (this.#pointedAge ?? 0));
    const shown = [...samples].sort((a, b) => distance(a) - distance(b))[0];
    const pointed = this.#pointedAge === null ? undefined : shown;
    for (const { chart: whole, when, legend, svg } of this.cards) {
      const chart = { ...whole, lines: whole.lines.filter((line) => !line.when || samples.some(line.when)) };
      when.textContent = pointed ? `${Math.round(pointed.age_s)} s ago` : "";
      update(legend, legendOf(chart, shown));
      const figures = [...legend.children].map((each) => each.textContent).join(", ");
      svg.ariaValueText = `${when.textContent || "now"}: ${figures}`;
      [svg.ariaValueMin, svg.ariaValueNow, svg.ariaValueMax] = [-span, -(pointed?.age_s ?? 0), 0].map(Math.round);
      svg.replaceChildren(...plot(chart, samples, span, pointed, svg.getBoundingClientRect()));
    }
  }
}

function legendOf(chart, sample) {
  const entries = chart.lines.map(({ name, tone, value }) => {
    const figure = element("b", {}, chart.format(sample ? value(sample) : null));
    return element("div", { class: tone }, figure, ` ${name}`);
  });
  return chart.aside && sample ? [...entries, element("span", {}, chart.aside(sample))] : entries;
}

function plot(chart, samples, span, pointed, { width, height }) {
  const values = chart.lines.flatMap(({ value }) => samples.map(value)).filter((value) => value !== null);
  const top = chart.format === percent ? 1 : roundedUp(Math.max(SHORTEST_AXIS_S, ...values));
  const [left, right, bottom] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const x = (age) => right - ((right - left) * age) / span;
  const y = (value) => bottom - (bottom - MARGIN.top) * Math.min(1, value / top);
  const label = (atX, atY, anchor, text) => element("text", { x: atX, y: atY, "text-anchor": anchor }, text);

  const parts = [0, top / 2, top].flatMap((value) => [
    element("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
    label(left - 6, y(value) + 3.5, "end", value ? chart.format(value) : "0"),
  ]);
  parts.push(label(left, height - 2, "start", `${seconds(Math.round(span))} ago`));
  parts.push(label(right, height - 2, "end", "now"));
  if (values.length === 0) {
    parts.push(label((left + right) / 2, y(top / 2) - 12, "middle", samples.length ? chart.empty : "No samples yet"));
  }
  for (const { tone, value } of [...chart.lines].reverse()) {
    const paths = runs(samples, value).flatMap((run) => {
      const points = run.map((sample) => `${x(sample.age_s).toFixed(1)},${y(value(sample)).toFixed(1)}`);
      const line = `M${points[0]} L${points.join(" ")}`;
      const area = `${line} V${bottom} H${x(run[0].age_s)} Z`;
      return [element("path", { class: "area", d: area }), element("path", { class: "line", d: line })];
    });
    parts.push(element("g", { class: tone }, ...paths));
  }
  if (pointed) {
    const at = x(pointed.age_s);
    parts.push(element("line", { class: "cursor", x1: at, x2: at, y1: MARGIN.top, y2: bottom }));
  }
  return parts;
}

// Where nothing was measured the line breaks, since a zero there would be false.
function runs(samples, value) {
  const found = [[]];
  for (const sample of samples) {
    if (value(sample) === null) found.push([]);
    else found.at(-1).push(sample);
  }
  return found.filter((run) => run.length);
}

// To a number whose half is round too.
export function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 6].find((step) => step * power >= value) ?? 10);
}
