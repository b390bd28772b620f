// Asks the broker once a second, and hands each answer to the part of the page that shows it.

import { showBatches } from "./batches.js";
import { call } from "./broker.js";
import { Charts } from "./charts.js";
import { fillChoices, update } from "./elements.js";
import { explain, refreshExplanation } from "./explanation.js";
import { Requests } from "./requests.js";
import { showHeadline, showSuspects } from "./suspects.js";
import { MOST_ROWS, showDevices, showFrontends, showPools, showReplicas, showTargets, showTenants } from "./tables.js";

const REFRESH_MS = 1000;
const REPLICAS_WITHOUT_FILTER = 12;

const byId = (id) => document.getElementById(id);
const charts = new Charts(byId("charts"));
const requests = new Requests(refresh, explain);
let pool = new URLSearchParams(location.search).get("pool") ?? "";
let latestRefresh = 0;
let answeredAt = null;
let timer;

async function refresh() {
  const number = ++latestRefresh;
  clearTimeout(timer);
  if (document.hidden && answeredAt) return; // A forgotten tab costs the broker nothing.
  const [answers] = await Promise.all([ask().catch((error) => error), refreshExplanation()]);
  if (number !== latestRefresh) return;
  timer = setTimeout(refresh, REFRESH_MS);
  if (answers instanceof Error) showAbsence(answers);
  else show(answers);
}

async function ask() {
  try {
    const [status, { samples }, listed, frontends] = await Promise.all([
      call("GetStatus", { pool }),
      call("GetHistory", { pool }),
      requests.ask(pool),
      call("ListFrontends", { page_size: MOST_ROWS }),
    ]);
    return { status, samples, listed, frontends };
  } catch (error) {
    if (pool && error.status === 404) return { status: await call("GetStatus"), lacksPool: true };
    throw error;
  }
}

function show({ status, samples, listed, frontends, lacksPool }) {
  answeredAt = new Date();
  fillChoices(byId("pool"), "All pools", status.pool_names, undefined, pool);
  byId("pool").hidden = status.pool_names.length < 2 && !pool;
  document.querySelector("main").hidden = Boolean(lacksPool);
  if (lacksPool) return showLink("warning", "No such pool", `There is no pool named ${pool}. Choose another above.`);
  showRole(status);
  const replicas = replicasOf(status.pools);
  showHeadline(byId("headline"), status);
  showSuspects(byId("suspects"), status, replicas);
  charts.show(samples);
  showPools(status.pools, status.findings);
  byId("replica-filter").hidden = replicas.length <= REPLICAS_WITHOUT_FILTER && !byId("replica-filter").value;
  showReplicas(replicas, status.findings, byId("replica-filter").value);
  showBatches(status);
  showDevices(status.devices);
  showTargets(status.targets);
  showTenants(status.tenants, status.findings);
  showFrontends(frontends);
  requests.show(listed, status.tenants, replicas, frontends.total > 1);
}

function showRole(status) {
  if (status.standby && status.election_trouble) {
    const why = `the election cannot be held: ${status.election_trouble}`;
    showLink("severe", "No election", `This broker is a standby; ${why}`);
  } else if (status.standby) {
    const who = status.leader ? `${status.leader} leads: open that broker's dashboard` : "No broker leads yet";
    showLink("warning", "Standby", `This broker is a standby and sees no requests. ${who}.`);
  } else if (status.recovering) {
    showLink("warning", "Starting", "The broker has just started, and grants nothing for a few seconds.");
  } else {
    showLink("good", "Live", "");
  }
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

function showAbsence(error) {
  const since = answeredAt ? ` The figures below are from ${answeredAt.toLocaleTimeString()}.` : "";
  showLink("severe", "Away", `${error.message}${since} Trying again every second.`);
}

function showLink(tone, word, notice) {
  byId("link").className = `badge ${tone}`;
  update(byId("link"), [word]);
  Object.assign(byId("notice"), { className: tone, hidden: !notice });
  update(byId("notice"), [notice]);
  document.querySelector("main").classList.toggle("stale", word === "Away");
  document.title = notice ? `capq: ${word.toLowerCase()}` : "capq";
}

byId("pool").addEventListener("change", ({ target }) => {
  pool = target.value;
  const address = new URL(document.URL);
  address.search = pool ? new URLSearchParams({ pool }) : "";
  history.replaceState(null, "", address);
  byId("replica-filter").value = "";
  requests.changePool();
  refresh();
});
byId("explanation").addEventListener("close", () => requests.resume());
byId("lookup").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.value.trim()) return;
  event.preventDefault(); // The same key would else press the dialog's Close.
  explain(event.target.value.trim());
});
byId("replica-filter").addEventListener("input", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
