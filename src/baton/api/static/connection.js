// Shows the server's state in the masthead and in a banner, and asks for a key when one is needed.

import { byId, note, write } from "./dom.js";
import { explain, getKey, setKey } from "./server.js";

const LABELS = {
  live: "Live",
  unready: "Not ready",
  closing: "Shutting down",
  silent: "Not answering",
  disconnected: "Disconnected",
  locked: "Key needed",
};

export class Connection {
  #model = null;
  #closing = false; // as the server last said

  constructor(changed) {
    byId("key").addEventListener("input", () => write(byId("key-error"), ""));
    byId("unlock").addEventListener("submit", (event) => {
      event.preventDefault();
      setKey(byId("key").value.trim());
      byId("key").value = "";
      changed();
    });
  }

  get state() {
    return document.body.dataset.state;
  }

  answered({ models, closing, unready }) {
    this.#model = models.map(({ model }) => model).join(", ");
    this.#closing = closing;
    write(byId("model"), this.#model);
    write(byId("key-error"), "");
    byId("unlock").hidden = true;
    document.querySelector("main").hidden = false;
    if (closing) this.#enter("closing", "The server is shutting down. It refuses new requests, and lets running ones finish.");
    else if (unready) this.#enter("unready", `The server is not ready: ${unready}.`);
    else this.#enter("live");
  }

  /** For a poll that is overdue, but has not failed yet. */
  silent() {
    this.#enter("silent", "The server is not answering, so this page may be out of date.");
  }

  failed(error) {
    if (error.code === "operator_only") {
      this.#lock("This key can use the model, but the dashboard needs the operator's key. Enter that one.");
    } else if (error.status === 401) {
      this.#lock("The server did not accept this key.");
    } else {
      // The last known state stays on the page, dimmed.
      const cause = this.#closing ? "the server has shut down" : explain(error);
      this.#enter("disconnected", `Disconnected: ${cause}. Trying again.`);
    }
  }

  #lock(refusal) {
    if (getKey() !== null) write(byId("key-error"), refusal);
    setKey(null);
    this.#enter("locked");
    if (!byId("unlock").hidden) return;
    byId("warning").close();
    document.querySelector("main").hidden = true;
    byId("unlock").hidden = false;
    byId("key").focus();
  }

  #enter(state, banner = "") {
    document.body.dataset.state = state;
    write(byId("connection"), LABELS[state]);
    note(byId("outage"), banner);
    const name = this.#model === null ? "Baton" : `Baton: ${this.#model}`;
    document.title = state === "live" ? name : `${LABELS[state]} – ${name}`;
  }
}
