// Calls the broker. Each failure has a message that a person can act on.

const PATIENCE_MS = 5000;

export class CallError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export async function call(method, fields = {}, patienceMs = PATIENCE_MS, unwanted = undefined) {
  // The URL leaves out the page's own credentials, which fetch refuses. The browser sends them anyway.
  const url = new URL(`api/${method}?${new URLSearchParams(fields)}`, location.origin + location.pathname);
  const late = AbortSignal.timeout(patienceMs);
  let response, text;
  try {
    response = await fetch(url, { signal: unwanted ? AbortSignal.any([late, unwanted]) : late });
    if (response.ok) return await response.json();
    text = await response.text();
  } catch (error) {
    const within = error.name === "TimeoutError" ? ` within ${patienceMs / 1000} s` : "";
    throw new CallError(`The broker does not answer${within}.`);
  }
  throw new CallError(refusal(response.status, text), response.status);
}

function refusal(status, text) {
  if (status === 401) return "The broker wants a login. Reload the page, and give broker.read_token as the password.";
  if (status >= 500) return `The broker, or a proxy before it, answers with an error (HTTP ${status}).`;
  return `${text.charAt(0).toUpperCase()}${text.slice(1, 400).replace(/\.$/, "")}.`;
}
