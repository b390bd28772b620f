// Asks the broker once a second, and hands each answer to the part of the page that shows it.

import { Charts } from "./charts.js";
import { element, update } from "./elements.js";
import { showExplanation, showNoExplanation } from "./explanation.js";
import { showSuspects } from "./suspects.js";
import { MOST_ROWS, showFrontends, showPools, showReplicas, showRequests, showTenants } from "./tables.js";

const REFRESH_MS = 1000;
const PATIENCE_MS = 5000;
const REQUESTS_SHOWN = 12;
const REPLICAS_WITHOUT_FILTER = 12;

const byId = (id) => document.getElementById(id);
const charts = new Charts(byId("charts"));
const chosen = { pool: new URLSearchParams(location.search).get("pool") ?? "", list: "ListRecentRequests" };
let latestRefresh = 0;
let answeredAt = null;
let timer;

class Refused extends Error {}

async function call(method, fields = {}) {
  // Without the page's own credentials, which fetch refuses; the browser sends them anyway.
  const url = new URL(`api/${method}?${new URLSearchParams(fields)}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Refused(`${(await response.text()).slice(0, 300)} (HTTP ${response.status})`);
  return response.json();
}

async function refresh() {
  const number = ++latestRefresh;
  clearTimeout(timer);
  if (document.hidden && answeredAt) return; // a forgotten tab costs the broker nothing
  const answers = await ask().catch((error) => error);
  if (number !== latestRefresh) return;
  timer = setTimeout(refresh, REFRESH_MS);
  if (answers instanceof Error) showAbsence(answers);
  else show(answers);
}

async function ask() {
  const status = await call("GetStatus");
  const pool = status.pools.some(({ name }) => name === chosen.pool) ? chosen.pool : "";
  const [history, requests, frontends] = await Promise.all([
    call("GetHistory", { pool }),
    call(chosen.list, { page_size: REQUESTS_SHOWN, "filter.pool": pool }),
    call("ListFrontends", { page_size: MOST_ROWS }),
  ]);
  return { status, pool, samples: history.samples, requests, frontends };
}

function show({ status, pool, samples, requests, frontends }) {
  answeredAt = new Date();
  if (status.standby && status.election_trouble) {
    showLink("severe", "No election", `This broker is a standby; the election cannot be held: ${status.election_trouble}`);
  } else if (status.standby) {
    const who = status.leader ? `${status.leader} leads: open that broker's dashboard` : "No broker leads yet";
    showLink("warning", "Standby", `This broker is a standby and sees no requests. ${who}.`);
  } else if (status.recovering) {
    showLink("warning", "Starting", "The broker has just started, and grants nothing for a few seconds.");
  } else {
    showLink("good", "Live", "");
  }
  const pools = status.pools.filter(({ name }) => !pool || name === pool);
  const replicas = replicasOf(pools);
  showPoolChoice(status.pools, pool);
  showSuspects(byId("suspects"), status, pools, replicas, samples.at(-1));
  charts.show(samples);
  showPools(pools, status.findings);
  byId("replica-filter").hidden = replicas.length <= REPLICAS_WITHOUT_FILTER && !byId("replica-filter").value;
  showReplicas(replicas, status.findings, byId("replica-filter").value);
  showTenants(status.tenants, status.findings);
  showFrontends(frontends);
  if (isPointingAtRequests()) byId("requests").querySelector(".note").textContent = "Paused while you point at it";
  else showRequests(requests, frontends.total > 1);
}

// A row must not turn into another request just as it is clicked. A touch leaves :hover behind, so it does not count.
function isPointingAtRequests() {
  const selector = matchMedia("(hover: hover)").matches ? "tbody:hover, td :focus-visible" : "td :focus-visible";
  return byId("requests").querySelector(selector) !== null;
}

// A replica in two pools is one row.
function replicasOf(pools) {
  const byUrl = new Map();
  for (const { name, replicas } of pools) {
    for (const replica of replicas) {
      const names = pools.length > 1 ? [byUrl.get(replica.url)?.poolNames, name] : [];
      byUrl.set(replica.url, { ...replica, poolNames: names.filter(Boolean).join(", ") });
    }
  }
  return [...byUrl.values()];
}

function showPoolChoice(pools, pool) {
  const select = byId("pool");
  const options = pools.map(({ name }) => element("option", { value: name }, name));
  update(select, [element("option", { value: "" }, "All pools"), ...options]);
  if (select.value !== pool) select.value = pool;
  select.hidden = pools.length < 2;
}

function showAbsence(error) {
  const what = error instanceof Refused ? `This page was refused: ${error.message}.` : "The broker does not answer.";
  const since = answeredAt ? ` The figures below are from ${answeredAt.toLocaleTimeString()}.` : "";
  showLink("severe", "Away", `${what}${since} Trying again every second.`);
}

function showLink(tone, word, notice) {
  byId("link").className = `badge ${tone}`;
  update(byId("link"), [word]);
  Object.assign(byId("notice"), { className: tone, hidden: !notice });
  update(byId("notice"), [notice]);
  document.querySelector("main").classList.toggle("stale", word === "Away");
  document.title = notice ? `capq: ${word.toLowerCase()}` : "capq";
}

function explain(id) {
  call("Explain", { request_id: id }).then(showExplanation, (error) => showNoExplanation(id, error));
}

byId("pool").addEventListener("change", ({ target }) => {
  chosen.pool = target.value;
  const address = new URL(document.URL);
  address.search = chosen.pool ? new URLSearchParams({ pool: chosen.pool }) : "";
  history.replaceState(null, "", address);
  refresh();
});
byId("lists").addEventListener("click", ({ target }) => {
  if (!target.value) return;
  chosen.list = target.value;
  for (const button of byId("lists").children) button.setAttribute("aria-pressed", button === target);
  refresh();
});
byId("requests").addEventListener("click", ({ target }) => {
  const id = target.closest("tr")?.dataset.id;
  if (id && getSelection().isCollapsed) explain(id);
});
byId("lookup").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.value.trim()) return;
  event.preventDefault(); // or the same key would press the dialog's Close
  explain(event.target.value.trim());
});
byId("replica-filter").addEventListener("input", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
