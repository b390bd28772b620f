// The list of requests: its tabs, filters and pages.

import { call } from "./broker.js";
import { NONE, badge, count, element, fillChoices, fillTable, percent, seconds } from "./elements.js";
import { namer, withoutScheme } from "./names.js";
import { optional } from "./tables.js";

const PAGE_SIZE = 12;
const LISTS = {
  recent: { method: "ListRecentRequests", order: "the last to end first", hasEnded: true },
  slowest: {
    method: "ListRecentRequests",
    fields: { order: "REQUEST_ORDER_DURATION" },
    order: "the slowest first",
    hasEnded: true,
  },
  waiting: { method: "ListWaiters", order: "the oldest first" },
  running: { method: "ListLeases", order: "the oldest first" },
};
const ENDINGS = ["SERVED", "FAILED", "TIMED_OUT", "REFUSED", "BAD_REQUEST", "CANCELLED", "MOVED", "LOST"];
const TONES = {
  served: "good",
  running: "blue",
  waiting: "warning",
  "bad request": "warning",
  cancelled: "quiet",
  moved: "quiet",
  ended: "quiet",
};

const inWords = (ending) => ending.replace("ENDING_", "").replace("_", " ").toLowerCase();
const number = (title, kind, hint, cell) => ({ title, kind: `number ${kind}`, hint, cell });

export function fateOf({ state, ending }) {
  if (ending !== "ENDING_UNSPECIFIED") return inWords(ending);
  return state === "finished" ? "ended" : state;
}

export class Requests {
  #section = document.getElementById("requests");
  #filters = Object.fromEntries([...this.#section.querySelectorAll("select")].map((each) => [each.name, each]));
  #list = LISTS.recent;
  #tokens = []; // One for each page before this one.
  #nextToken = "";
  #isNewChoice = false;

  constructor(refresh, explain) {
    const on = (id, kind, act) =>
      document.getElementById(id).addEventListener(kind, (event) => {
        act(event.target);
        this.#isNewChoice = true;
        refresh();
      });
    on("lists", "click", (tab) => {
      if (!tab.value) return;
      for (const each of tab.parentNode.children) each.setAttribute("aria-pressed", each === tab);
      this.#list = LISTS[tab.value];
      this.rewind();
    });
    on("filters", "change", () => this.rewind());
    on("previous", "click", () => this.#tokens.pop());
    on("next", "click", () => {
      if (this.#nextToken) this.#tokens.push(this.#nextToken);
      this.#nextToken = ""; // A second click must wait for the next answer.
    });
    this.#section.addEventListener("click", ({ target }) => {
      const { id, key } = target.closest("tr")?.dataset ?? {};
      if (key && getSelection().isCollapsed) explain(id, key);
    });
  }

  rewind() {
    [this.#tokens, this.#nextToken] = [[], ""];
  }

  // Another pool has other replicas and tenants.
  changePool() {
    this.#filters.replica.value = this.#filters.tenant.value = "";
    this.#isNewChoice = true;
    this.rewind();
  }

  // Once an explanation is closed, its row may be gone. If not, its focus would hold the list still.
  resume() {
    if (document.activeElement.id !== "lookup") this.#takeFocus();
  }

  // The table is hidden while it is empty, so its frame takes the focus.
  #takeFocus() {
    this.#section.querySelector(".scroller").focus({ preventScroll: true });
  }

  ask(pool) {
    const { tenant, replica, ending } = this.#filters;
    return call(this.#list.method, {
      ...this.#list.fields,
      page_size: PAGE_SIZE,
      page_token: this.#tokens.at(-1) ?? "",
      "filter.pool": pool,
      "filter.tenant": tenant.value,
      "filter.replica": this.#list === LISTS.waiting ? "" : replica.value,
      "filter.ending": (this.#list.hasEnded && ending.value) || "ENDING_UNSPECIFIED",
    });
  }

