// Talks to the API. The token goes in a header and never in a cookie, so no other site can use it.

const TOKEN = "perdure.token";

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

async function request(path, { headers, ...options }) {
  const credential = session.token ? { Authorization: `Bearer ${session.token}` } : {};
  let response;
  try {
    response = await fetch(`api/${path}`, { ...options, headers: { ...credential, ...headers } });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("Perdure's API cannot be reached.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.detail ?? `The API answered with ${response.status}.`);
  if (response.status === 401 && session.me)
    dispatchEvent(new CustomEvent("expired", { detail: error }));
  throw Object.assign(error, { status: response.status, decidedBy: body.decided_by });
}

export function query(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) =>
    [value].flat().map((v) => [name, v]),
  );
  const text = String(
    new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")),
  );
  return text && `?${text}`;
}

export async function get(path, parameters = {}, signal = undefined) {
  return parse(await (await request(path + query(parameters), { signal })).text());
}

export async function post(path, body = {}, key = undefined) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  return parse(
    await (await request(path, { method: "POST", headers, body: JSON.stringify(body) })).text(),
  );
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

/** Calls `task` again and again while the tab is in view. A round that fails is passed over. */
export async function poll(ms, signal, task) {
  while ((await sleep(ms), !signal.aborted)) {
    if (!document.hidden) await task().catch(() => {});
  }
}
