// The tables: their columns, their order, and how much of a large fleet they show.

import { NONE, badge, count, element, fillTable, meter, percent, plural, rate, seconds, toned } from "./elements.js";
import { namer, withoutScheme } from "./names.js";

// A column's `kind` holds classes of style.css. A phone leaves out `wide` and `detail`; a tablet, only `detail`.

export const MOST_ROWS = 100;
const NEARLY_SPENT = 0.8;

const REPLICA_TONES = { up: "good", down: "severe", ejected: "severe", drained: "quiet", asleep: "quiet" };
for (const phase of ["making way", "going to sleep", "waking"]) REPLICA_TONES[phase] = "blue";

// The word to show in place of "up", for a replica whose turn it is not.
export const restingPhase = ({ state, turn }) => (state === "REPLICA_STATE_UP" && turn?.phase !== "awake" && turn?.phase) || "";
const stateOf = (replica) =>
  (replica.lag && replica.state === "REPLICA_STATE_UP" && "slow") ||
  restingPhase(replica) ||
  replica.state.replace("REPLICA_STATE_", "").toLowerCase();
export const nonzero = (tone, value) => (value ? toned(tone, count(value)) : toned("quiet", "0"));
export const optional = (title, key, kind) => ({ title, kind, cell: (row) => row[key], when: (row) => row[key] });

const SLOTS = {
  title: "Slots",
  cell: (row) => meter("blue", row.in_flight / row.capacity, `${count(row.in_flight)}/${count(row.capacity)}`),
};
const BATCH = {
  title: "Batch",
  kind: "number wide",
  hint: "Running requests of the class batch, which use only what others leave",
  cell: (row) => nonzero("violet", row.batch_in_flight),
  when: (row) => row.batch_in_flight || row.batch_waiting,
};
const HITS = {
  title: "Cache hits",
  hint: "Of prompt tokens, in the last 30 s",
  cell: ({ recent }) => meter("good", recent.cache_hits, percent(recent.cache_hits)),
};
const IN_FLIGHT = { title: "In flight", kind: "number", cell: (row) => count(row.in_flight) };
const WAITING = { title: "Waiting", kind: "number", cell: (row) => nonzero("warning", row.waiting) };
const REQUESTS = { title: "Requests/s", kind: "number wide", cell: ({ recent }) => rate(recent.requests, recent) };
const firstToken = (hint, kind) => ({
  title: "First token",
  kind: `number ${kind}`,
  hint: `The mean of the last 30 s, ${hint}`,
  cell: ({ recent }) => seconds(recent.first_token_mean_s),
});
const mishaps = (title, key, kind) => ({
  title,
  kind: `number ${kind}`,
  hint: "Requests, in the last 30 s",
  cell: ({ recent }) => nonzero("severe", recent[key]),
});

const POOL_COLUMNS = [
  SLOTS,
  BATCH,
  WAITING,
  { title: "Longest wait", kind: "number", cell: (pool) => seconds(pool.waiting ? pool.longest_wait_s : null) },
  firstToken("from arrival", "wide"),
  REQUESTS,
  mishaps("Refused", "refusals", "wide"),
  { title: "Replicas", kind: "number detail", cell: (pool) => count(pool.replicas.length) },
  { title: "Wanted", kind: "number detail", hint: "Replicas, for 30 s of load", cell: (p) => count(p.wanted_replicas) },
  { ...HITS, kind: "wide" },
];

const REPLICA_COLUMNS = [
  optional("Pool", "poolNames", "detail"),
  optional("Role", "role", "wide"),
  optional("Zone", "zone", "detail"),
  { title: "Device", kind: "wide cut", cell: ({ turn }) => turn?.device ?? NONE, when: ({ turn }) => turn },
  { title: "State", cell: (replica) => badge(REPLICA_TONES[stateOf(replica)] ?? "warning", stateOf(replica)) },
  { ...SLOTS, cell: (replica) => (restingPhase(replica) && !replica.in_flight ? NONE : SLOTS.cell(replica)) },
  BATCH,
  { title: "Pending prefill", kind: "number wide prefill", hint: "Sent, not yet computed", cell: pendingPrefill },
  firstToken("from the grant", "wide"),
  mishaps("Failed", "failures", "wide"),
  HITS,
  { title: "Models, or trouble", kind: "detail cut", cell: notes },
];

const DEVICE_COLUMNS = [
  { title: "Held by", kind: "cut", cell: (device) => device.holder_model || device.holder || NONE },
  { title: "Next", kind: "cut", cell: (device) => device.next_model || device.next || NONE },
  { title: "Its turn in", kind: "number", hint: "An estimate", cell: (device) => seconds(device.next_in_s ?? null) },
  { title: "Asleep", kind: "number wide", cell: (device) => `${count(device.asleep)}/${count(device.replicas)}` },
  { title: "Wakes", kind: "number wide", hint: "Since the broker started", cell: (device) => count(device.wakes) },
];

