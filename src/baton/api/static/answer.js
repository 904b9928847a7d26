// An answer's text, marked with the worker that wrote each token.
//
// The stream has an event for each token, and the request's legs say how many each worker wrote,
// in order. So nothing is guessed: a token is shown at once, and marked when a leg has counted it.

import { element, hue, tag } from "./dom.js";

export class Answer {
  #tokens = []; // the text of each, which may be empty
  #marked = 0;
  #runs = [];
  #hasResumed = false;
  #pending = element("span", { class: "pending" });
  node = element("p", { class: "answer" }, this.#pending);

  /** Text that arrives with no token was held back by the server, and belongs to the previous token. */
  add(text, tokens) {
    if (this.#hasResumed) return this.node.append(text);
    if (tokens) this.#tokens.push(...Array(tokens - 1).fill(""), text);
    else if (this.#tokens.length > this.#marked) this.#tokens[this.#tokens.length - 1] += text;
    else return (this.#runs.at(-1) ?? this.node).append(text);
    this.#pending.append(text);
  }

  /** The legs of a resumed request may count tokens that were shown before, so the marks end here. */
  noteResumed() {
    this.#hasResumed = true;
    this.#pending.removeAttribute("class");
    this.node.append(element("span", { class: "tag resumed" }, "resumed"));
  }

  /** With --passthrough, one worker writes the whole reply, and its leg counts chunks, not tokens. */
  mark(legs, passthrough) {
    if (this.#hasResumed) return;
    let end = 0;
    for (const [index, leg] of legs.filter((each) => each.output_tokens).entries()) {
      end = passthrough ? Infinity : end + leg.output_tokens;
      const tokens = this.#tokens.slice(this.#marked, end);
      if (!tokens.length) continue;
      const run = (this.#runs[index] ??= this.#begin(leg.worker));
      run.append(tokens.join(""));
      run.dataset.tokens = Number(run.dataset.tokens) + tokens.length;
      this.#marked += tokens.length;
    }
    this.#pending.textContent = this.#tokens.slice(this.#marked).join("");
  }

  #begin(worker) {
    const run = element("span", { class: "run", "data-worker": worker, "data-hue": hue(worker), "data-tokens": 0 });
    run.title = `Written by ${worker}`;
    this.#pending.before(tag(worker), run);
    return run;
  }
}
