// Spans of time, and the bars that they divide into. Times are Unix seconds, and days are UTC's.

const HOUR_S = 3600;
const DAY_S = 24 * HOUR_S;
// The store keeps hours for 14 days, and days for 400.
const PERIODS = [
  { period: "hour", longestDays: 2, keptDays: 13 },
  { period: "day", longestDays: 92, keptDays: 399 },
  { period: "month", longestDays: Infinity, keptDays: Infinity },
];

const iso = (time) => new Date(time * 1000).toISOString();
export const dateOf = (time) => iso(time).slice(0, 10);

function monthAfter(time, months) {
  const date = new Date(time * 1000);
  return Date.UTC(date.getUTCFullYear(), date.getUTCMonth() + months) / 1000;
}

// Gives { start, end, period }, or null for dates that make no span.
export function spanOf({ span, from, to }) {
  const today = Math.floor(Date.now() / 1000 / DAY_S) * DAY_S;
  const tomorrow = today + DAY_S;
  const [start, end] = {
    today: [today, tomorrow],
    week: [tomorrow - 7 * DAY_S, tomorrow],
    month: [monthAfter(today, 0), monthAfter(today, 1)],
    "last-month": [monthAfter(today, -1), monthAfter(today, 0)],
    year: [monthAfter(today, -11), monthAfter(today, 1)],
    dates: [Date.parse(from) / 1000, Math.min(Date.parse(to) / 1000 + DAY_S, monthAfter(today, 1))],
  }[span];
  if (!(start >= 0 && start < end)) return null;
  const fits = ({ longestDays, keptDays }) => end - start <= longestDays * DAY_S && today - start <= keptDays * DAY_S;
  return { start, end, period: PERIODS.find(fits).period };
}

export function barStarts({ start, end, period }) {
  const starts = [];
  const next = (time) => (period === "month" ? monthAfter(time, 1) : time + (period === "day" ? DAY_S : HOUR_S));
  for (let time = period === "month" ? monthAfter(start, 0) : start; time < end; time = next(time)) starts.push(time);
  return starts;
}

export function spanName({ start, end }) {
  return `${[...new Set([dateOf(start), dateOf(end - 1)])].join(" to ")}, UTC`;
}

export const barName = (time, period) => iso(time).slice(0, { hour: 16, day: 10, month: 7 }[period]).replace("T", " ");

export function tickName(time, period) {
  if (period === "hour") return iso(time).slice(11, 16);
  const parts = period === "day" ? { month: "short", day: "numeric" } : { month: "short", year: "numeric" };
  return new Date(time * 1000).toLocaleDateString("en", { ...parts, timeZone: "UTC" });
}
