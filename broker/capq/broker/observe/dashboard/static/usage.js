// The usage page. Its address holds what is chosen, so that a report can be linked to.

import { call } from "./broker.js";
import { element, update, withCode } from "./elements.js";
import { storeFinding } from "./suspects.js";
import { UsagePlot } from "./usage_plot.js";
import { MEASURES, Report } from "./usage_reports.js";
import { dateOf, spanName, spanOf } from "./usage_spans.js";
import { showBudgets, showSums } from "./usage_tables.js";

const REFRESH_MS = 60_000;
const RETRY_MS = 3000;
const ROWS_WITHOUT_FILTER = 12;
const NO_STORE =
  "It keeps no usage and no budgets. Start it with `--store`, and give elected brokers one PostgreSQL database.";

const byId = (id) => document.getElementById(id);
const plot = new UsagePlot(byId("plot"));
const buttons = [...document.querySelectorAll("button[name]")];
const dates = [...byId("dates").querySelectorAll("input")];
const chosen = choicesInAddress();
let status, report, timer;
let showTable = () => {};
let latestLoad = 0;

function choicesInAddress() {
  const given = new URLSearchParams(location.search);
  const choices = { span: "month", from: given.get("from") ?? "", to: given.get("to") ?? "" };
  for (const { name, value } of buttons) if (given.get(name) === value) choices[name] = value;
  return choices;
}

// A report costs the store much, so a change of measure keeps it. Only a refresh asks for the status again.
async function load({ keepsStatus = false, keepsReport = false } = {}) {
  const number = ++latestLoad;
  const isLatest = () => number === latestLoad;
  clearTimeout(timer);
  if (!keepsReport) report = report?.abandon();
  showChoices();
  let isWell = false;
  try {
    if (!(keepsStatus && status)) {
      status = undefined;
      const answer = await call("GetStatus");
      if (!isLatest()) return;
      status = { ...answer, at: new Date() };
    }
    isWell = showStatus() && (await showReport(isLatest)) && !storeFinding(status);
  } catch (error) {
    if (!isLatest()) return;
    report = undefined;
    if (!status) showLink("severe", "Away");
    byId("budgets").hidden ||= !status;
    showMessage("Usage cannot be shown", `${error.message} This page keeps trying.`);
  }
  if (isLatest()) timer = setTimeout(refresh, isWell ? REFRESH_MS : RETRY_MS);
}

function refresh() {
  if (document.hidden) document.addEventListener("visibilitychange", refresh, { once: true });
  else load();
}

// Says whether this broker can report.
function showStatus() {
  const trouble = storeFinding(status);
  const canReport = Boolean(status.store) && !status.standby;
  byId("notice").hidden = !trouble;
  update(byId("notice"), trouble ? [element("b", {}, trouble.text), " ", ...withCode(trouble.advice)] : []);
  byId("choices").hidden = byId("budgets").hidden = !canReport;
  if (status.standby) {
    showLink("warning", "Standby");
    const who = status.leader ? `${status.leader} leads: open that broker's dashboard.` : "No broker leads yet.";
    showMessage("This broker is a standby", `Only the leader knows the latest usage. ${who}`);
  } else if (!status.store) {
    showLink("quiet", "No store");
    showMessage("This broker has no store", ...withCode(NO_STORE));
  } else {
    showLink(trouble ? "severe" : "good", `As of ${status.at.toISOString().slice(11, 16)} UTC`);
    showBudgets(status, budgetFilter());
  }
  return canReport;
}

async function showReport(isLatest) {
  press("by", grouping());
  const span = spanOf(chosen);
  if (!span) {
    showMessage("Choose two dates", "The first must not be after the second, or in a month to come.");
    return true;
  }
  report ??= new Report(span, grouping());
  byId("plot").ariaBusy = byId("sums").ariaBusy = "true";
  if (byId("sums").hidden && !byId("message").textContent) showMessage("Adding up…");
  const sums = await report.sums();
  if (!isLatest()) return false;
  if (sums.rows.length === 0) {
    showMessage("No usage in this span", `No request ended in ${spanName(sums)}.`);
    return true;
  }

  const hasSpend = sums.rows.some((row) => row.spend);
  const wanted = chosen.show ?? "spend";
  const show = wanted === "spend" && !hasSpend ? "tokens" : wanted;
  const [measure, { by }] = [MEASURES[show], report];
  buttons.find(({ value }) => value === "spend").disabled = !hasSpend;
  press("show", show);
  const most = Math.max(sums.rows.length, by === "tenant" ? status.tenants.length : 0);
  byId("filter").hidden = most <= ROWS_WITHOUT_FILTER && !byId("filter").value;
  showTable = () => showSums(sums.rows, by, measure, byId("filter").value);
  showTable();
  byId("message").hidden = true;
  byId("sums").hidden = byId("plot").hidden = false;
  byId("sums").ariaBusy = "false";

  const overTime = await report.overTime(measure);
  if (!isLatest()) return false;
  plot.show({ ...overTime, period: span.period, measure, spanName: spanName(sums) });
  byId("plot").ariaBusy = "false";
  return true;
}

const grouping = () => chosen.by ?? (status.tenants.length ? "tenant" : "model");
const budgetFilter = () => (grouping() === "tenant" ? byId("filter").value : "");

function press(name, value) {
  for (const button of buttons) if (button.name === name) button.ariaPressed = String(button.value === value);
}

function showChoices() {
  press("span", chosen.span);
  byId("dates").hidden = chosen.span !== "dates";
  for (const input of dates) if (input.value !== chosen[input.name]) input.value = chosen[input.name];
}

function showLink(tone, word) {
  byId("link").className = `badge ${tone}`;
  update(byId("link"), [word]);
}

function showMessage(title, ...words) {
  update(byId("message"), [element("b", {}, title), ...words]);
  byId("message").hidden = false;
  byId("plot").hidden = byId("sums").hidden = true;
}

function choose({ target: { name, value } }) {
  const before = spanOf(chosen);
  chosen[name] = value;
  if (name === "span") {
    const seed = value === "dates" && before;
    [chosen.from, chosen.to] = seed ? [dateOf(before.start), dateOf(before.end - 1)] : ["", ""];
  }
  if (name === "by") byId("filter").value = "";
  const address = new URL(document.URL);
  address.search = new URLSearchParams(Object.entries(chosen).filter(([, each]) => each));
  history.replaceState(null, "", address);
  load({ keepsStatus: true, keepsReport: name === "show" });
}

for (const button of buttons) button.addEventListener("click", choose);
for (const input of dates) {
  input.addEventListener("change", (event) => input.value && input.validity.valid && choose(event));
}
byId("filter").addEventListener("input", () => {
  showTable();
  if (status) showBudgets(status, budgetFilter());
});
load();
