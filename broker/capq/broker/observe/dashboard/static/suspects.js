// The first finding with its advice, and four cards that have a figure and the findings for each suspect.
// The store gets a card only while it has a finding.

import { badge, count, element, percent, plural, rate, seconds, sum, update, withCode } from "./elements.js";
import { restingPhase } from "./tables.js";

const MOST_FINDINGS = 3;
const VERDICTS = { good: "OK", warning: "Check", severe: "Trouble", quiet: "Not checked" };

const toneOf = (findings) => (findings.some((each) => each.severe) ? "severe" : findings.length ? "warning" : "good");

export function showHeadline(section, { findings, standby, recovering }) {
  const [tone, [first]] = [toneOf(findings), findings];
  Object.assign(section, { className: tone, hidden: (standby || recovering) && !first });
  const text = element("b", {}, first?.text ?? "Nothing looks wrong.");
  const advice = withCode(first?.advice ?? "");
  update(section, [badge(tone, VERDICTS[tone]), element("div", {}, text, element("p", {}, ...advice))]);
}

export function showSuspects(parent, status, replicas) {
  const card = (title, suspect, { figure, unit, remark }) => {
    const findings = status.findings.filter((each) => each.suspect === suspect);
    const tone = status.unchecked.includes(suspect) ? "quiet" : toneOf(findings);
    const verdict = status.standby ? "" : badge(tone, VERDICTS[tone]);
    const texts = findings.slice(0, MOST_FINDINGS).map((each) => element("p", { class: "finding" }, each.text));
    if (findings.length > MOST_FINDINGS) texts.push(element("p", {}, "The tables below have more."));
    return element(
      "article",
      { class: tone, "aria-label": title },
      element("div", { class: "heading" }, element("h2", {}, title), verdict),
      element("p", { class: "figure" }, figure, " ", element("small", {}, unit)),
      ...(texts.length ? texts : [element("p", {}, remark)]),
    );
  };
  update(parent, [
    card("Queue", "SUSPECT_QUEUE", queue(status)),
    card("Replicas", "SUSPECT_REPLICA", fleet(replicas)),
    card("Tenants", "SUSPECT_TENANT", tenants(status)),
    card("Cache", "SUSPECT_CACHE", cache(replicas, status.recent)),
    ...(storeFinding(status) ? [card("Store", "SUSPECT_STORE", store(status.store))] : []),
  ]);
}

export const storeFinding = ({ findings }) => findings.find((each) => each.suspect === "SUSPECT_STORE");

const store = ({ unstored_requests }) => ({ figure: count(unstored_requests), unit: "waiting to be stored" });

function queue({ pools, recent }) {
  const waiting = sum(pools, (pool) => pool.waiting);
  const longest = seconds(Math.max(0, ...pools.map((pool) => pool.longest_wait_s)));
  const unit = waiting ? `waiting, up to ${longest}` : "waiting";
  return { figure: count(waiting), unit, remark: `${rate(recent.requests, recent)} grants a second.` };
}

function fleet(replicas) {
  const up = replicas.filter((replica) => replica.state === "REPLICA_STATE_UP");
  const serving = up.filter((replica) => ["", "making way"].includes(restingPhase(replica)));
  const asleep = up.filter((replica) => restingPhase(replica) === "asleep").length;
  const [used, slots] = [sum(serving, (replica) => replica.in_flight), sum(serving, (replica) => replica.capacity)];
  const lent = sum(serving, (replica) => replica.batch_in_flight);
  return {
    figure: count(up.length),
    unit: `of ${count(replicas.length)} up${asleep ? `, ${count(asleep)} asleep` : ""}`,
    remark: `${count(used)} of ${plural(slots, "slot")} in use${lent ? `, and ${count(lent)} lent to batch work` : ""}.`,
  };
}

function tenants({ tenants: all, pools, pool_names, unchecked }) {
  if (all.length === 0) return { figure: "0", unit: "active", remark: "No recent request names a tenant." };
  const remark = unchecked.includes("SUSPECT_TENANT") ? "The broker sees no requests." : "None was refused for its limits.";
  if (pools.length < pool_names.length) return { figure: count(all.length), unit: "active", remark };
  const active = all.filter((each) => each.in_flight || each.waiting || each.batch_in_flight || each.recent.requests);
  return { figure: count(active.length), unit: `of ${count(all.length)} active`, remark };
}

function cache(replicas, recent) {
  const promptTokens = sum(replicas, (replica) => replica.prompt_tokens);
  const usual = sum(replicas, (replica) => replica.cached_tokens) / promptTokens;
  return {
    figure: percent(recent.cache_hits),
    unit: "hits in 30 s",
    remark: promptTokens ? `${percent(usual)} since the broker started.` : "No answer has reported its usage yet.",
  };
}
