// The dialog that says why a request waited, why it went where it did, and how it ended.

import { call } from "./broker.js";
import { count, element, fillTable, seconds, update } from "./elements.js";
import { namer, withoutScheme } from "./names.js";
import { fateOf } from "./requests.js";

const term = (title, key, hint) => ({ title, hint, kind: "number", cell: (candidate) => seconds(candidate[key]) });
const CANDIDATE_COLUMNS = [
  { title: "Rank", kind: "number", cell: (candidate) => count(candidate.rank), when: (each) => each.rank },
  { title: "Cached tokens", kind: "number", cell: (candidate) => count(candidate.cached_tokens) },
  term("Wait", "wait_s", "Prefill that was ahead of it there"),
  term("Own prefill", "prefill_s", "Weighted for what recomputing costs the fleet"),
  term("Decode", "decode_s", "For the requests being decoded there"),
  term("Cost", "cost_s", "The sum of the three"),
];

const dialog = document.getElementById("explanation");
document.getElementById("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close()); // That is the backdrop.

let asked = null; // Its `isFinal` is set once the request has ended, so that nothing can change any more.

export function explain(id, key = "") {
  asked = { id, key };
  return load(asked);
}

export async function refreshExplanation() {
  if (dialog.open && !asked.isFinal) await load(asked);
}

async function load(question) {
  const answer = await call("Explain", { request_id: question.id, key: question.key }).catch((error) => error);
  if (question !== asked) return;
  if (answer instanceof Error) show(question.id, { "No answer": answer.message }, []);
  else show(answer.request_id, factsOf(answer), answer.candidates);
  question.isFinal = Boolean(answer.summary) && !["waiting", "running"].includes(answer.state);
  if (!question.wasShown && !dialog.open) dialog.showModal();
  question.wasShown = true;
}

function factsOf({ summary, ...answer }) {
  const because = (what, why) => [what, why].filter(Boolean).join(": ");
  const end = (attempt) => because(fateOf(attempt), attempt.why_ended);
  const place = answer.place_in_queue ? `, number ${count(answer.place_in_queue)} in the queue` : "";
  return {
    Pool: answer.pool,
    Tenant: summary.tenant,
    Model: summary.model,
    Class: summary.is_batch && "batch: it uses only what other requests leave",
    Prompt: answer.prompt_tokens && `about ${count(answer.prompt_tokens)} tokens`,
    State: end(summary) + place + (summary.retried ? "; it was tried again" : ""),
    "Retried after": answer.earlier_attempts.map((each) => `${each.replica || each.pool} ${end(each)}`).join("; "),
    Waited: because(seconds(answer.waited_s), answer.why_waited),
    Prefill: answer.prefill_replica && `${seconds(answer.prefill_s)} on ${answer.prefill_replica}`,
    Replica: because(answer.replica, answer.why_there),
    Resumed: answer.resumed && "it resumes a stream that an earlier attempt began",
    "Not resumed": answer.not_resumed,
    "First token": summary.first_token_s && `${seconds(summary.first_token_s)} after its grant`,
    "In all": seconds(summary.duration_s),
  };
}

function show(id, facts, candidates) {
  const known = Object.entries(facts).filter(([, text]) => text);
  const name = namer(candidates.map((each) => withoutScheme(each.replica)));
  const first = { title: "Candidate", kind: "name", cell: (each) => name(withoutScheme(each.replica)) };
  update(dialog.querySelector("h2"), [`Request ${id}`]);
  const entries = known.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]);
  update(dialog.querySelector("dl"), entries);
  fillTable(dialog.querySelector("table"), [first, ...CANDIDATE_COLUMNS], candidates);
}
