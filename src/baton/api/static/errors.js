// A line that says why an action failed, until the cause has gone.
//
// The line is cleared when the person acts again or changes a field in its panel. If the server was
// the cause, it is also cleared when the server or its workers change, or have been well for a while.

import { write } from "./dom.js";

const READING_MS = 15_000;
const BAD_REQUEST = [400, 413]; // no change in the server mends these

export class ErrorLine {
  #node;
  #failure = null; // when the server caused an error, and how the first poll after that found it

  constructor(node) {
    this.#node = node;
    node.closest(".panel").addEventListener("input", () => this.clear());
  }

  show(text, error) {
    write(this.#node, text);
    this.#node.scrollIntoView({ block: "nearest" });
    this.#failure = BAD_REQUEST.includes(error.status) ? null : { time: performance.now() };
  }

  clear() {
    write(this.#node, "");
    this.#failure = null;
  }

  /** Takes each poll's result: when it was `asked`, and a text that changes when the server does. */
  update({ asked, situation, isLive }) {
    const failure = this.#failure;
    if (!failure || asked < failure.time) return;
    failure.situation ??= situation;
    if (situation !== failure.situation || (isLive && asked - failure.time > READING_MS)) this.clear();
  }
}