const told = (title, key, kind, hint, format = count) => ({
  title,
  kind: `number ${kind}`,
  hint,
  cell: ({ load }) => format(load?.[key] ?? null),
});

const ENGINE_COLUMNS = [
  optional("Engine", "engine", "wide"),
  optional("Capacity is", "capacity_source", "wide cut"),
  told("Running", "running", "", "Sequences, by the engine's own count"),
  told("Waiting", "waiting", "", "Inside the engine, where capq cannot reorder them"),
  told("KV", "kv_use", "", "The part of its KV memory in use", percent),
  told("Silent", "silent_s", "detail", "How long it has had requests and made no token", seconds),
  told("Preempted", "preemptions", "detail", "Since the engine started"),
  { title: "Context", kind: "number detail", hint: "Tokens", cell: (r) => count(r.context_length || null) },
  { title: "Hits from", kind: "detail", cell: (replica) => replica.cache_source || NONE },
  { title: "Read", kind: "detail cut", cell: reading },
];

const TENANT_COLUMNS = [
  { title: "Weight", kind: "number wide", cell: (tenant) => String(tenant.weight) },
  IN_FLIGHT,
  BATCH,
  WAITING,
  REQUESTS,
  mishaps("Over rate", "refusals", ""),
  { title: "Budget", kind: "wide", hint: "The part that is spent", cell: budgetMeter, when: (tenant) => tenant.budget },
  { ...HITS, kind: "wide" },
];

const TARGET_COLUMNS = [
  { title: "Model", cell: (target) => target.name },
  { title: "Target", cell: ({ pool, model }) => (model ? `${pool}: ${model}` : pool) },
  optional("Weight", "weight", "number detail"),
  { title: "Served", kind: "number", cell: (target) => count(target.served) },
  { title: "Failed", kind: "number", cell: (target) => nonzero("severe", target.failed) },
  { title: "Overflowed", kind: "number wide", hint: "Went on, and did not wait", cell: (t) => count(t.overflowed) },
  { title: "First token", kind: "number wide", hint: "The mean", cell: (t) => seconds(t.first_token_mean_s || null) },
  { title: "Its p95", kind: "number detail", cell: (target) => seconds(target.first_token_p95_s || null) },
  { title: "Answer", kind: "number detail", hint: "The mean, from the grant", cell: (t) => seconds(t.answer_s || null) },
  { title: "Output", kind: "number detail", hint: "The mean, in tokens", cell: (t) => count(Math.round(t.output_tokens)) },
];

const FRONTEND_COLUMNS = [
  { title: "Kind", kind: "wide", cell: (frontend) => (frontend.is_frontend ? "frontend" : "client") },
  optional("Zone", "zone", "wide"),
  { title: "Link", cell: (frontend) => (frontend.connected ? badge("good", "up") : badge("severe", "broken")) },
  IN_FLIGHT,
  WAITING,
];

export const spentShare = ({ budget }) => (budget.limit ? budget.spent / budget.limit : 1);

// It rounds down, so that only a budget that is spent shows 100%.
export function budgetMeter(tenant) {
  if (!tenant.budget) return NONE;
  const share = spentShare(tenant);
  const tone = share >= 1 ? "severe" : share >= NEARLY_SPENT ? "warning" : "blue";
  return meter(tone, share, `${Math.floor(share * 100 + 1e-9)}%`);
}

export function nameColumn(title, rows, nameOf) {
  const show = namer(rows.map(nameOf));
  return { title, kind: "name", cell: (row) => show(nameOf(row)) };
}

function pendingPrefill({ pending_prefill_tokens: tokens, pending_prefill_s: duration }) {
  if (!tokens) return toned("quiet", "0");
  return `${count(tokens)} tokens${duration ? `, ${seconds(duration)}` : ""}`;
}

function reading({ load }) {
  if (!load) return NONE;
  const loaded = load.loaded_models.length ? `; loaded: ${load.loaded_models.join(", ")}` : "";
  return `${load.source}, ${seconds(load.age_s)} ago${loaded}`;
}