  show({ requests, waiters, leases, total, earlier, next_page_token }, tenants, replicas, hasManyFrontends) {
    this.#showFilters(tenants, replicas);
    const note = this.#section.querySelector(".note");
    if (this.#isPointedAt() && !this.#isNewChoice) {
      note.textContent = "Paused while you point at it";
      return;
    }
    const rows = requests ?? waiters ?? leases;
    if (!earlier || !rows.length) this.rewind(); // The list may have shrunk from either end.
    if (total && !rows.length) return; // The next answer has its first page.
    const attributes = (request) => ({ "data-id": request.request_id, "data-key": request.key });
    fillTable(this.#section.querySelector("table"), columns(rows, replicas, hasManyFrontends), rows, attributes);
    const range = `${count(earlier + 1)} to ${count(earlier + rows.length)} of ${count(total)}`;
    note.textContent = rows.length ? `${range}, ${this.#list.order}` : "None";
    [this.#nextToken, this.#isNewChoice] = [next_page_token, false];
    for (const [id, isOff] of [["previous", !this.#tokens.length], ["next", !next_page_token]]) {
      if (isOff && document.activeElement.id === id) this.#takeFocus();
      document.getElementById(id).disabled = isOff;
    }
  }

  #showFilters(tenants, replicas) {
    const { tenant, replica, ending } = this.#filters;
    fillChoices(tenant, "Any tenant", tenants.map(({ name }) => name).filter(Boolean));
    fillChoices(replica, "Any replica", replicas.map(({ url }) => url), withoutScheme);
    fillChoices(ending, "Any end", ENDINGS.map((each) => `ENDING_${each}`), inWords);
    tenant.hidden = tenant.options.length < 2;
    replica.hidden = this.#list === LISTS.waiting;
    ending.hidden = !this.#list.hasEnded;
  }

  // A row must not turn into another request just as it is clicked. A touch leaves :hover behind, so it does not count.
  #isPointedAt() {
    const selector = matchMedia("(hover: hover)").matches ? "tbody:hover, td :focus-visible" : "td :focus-visible";
    return this.#section.querySelector(selector) !== null;
  }
}

function columns(rows, replicas, hasManyFrontends) {
  const id = namer(rows.map((row) => row.request_id));
  const replica = namer([...replicas.map(({ url }) => url), ...rows.map((row) => row.replica)].map(withoutScheme));
  const tenant = namer(rows.map((row) => row.tenant));
  const frontend = namer(rows.map((row) => row.frontend));
  const button = (row) => element("button", { class: "name" }, row.request_id ? id(row.request_id) : NONE);
  return [
    { title: "Request", kind: "id", cell: button },
    { title: "State", cell: fateBadge },
    number("Took", "", "From its arrival", (row) => seconds(row.duration_s)),
    number("Waited", "wide", "In the queue", (row) => seconds(row.waited_s)),
    number("First token", "wide", "From the grant", (row) => seconds(row.first_token_s)),
    number("Age", "detail", "Since it arrived", (row) => seconds(row.age_s)),
    number("Prompt", "detail", "Tokens", (row) => count(row.prompt_tokens || null)),
    number("Cached", "detail", "", (row) => percent(row.prompt_tokens ? row.cached_tokens / row.prompt_tokens : null)),
    { ...optional("Replica", "replica", "name wide cut"), cell: (row) => replica(withoutScheme(row.replica)) },
    { ...optional("Tenant", "tenant", "wide cut"), cell: (row) => tenant(row.tenant) },
    optional("Model", "model", "detail cut"),
    { title: "Frontend", kind: "name detail cut", cell: (row) => frontend(row.frontend), when: () => hasManyFrontends },
  ];
}

function fateBadge(request) {
  const fate = fateOf(request);
  const remark = (request.retried && "retried") || (request.resumed && "resumed") || (request.is_prefill && "prefill");
  const tone = request.retried ? "warning" : (TONES[fate] ?? "severe");
  const isLent = request.is_batch && ["waiting", "running", "moved"].includes(fate); // None of these is a trouble.
  const node = badge(isLent ? "violet" : tone, [fate, remark, request.is_batch && "batch"].filter(Boolean).join(", "));
  node.title = request.why_ended;
  return node;
}
