// Asks for usage in ways whose answers stay small, however many tenants there are.

import { call } from "./broker.js";
import { count, money } from "./elements.js";
import { barStarts } from "./usage_spans.js";

const PATIENCE_MS = 60_000;
const MOST_SERIES = 6;
const MOST_CELLS = 2000; // Up to this, one report of all groups costs the store less than two narrower ones.
const LONGEST_NAME = 1200; // In a URL, which the broker takes up to 8 kB.

export const MEASURES = {
  spend: { title: "Spend", format: money, of: (row) => row.spend },
  tokens: { title: "Tokens", format: count, of: (row) => row.prompt_tokens + row.output_tokens },
  requests: { title: "Requests", format: count, of: (row) => row.requests },
};

export const nameOf = (row, by) => row[by] || `(no ${by})`;
const labelOf = (row, by) => (by === "key" && row.tenant ? `${row.tenant}: ${nameOf(row, by)}` : nameOf(row, by));
const fieldsOf = (by) => (by === "key" ? ["tenant", "key"] : [by]);
const identity = (row, by) => JSON.stringify(fieldsOf(by).map((field) => row[field]));

// The usage of one span by one grouping. It keeps its answers, so that another measure seldom needs new ones.
export class Report {
  #answers = new Map();
  #unwanted = new AbortController();

  constructor(span, by) {
    Object.assign(this, { span, by });
  }

  abandon() {
    this.#unwanted.abort();
  }

  // Gives { start, end, rows }, with a row for each group.
  sums() {
    return this.#ask(fieldsOf(this.by));
  }

  // Gives the bars' starts, and { name, tone, values } for each of the largest groups and for all others.
  async overTime(measure) {
    const [{ by, span }, { rows: groups }] = [this, await this.sums()];
    const starts = barStarts(span);
    const largest = groups
      .filter((row) => measure.of(row) && encodeURIComponent(row[by]).length <= LONGEST_NAME)
      .sort((a, b) => measure.of(b) - measure.of(a))
      .slice(0, MOST_SERIES);
    const isSmall = groups.length * starts.length <= MOST_CELLS || largest.length === groups.length;
    const detailed = [span.period, ...fieldsOf(by)];
    const all = (await this.#ask(isSmall ? detailed : [span.period])).rows;
    const named = largest.map((row) => row[by]);
    const some = isSmall || !named.length ? all : (await this.#ask(detailed, named)).rows;

    const valuesOf = (rows) => {
      const values = new Map(starts.map((start) => [start, 0]));
      for (const row of rows) values.set(row.start, values.get(row.start) + measure.of(row));
      return starts.map((start) => values.get(start));
    };
    const series = largest.map((group, index) => {
      const own = some.filter((row) => identity(row, by) === identity(group, by));
      return { name: labelOf(group, by), tone: `series-${index}`, values: valuesOf(own) };
    });
    const others = groups.filter(measure.of).length - largest.length;
    if (others) {
      const rest = (total, bar) => Math.max(0, series.reduce((left, { values }) => left - values[bar], total));
      const name = `${count(others)} other${others === 1 ? "" : "s"}`;
      series.push({ name, tone: "others", values: valuesOf(all).map(rest) });
    }
    return { starts, series };
  }

  #ask(groupBy, names = []) {
    const fields = [
      ["query.start", this.span.start],
      ["query.end", this.span.end],
      ...groupBy.map((each) => ["query.group_by", each]),
      ...names.map((each) => [`query.${this.by}s`, each]),
    ];
    const key = JSON.stringify(fields);
    if (!this.#answers.has(key)) this.#answers.set(key, call("GetUsage", fields, PATIENCE_MS, this.#unwanted.signal));
    return this.#answers.get(key).then((answer) => answer.table);
  }
}
