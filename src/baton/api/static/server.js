// Talks to the server. Every URL is relative, so the page works under any path prefix.

const KEY = `baton-key:${location.pathname}`;
const READ_MS = 8000;

export class Refusal extends Error {
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export const getKey = () => sessionStorage.getItem(KEY);
export const setKey = (key) => (key === null ? sessionStorage.removeItem(KEY) : sessionStorage.setItem(KEY, key));

export async function open(path, body, signal, extraHeaders = {}) {
  const headers = { ...(body && { "content-type": "application/json" }), ...extraHeaders };
  if (getKey() !== null) {
    // A header holds bytes, and the server compares those of UTF-8.
    const bytes = new TextEncoder().encode(getKey());
    headers.authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  }
  const method = body ? "POST" : "GET";
  const options = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(path, options);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Refusal(reply?.error?.message ?? `HTTP ${response.status}`, response.status, reply?.error?.code);
}

export const get = async (path) => (await open(path, undefined, AbortSignal.timeout(READ_MS))).json();

export const post = async (path, body = {}, signal) => (await open(path, body, signal)).json();

/** The overview is read second, so that it has the departure of any worker that the list lacks. */
export async function survey() {
  const { workers } = await get("cluster");
  return { workers, overview: await get("cluster/overview") };
}

export const describe = (id) => get(`cluster/requests/${encodeURIComponent(id)}`);

/** The cause of an error, to end a sentence with. */
export const explain = (error) =>
  error instanceof Refusal ? error.message.replace(/\.$/, "") : "the server cannot be reached";
