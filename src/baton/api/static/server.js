// Talks to the server. Every URL is relative, so the page works under any path prefix.

const KEY = `baton-key:${location.pathname}`;
const READ_MS = 8000;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

async function open(path, body, signal) {
  const headers = body ? { "content-type": "application/json" } : {};
  if (hasKey()) {
    // A header holds bytes, and the server compares those of UTF-8.
    const bytes = new TextEncoder().encode(sessionStorage.getItem(KEY));
    headers.authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  }
  const method = body ? "POST" : "GET";
  const options = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
  const response = await fetch(path, options);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Refusal(reply?.error?.message ?? `HTTP ${response.status}`, response.status);
}

export const get = async (path) => (await open(path, undefined, AbortSignal.timeout(READ_MS))).json();

export const post = async (path, body = {}) => (await open(path, body)).json();

export const describe = (id) => get(`cluster/requests/${encodeURIComponent(id)}`);

export const explain = (error) =>
  error instanceof Refusal ? error.message : "the server cannot be reached";

/** The events of a stream. It throws if one is an error, or if the stream is cut short. */
export async function* events(path, body, signal) {
  const response = await open(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let whole = false;
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      whole ||= line === "data: [DONE]";
      if (!line.startsWith("data: {")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
  if (!whole) throw new Refusal("the answer was cut short");
}