function notes({ detail, lag, limit, capacity, engine, models, ejected_models }) {
  if (detail) return detail;
  if (lag?.given_up && lag.unanswered === lag.requests) return `left ${plural(lag.requests, "request")} unanswered`;
  if (lag?.usual_s) return `takes ${seconds(lag.took_s)}${lag.per_token ? " a token" : ""}, others ${seconds(lag.usual_s)}`;
  if (lag) return `silent for ${seconds(lag.took_s)}`;
  if (ejected_models.length) return `ejected here: ${ejected_models.join(", ")}`;
  if (limit && limit < capacity) return `held to ${limit} for now`;
  const listed = models.length > 2 ? [...models.slice(0, 2), `${models.length - 2} more`] : models;
  return [engine, listed.join(", ")].filter(Boolean).join(": ");
}

export function fill(id, columns, rows, note, rowAttributes) {
  const section = document.getElementById(id);
  fillTable(section.querySelector("table"), columns, rows, rowAttributes);
  section.querySelector(".note").textContent = note;
  return section;
}

// Rows in trouble go first. The others keep their places, unless some have to be left out.
function fillWorstFirst(id, columns, rows, toneOf, load, noteIfAll = "") {
  const gravity = (row) => ["", "warning", "severe"].indexOf(toneOf(row));
  const isCut = rows.length > MOST_ROWS;
  const sorted = [...rows].sort((a, b) => gravity(b) - gravity(a) || (isCut ? load(b) - load(a) : 0));
  const note = isCut ? `The worst ${MOST_ROWS} of ${count(rows.length)}` : noteIfAll;
  return fill(id, columns, sorted.slice(0, MOST_ROWS), note, (row) => ({ class: toneOf(row) }));
}

function toneBy(findings, subject, ...suspects) {
  const finding = findings.find((each) => each.subject === subject && suspects.includes(each.suspect));
  return finding?.subject ? (finding.severe ? "severe" : "warning") : "";
}

export function showPools(pools, findings) {
  const toneOf = (pool) => toneBy(findings, pool.name, "SUSPECT_QUEUE", "SUSPECT_REPLICA", "SUSPECT_CACHE");
  const columns = [nameColumn("Pool", pools, (pool) => pool.name), ...POOL_COLUMNS];
  fillWorstFirst("pools", columns, pools, toneOf, (pool) => pool.longest_wait_s).hidden = pools.length < 2;
}

export function showReplicas(replicas, findings, filter) {
  const toneOf = (replica) =>
    (REPLICA_TONES[stateOf(replica)] === "severe" && "severe") ||
    toneBy(findings, replica.url, "SUSPECT_REPLICA") ||
    (replica.lag ? "warning" : "");
  const words = (replica) =>
    [replica.url, replica.zone, replica.role, replica.turn?.device, stateOf(replica), ...replica.models]
      .join(" ")
      .toLowerCase();
  const rows = replicas.filter((replica) => words(replica).includes(filter.trim().toLowerCase()));
  const load = ({ recent, pending_prefill_s, in_flight, capacity }) =>
    recent.failures + recent.first_token_mean_s + pending_prefill_s + in_flight / capacity;
  const ifNone = replicas.length ? "None matches" : "None yet. Add one with: capq replica add URL";
  const name = nameColumn("Replica", replicas, (replica) => withoutScheme(replica.url));
  fillWorstFirst("replicas", [name, ...REPLICA_COLUMNS], rows, toneOf, load, rows.length ? "" : ifNone);
  const engines = rows.filter((replica) => replica.engine);
  const waitingInside = (replica) => replica.load?.waiting ?? 0;
  fillWorstFirst("engines", [name, ...ENGINE_COLUMNS], engines, () => "", waitingInside).hidden = engines.length === 0;
}

export function showDevices(devices) {
  const columns = [nameColumn("Device", devices, (device) => device.name), ...DEVICE_COLUMNS];
  fillWorstFirst("devices", columns, devices, () => "", (device) => Number(Boolean(device.next))).hidden = !devices.length;
}

export function showTargets(targets) {
  const note = targets.length > MOST_ROWS ? `The first ${MOST_ROWS} of ${count(targets.length)}` : "Since the broker started";
  fill("targets", TARGET_COLUMNS, targets.slice(0, MOST_ROWS), note).hidden = targets.length === 0;
}

export function showTenants(tenants, findings) {
  const toneOf = (tenant) => toneBy(findings, tenant.name, "SUSPECT_TENANT");
  const load = (tenant) => tenant.waiting + tenant.in_flight;
  const name = nameColumn("Tenant", tenants, (tenant) => tenant.name || "(unnamed)");
  fillWorstFirst("tenants", [name, ...TENANT_COLUMNS], tenants, toneOf, load).hidden = tenants.length === 0;
}

export function showFrontends({ frontends, total }) {
  const note = total > frontends.length ? `The first ${frontends.length} of ${count(total)}` : plural(total, "session");
  fill("frontends", [nameColumn("Name", frontends, (each) => each.name), ...FRONTEND_COLUMNS], frontends, note);
}
