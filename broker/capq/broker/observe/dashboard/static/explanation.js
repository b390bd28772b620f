// The dialog that says why a request waited, and why it went where it did.

import { count, element, fillTable, seconds } from "./elements.js";
import { fateOf } from "./tables.js";

const term = (title, key, hint) => ({ title, hint, kind: "number", cell: (candidate) => seconds(candidate[key]) });
const CANDIDATE_COLUMNS = [
  { title: "Candidate", kind: "name", cell: (candidate) => candidate.replica },
  { title: "Rank", kind: "number", cell: (candidate) => count(candidate.rank), when: (each) => each.rank },
  { title: "Cached tokens", kind: "number", cell: (candidate) => count(candidate.cached_tokens) },
  term("Wait", "wait_s", "Prefill that was ahead of it there"),
  term("Own prefill", "prefill_s", "Weighted for what recomputing costs the fleet"),
  term("Decode", "decode_s", "For the requests being decoded there"),
  term("Cost", "cost_s", "The sum of the three"),
];

const dialog = document.getElementById("explanation");
document.getElementById("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close()); // on the backdrop

export function showExplanation(answer) {
  const because = (what, why) => [what, why].filter(Boolean).join(": ");
  const isRefused = answer.state === "refused";
  const facts = {
    Pool: answer.pool,
    Prompt: answer.prompt_tokens && `about ${count(answer.prompt_tokens)} tokens`,
    State: answer.state + (answer.place_in_queue ? `, number ${count(answer.place_in_queue)} in the queue` : ""),
    Outcome: answer.state === "finished" && fateOf(answer),
    "Retried after": answer.earlier_attempts.map((each) => because(each.replica, fateOf(each))).join("; "),
    Cause: isRefused && answer.why_waited,
    Waited: because(seconds(answer.waited_s), !isRefused && answer.why_waited),
    Replica: because(answer.replica, answer.why_there),
  };
  open(answer.request_id, facts, answer.candidates);
}

export function showNoExplanation(id, error) {
  open(id, { "No answer": error.message }, []);
}

function open(id, facts, candidates) {
  const known = Object.entries(facts).filter(([, text]) => text);
  dialog.querySelector("h2").textContent = `Request ${id}`;
  dialog.querySelector("dl").replaceChildren(
    ...known.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]),
  );
  fillTable(dialog.querySelector("table"), CANDIDATE_COLUMNS, candidates);
  if (!dialog.open) dialog.showModal();
}
