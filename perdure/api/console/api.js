// Talks to the API. The token goes in a header and never in a cookie, so no other site can use it.

const TOKEN = "perdure.token";
const [PATIENCE_MS, SKEW_MS, PAGES] = [120_000, 30_000, 20];

/** The statuses of a run that has not closed. */
export const OPEN = ["working", "waiting", "paused", "blocked"];

export const session = {
  me: null,
  may: (role) => session.me.roles.includes(role),
  get token() {
    return localStorage.getItem(TOKEN);
  },
  set token(token) {
    token ? localStorage.setItem(TOKEN, token) : localStorage.removeItem(TOKEN);
  },
};

/** JSON.parse, but an integer too large for JavaScript keeps its digits. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context
      ? JSON.rawJSON(context.source)
      : value,
  );

/** The server's time, since a deadline must not depend on how this machine's clock is set. */
export const now = () => Date.now() + skewMs;
let skewMs = 0;

/** An error has no `status` if no answer came, and then the request may or may not have arrived. */
async function request(path, { headers, ...options }) {
  const credential = session.token ? { Authorization: `Bearer ${session.token}` } : {};
  const response = await reached(
    fetch(`api/${path}`, { ...options, headers: { ...credential, ...headers } }),
  );
  const ahead = Date.parse(response.headers.get("Date")) - Date.now();
  if (ahead) skewMs = Math.abs(ahead) > SKEW_MS ? ahead : 0;
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.detail ?? `The API answered with ${response.status}.`);
  if (response.status === 401 && session.me)
    dispatchEvent(new CustomEvent("expired", { detail: error }));
  throw Object.assign(error, { status: response.status });
}

const reached = (promise) =>
  promise.catch((error) => {
    throw error.name === "AbortError" ? error : new Error("Perdure's API cannot be reached.");
  });

/** A connection may hang with no error, and a page must not wait on it for ever. */
const inTime = (signal) =>
  AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), ...(signal ? [signal] : [])]);

export function query(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) =>
    [value].flat().map((v) => [name, v]),
  );
  const text = String(
    new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")),
  );
  return text && `?${text}`;
}

export async function getText(path, parameters = {}, signal = undefined) {
  const response = await request(path + query(parameters), { signal: inTime(signal) });
  return reached(response.text());
}

export const get = async (...request) => parse(await getText(...request));

/** Gives the answer, and the path at which a command that waits for a worker can be followed. */
export async function post(path, body = {}, key = undefined) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal: inTime() };
  const response = await request(path, options);
  const place = response.headers.get("Location")?.replace("/api/", "");
  return { answer: parse(await reached(response.text())), place };
}

/** The first `most` items of a list, with the rest of its last page. `next` says if there are more. */
export async function firstOf(most, path, parameters, signal) {
  const [items, unreadable] = [[], {}];
  let page = { next: undefined };
  for (let pages = 0; page.next !== null && items.length < most && pages < PAGES; pages++) {
    const limit = Math.min(100, most - items.length);
    page = await get(path, { ...parameters, limit, cursor: page.next }, signal);
    items.push(...page.items);
    Object.assign(unreadable, page.unreadable);
  }
  return { ...page, items, unreadable };
}

export const runPath = (id, rest = "") => `runs/${encodeURIComponent(id)}${rest && `/${rest}`}`;

export const random = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(32)), (b) =>
    b.toString(16).padStart(2, "0"),
  ).join("");

/** Server-sent events, read with fetch because an EventSource cannot send a header. */
export async function* events(path, parameters, signal) {
  const response = await request(path + query(parameters), { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield parse(line.slice(5));
  }
}

export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
