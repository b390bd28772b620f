// The batches, and the requests of that class, which the queue's figures leave out.

import { NONE, badge, count, meter, plural, seconds, sum } from "./elements.js";
import { MOST_ROWS, fill, nameColumn, nonzero } from "./tables.js";

const TONES = { in_progress: "violet", completed: "good", failed: "severe", expired: "warning" };
const HOURS_FROM_S = 90 * 60;

const done = (batch) => batch.completed + batch.failed;
const progress = (batch) => meter("violet", done(batch) / batch.total, `${count(done(batch))}/${count(batch.total)}`);

function endsIn({ ends_in_s: left }) {
  if (left === null) return NONE;
  return left < HOURS_FROM_S ? seconds(Math.ceil(left) || 1) : `${(left / 3600).toFixed(1)} h`;
}

const COLUMNS = [
  { title: "Tenant", kind: "wide cut", cell: (batch) => batch.tenant || NONE, when: (batch) => batch.tenant },
  { title: "State", cell: ({ status }) => badge(Object.hasOwn(TONES, status) ? TONES[status] : "quiet", status.replace("_", " ")) },
  { title: "Done", hint: "Lines, with those that failed", cell: progress },
  { title: "Failed", kind: "number wide", cell: (batch) => nonzero("warning", batch.failed) },
  { title: "Ends in", kind: "number", hint: "At its pace of the last two minutes", cell: endsIn },
];

export function showBatches({ batches, pools }) {
  const total = (key) => sum(pools, (pool) => pool[key]);
  const [running, waiting] = [total("batch_in_flight"), total("batch_waiting")];
  const cut = batches.length > MOST_ROWS ? `The first ${MOST_ROWS} of ${count(batches.length)}. ` : "";
  const requests = `${plural(running, "request")} running, ${count(waiting)} waiting`;
  const note = `${cut}${requests}, ${count(total("batch_preemptions"))} preempted so far`;
  const columns = [nameColumn("Batch", batches, (batch) => batch.id), ...COLUMNS];
  fill("batches", columns, batches.slice(0, MOST_ROWS), note).hidden = !(batches.length || running || waiting);
}
