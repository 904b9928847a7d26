// Reads a stream of events, and resumes it after a cut, by the rules of baton/client/resumption.py.

import { open, Refusal } from "./server.js";

const PATIENCE_MS = 120_000;
const FIRST_DELAY_MS = 50;
const LONGEST_DELAY_MS = 2000;
const RETRIED_STATUSES = [429, 502, 503, 504];

/** Yields each event once, and calls `onCut` before each new try. It throws if the answer cannot be finished. */
export async function* events(path, body, signal, onCut) {
  let canResume = false;
  let lastId = null;
  let waited = 0; // since the last event
  while (true) {
    try {
      const response = await open(path, body, signal, lastId ? { "last-event-id": lastId } : {});
      if (lastId && response.headers.get("baton-resumed-from") !== lastId) {
        response.body.cancel();
        throw new Refusal("the server, or a proxy before it, ignores Last-Event-ID");
      }
      canResume = response.headers.has("baton-resumable");
      for await (const { id, data, retry } of wholeEvents(response)) {
        if (data === undefined) continue;
        if (data === "[DONE]") return;
        const event = JSON.parse(data);
        if (event.error) throw new Refusal(event.error.message, retry ? 503 : undefined);
        [lastId, waited] = [id, 0];
        yield event;
      }
      throw new Refusal("the answer was cut short", 503);
    } catch (error) {
      const isCut = error instanceof TypeError || RETRIED_STATUSES.includes(error.status); // fetch throws TypeErrors
      if (!isCut || !canResume || waited >= PATIENCE_MS) throw error;
    }
    onCut();
    const delay = Math.min(Math.max(FIRST_DELAY_MS, waited), LONGEST_DELAY_MS) * (0.5 + Math.random() / 2);
    waited += delay;
    await new Promise((wake) => {
      setTimeout(wake, delay);
      signal.onabort = wake; // and then the next `open` throws
    });
  }
}

/** Yields the fields of each event. One that the connection cuts short is dropped. */
async function* wholeEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const whole = (rest + read.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) {
      yield Object.fromEntries(event.split("\n").map((line) => line.split(/: ?(.*)/s, 2)));
    }
  }
}
