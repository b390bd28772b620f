// The four cards that answer "why is it slow?": a figure each, and the broker's findings.

import { badge, count, element, percent, plural, rate, seconds, sum, update } from "./elements.js";

const MOST_FINDINGS = 3;

export function showSuspects(parent, status, pools, replicas, newestSample) {
  const isWholeFleet = pools.length === status.pools.length;
  const inView = new Set([...pools.map((pool) => pool.name), ...replicas.map((replica) => replica.url)]);
  const card = (title, suspect, { figure, unit, remark }) => {
    const findings = status.findings.filter(
      (each) => each.suspect === suspect && (isWholeFleet || suspect === "SUSPECT_TENANT" || inView.has(each.subject)),
    );
    const tone = findings.length ? (findings[0].severe ? "severe" : "warning") : "good";
    const verdict = status.standby ? "" : badge(tone, { good: "OK", warning: "Check", severe: "Trouble" }[tone]);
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
    card("Queue", "SUSPECT_QUEUE", queue(pools)),
    card("Replicas", "SUSPECT_REPLICA", fleet(replicas)),
    card("Tenants", "SUSPECT_TENANT", tenants(status.tenants)),
    card("Cache", "SUSPECT_CACHE", cache(replicas, newestSample)),
  ]);
}

function queue(pools) {
  const waiting = sum(pools, (pool) => pool.waiting);
  const requests = pools.length ? rate(sum(pools, (pool) => pool.recent.requests), pools[0].recent) : "0";
  const longest = seconds(Math.max(0, ...pools.map((pool) => pool.longest_wait_s)));
  const unit = waiting ? `waiting, up to ${longest}` : "waiting";
  return { figure: count(waiting), unit, remark: `${requests} grants a second.` };
}

function fleet(replicas) {
  const up = replicas.filter((replica) => replica.state === "REPLICA_STATE_UP");
  const [used, slots] = [sum(up, (replica) => replica.in_flight), sum(up, (replica) => replica.capacity)];
  return {
    figure: count(up.length),
    unit: `of ${count(replicas.length)} up`,
    remark: `${count(used)} of ${plural(slots, "slot")} in use.`,
  };
}

function tenants(all) {
  if (all.length === 0) return { figure: "0", unit: "configured", remark: "Callers need no key." };
  const active = all.filter((tenant) => tenant.in_flight || tenant.waiting || tenant.recent.requests);
  return { figure: count(active.length), unit: `of ${count(all.length)} active`, remark: "None is over its limits." };
}

// Replicas' shares cannot be summed without their token counts, so the newest sample gives the figure.
function cache(replicas, newest) {
  const promptTokens = sum(replicas, (replica) => replica.prompt_tokens);
  const usual = sum(replicas, (replica) => replica.cached_tokens) / promptTokens;
  return {
    figure: percent(newest?.recent.cache_hits ?? null),
    unit: "hits",
    remark: promptTokens ? `${percent(usual)} since the broker started.` : "No answer has reported its usage yet.",
  };
}
