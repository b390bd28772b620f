// The usage page's tables: the sums of each group, and the tenants' budgets.

import { NONE, count, money, plural, sum, update, withCode } from "./elements.js";
import { MOST_ROWS, budgetMeter, fill, spentShare } from "./tables.js";
import { MEASURES, nameOf } from "./usage_reports.js";
import { dateOf } from "./usage_spans.js";

const SUMS = ["requests", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests", "spend"];

const matches = (filter, ...names) => names.join(" ").toLowerCase().includes(filter.trim().toLowerCase());

// A figure that includes estimates has a mark.
const figure = (title, kind, format, of, hint = "") => ({
  title,
  kind: `number ${kind}`,
  hint,
  cell: (row) => `${row.estimated_requests ? "~" : ""}${format(of(row))}`,
});

function sumColumns(by, measure, hasSpend) {
  const [tokensKind, spendKind] = measure === MEASURES.spend ? ["wide", ""] : ["", "wide"]; // A phone shows one.
  const title = by[0].toUpperCase() + by.slice(1);
  return [
    { title, cell: (row) => row.title ?? nameOf(row, by) },
    { title: "Tenant", kind: "wide", cell: (row) => row.tenant ?? "", when: (row) => by === "key" && row.tenant },
    { title: "Requests", kind: "number", cell: (row) => count(row.requests) },
    {
      title: "Estimated",
      kind: "number wide",
      hint: "Requests for which no engine gave the tokens",
      cell: (row) => (row.estimated_requests ? count(row.estimated_requests) : NONE),
      when: (row) => row.estimated_requests,
    },
    figure("Prompt", "wide", count, (row) => row.prompt_tokens, "Tokens, with the cached ones"),
    figure("Cached", "detail", count, (row) => row.cached_tokens, "Tokens of prompts"),
    figure("Output", "wide", count, (row) => row.output_tokens, "Tokens"),
    figure("Tokens", tokensKind, count, MEASURES.tokens.of, "Of prompts and answers"),
    ...(hasSpend ? [figure("Spend", spendKind, money, MEASURES.spend.of, "In the currency of the prices")] : []),
  ];
}

function together(title, rows) {
  return { title, ...Object.fromEntries(SUMS.map((key) => [key, sum(rows, (row) => row[key])])) };
}

export function showSums(groups, by, measure, filter) {
  const rows = groups.filter((row) => matches(filter, nameOf(row, by), row.tenant));
  rows.sort((a, b) => measure.of(b) - measure.of(a));
  const [total, rest] = [together("Total", rows), rows.slice(MOST_ROWS)];
  const shown = [total, ...rows.slice(0, MOST_ROWS)];
  if (rest.length) shown.push(together(plural(rest.length, "other"), rest));
  const hasSpend = groups.some((row) => row.spend);
  const note = rows.length < groups.length ? `${count(rows.length)} of ${plural(groups.length, by)}` : "";
  const columns = sumColumns(by, measure, hasSpend);
  const section = fill("sums", columns, shown, note, (row) => ({ class: row === total ? "total" : "" }));

  const estimated = total.estimated_requests;
  const lacksTenants = (by === "tenant" || by === "key") && groups.every((row) => !row.tenant);
  const remarks = [
    estimated && `~ includes estimates: no engine gave the tokens of ${plural(estimated, "request")}.`,
    !hasSpend && "None of this usage had a price. To see spend, set `prices`.",
    lacksTenants && "No request named a tenant. Try Model or Pool.",
  ].filter(Boolean);
  update(section.querySelector(".footnote"), withCode(remarks.join(" ")));
  section.querySelector(".footnote").hidden = remarks.length === 0;
}

const amount = (title, key, kind, hint = "") => ({
  title,
  kind: `number ${kind}`,
  hint,
  cell: ({ budget }) => (budget.is_money ? money : count)(budget[key]),
});

const BUDGET_COLUMNS = [
  { title: "Tenant", cell: (tenant) => tenant.name },
  { title: "Used", cell: budgetMeter },
  amount("Spent", "spent", "wide"),
  amount("Reserved", "reserved", "detail", "The most that its running requests could still cost"),
  amount("Budget", "limit", ""),
  { title: "Of", cell: ({ budget }) => `${budget.is_money ? "spend" : "tokens"} a ${budget.per}` },
  { title: "Renews", kind: "wide", hint: "At midnight, UTC", cell: ({ budget }) => dateOf(budget.renews_at) },
];

export function showBudgets({ tenants, store }, filter) {
  const all = tenants.filter((tenant) => tenant.budget);
  const rows = all.filter((tenant) => matches(filter, tenant.name)).sort((a, b) => spentShare(b) - spentShare(a));
  let note = "In each budget's own period, whatever the span above";
  if (store.is_unread) note = "Not known, since the broker has not read the store";
  else if (!all.length) note = tenants.length ? "No tenant has one" : "None, since there are no tenants";
  else if (!rows.length) note = "None matches the filter";
  else if (rows.length > MOST_ROWS) note = `The ${MOST_ROWS} most used of ${count(rows.length)}`;
  fill("budgets", BUDGET_COLUMNS, rows.slice(0, MOST_ROWS), note);
}
