// The chat box, and the buttons that drain the worker that is answering and add one back.

import { Answer } from "./answer.js";
import { byId, element, enable, list, note, offer, tag, write } from "./dom.js";
import { plural } from "./format.js";
import { choices, generates, modelNamed, shortName } from "./models.js";
import { Poll } from "./polling.js";
import { pool } from "./pooling.js";
import { describe, explain } from "./server.js";
import { events } from "./stream.js";

const LEGS_MS = 100;
const MOST_TOKENS = 1024;
const LONG_TOKENS = 2000; // over ten seconds of the smallest model, which leaves time to drain
const PROMPT_ROOM = 128;
const STORIES = {
  chat: "Tell a long story about a relay team that runs around the world, one chapter for each country.",
  completion: "Chapter One\n\nThe relay team set out at dawn to run around the world.",
};
const PLACEHOLDERS = {
  chat: "Ask something",
  completion: "This model has no chat template, so it continues your text",
  embedding: "Texts to embed, one on each line",
  reranking: "A query, and then one document on each line",
  classification: "Texts to classify, one on each line",
};
const POOLING_INTRO = "This model writes no text. It reads each line of the box, and Shift+Enter starts a new line.";
const IDLE = "Nothing is being answered";
const INTRO =
  "Start a long answer, then drain the worker that is writing it. The answer carries on from the next token, and each stretch is marked with the worker that wrote it.";

export class Chat {
  #controls;
  #timeline;
  #overview;
  #messages = [];
  #running = null; // what stops the answer that is under way
  #writer = null;
  #drained = null; // the model, role and size of the pool that this box last drained from
  #log = byId("conversation");
  #end = 0; // where the log was last scrolled to, other than by its reader
  #errors;

  constructor(controls, timeline, errors) {
    this.#controls = controls;
    this.#timeline = timeline;
    this.#errors = errors;
    const on = (id, kind, act) => byId(id).addEventListener(kind, act);
    on("ask", "submit", (event) => {
      event.preventDefault();
      if (!this.#running) this.#send();
    });
    on("prompt", "keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      byId("ask").requestSubmit();
    });
    on("story", "click", () => this.#running || this.#ask(STORIES[this.#model.task], true));
    on("chat-model", "change", () => this.#draw());
    on("stop", "click", () => this.#running?.abort());
    on("clear", "click", () => this.#running || this.#clear());
    on("drain-writer", "click", () => this.#drain());
    on("restore", "click", () => this.#restore());
    this.#clear();
  }

  /** The chosen model, or the model of the chosen adapter. */
  get #model() {
    return choices(this.#overview).find(({ name }) => name === byId("chat-model").value).model;
  }

  get #canDrain() {
    return Boolean(this.#running) && this.#controls.find(this.#writer)?.state === "ready";
  }

  update(overview) {
    this.#overview = overview;
    const names = choices(overview).map(({ name }) => name);
    offer(byId("chat-model"), names, (name) => shortName(overview, name) + (modelNamed(overview, name) ? "" : " (adapter)"));
    this.#draw();
  }

  #draw() {
    const writes = generates(this.#model);
    const intro = this.#log.querySelector(".empty");
    if (intro) write(intro, writes ? INTRO : POOLING_INTRO);
    byId("prompt").placeholder = PLACEHOLDERS[this.#model.task];
    byId("demo").hidden = !writes;
    byId("chat-hint").hidden = !writes || !byId("chat-model").hidden;
    this.#drawButtons();
  }

  #drawButtons() {
    for (const id of ["send", "story"]) enable(byId(id), !this.#running);
    enable(byId("stop"), Boolean(this.#running));
    enable(byId("clear"), !this.#running);
    enable(byId("drain-writer"), this.#canDrain);
    byId("drain-writer").classList.toggle("primary", this.#canDrain);
    const { model, role, size } = this.#drained ?? {};
    const isShort = role && this.#controls.size(model, role) < size;
    if (!isShort && document.activeElement === byId("restore")) byId("drain-writer").focus();
    note(byId("restore"), isShort ? `Bring back a ${role === "both" ? "" : `${role} `}worker` : "");
  }

  #clear() {
    this.#messages = [];
    this.#log.replaceChildren(element("p", { class: "empty" }));
    if (this.#overview) this.#draw();
    this.#errors.clear();
    write(byId("chat-status"), IDLE);
    this.#drawShares([]);
  }

  async #drain() {
    if (!this.#canDrain) return;
    const { id, model, role } = this.#controls.find(this.#writer);
    const size = this.#controls.size(model, role);
    if (await this.#controls.drain(id, this.#errors, { sure: true })) this.#drained = { model, role, size };
  }

  async #restore() {
    if (await this.#controls.resize(this.#drained.model, this.#drained.role, 1, this.#errors)) this.#drained = null;
    this.#drawButtons();
  }

  #request(prompt, long) {
    const { task, max_model_len } = this.#model;
    const body = { model: byId("chat-model").value, stream: true, return_token_ids: true };
    if (long) {
      const tokens = Math.min(LONG_TOKENS, Math.max(max_model_len - PROMPT_ROOM, max_model_len >> 2));
      Object.assign(body, { min_tokens: tokens, max_tokens: tokens, temperature: 0.7, repetition_penalty: 1.1 });
    }
    if (task === "chat") {
      return ["v1/chat/completions", { ...body, messages: [...this.#messages, { role: "user", content: prompt }] }];
    }
    return ["v1/completions", { max_tokens: Math.min(MOST_TOKENS, max_model_len >> 1), ...body, prompt }];
  }

  async #send() {
    const box = byId("prompt");
    const prompt = box.value;
    box.value = "";
    if (await (generates(this.#model) ? this.#ask(prompt, false) : this.#pool(prompt))) return;
    box.value = box.value ? `${prompt}\n${box.value}` : prompt; // keeps what was typed meanwhile too
  }

  /** Like `#ask`, for a model that writes no text. */
  async #pool(prompt) {
    const { signal } = (this.#running = new AbortController());
    this.#errors.clear();
    this.#drawShares([]);
    write(byId("chat-status"), "Waiting for the result");
    this.#drawButtons();
    const reply = await pool(this.#model.task, byId("chat-model").value, prompt, signal).catch((error) => {
      if (!signal.aborted) this.#errors.show(`Could not get a result: ${explain(error)}.`, error);
    });
    if (reply) {
      this.#log.querySelector(".empty")?.remove();
      this.#log.append(element("p", { class: "question" }, prompt), element("p", { class: "answer" }, reply.lines.join("\n")));
      this.#scrollToEnd();
      if (reply.id) this.#timeline.open(reply.id);
    }
    write(byId("chat-status"), reply ? "Finished" : IDLE);
    this.#running = null;
    this.#drawButtons();
    return Boolean(reply);
  }

  /** Returns false, with the conversation as it was, if it failed or was stopped before any text came. */
  async #ask(prompt, long) {
    const before = { messages: this.#messages, nodes: [...this.#log.children] };
    if (long) this.#clear();
    const answer = new Answer();
    const running = (this.#running = new AbortController());
    let id = null;
    let said = "";
    let hasText = false;
    let ending = "Finished";
    let failure = null;
    let isCut = false;
    const noteCut = () => {
      isCut = true;
      this.#writer = null;
      write(byId("chat-status"), "Connection lost; resuming");
      this.#drawButtons();
    };
    const follow = async () => {
      // Keep showing the text without its worker marks. The next try may succeed.
      const legs = isCut ? null : (await describe(id).catch(() => null))?.legs;
      if (!legs || isCut) return;
      this.#keepingEndInView(() => answer.mark(legs, this.#overview.passthrough));
      if (this.#running === running) this.#noteWriter(legs);
    };
    const poll = new Poll(follow, LEGS_MS);

    this.#log.querySelector(".empty")?.remove();
    this.#log.append(element("p", { class: "question" }, prompt), answer.node);
    this.#scrollToEnd();
    this.#errors.clear();
    write(byId("chat-status"), "Waiting for the first token");
    this.#drawShares([]);
    this.#drawButtons();
    try {
      for await (const event of events(...this.#request(prompt, long), running.signal, noteCut)) {
        if (isCut) {
          isCut = false;
          ending = "Finished, after resuming";
          write(byId("chat-status"), "Resumed");
          answer.noteResumed();
        }
        const { text, delta, token_ids } = event.choices[0] ?? {};
        const content = text ?? delta?.content ?? "";
        said += content;
        hasText ||= Boolean(content || delta?.reasoning);
        this.#keepingEndInView(() => answer.add((delta?.reasoning ?? "") + content, token_ids?.length ?? 0));
        if (id === null) {
          this.#timeline.open((id = event.id));
          poll.now();
        }
      }
    } catch (error) {
      ending = running.signal.aborted ? "Stopped" : "Failed";
      if (ending === "Failed") failure = error;
    }
    poll.stop();
    if (id !== null) await follow();
    if (said) this.#messages.push({ role: "user", content: prompt }, { role: "assistant", content: said });
    const isKept = hasText || ending.startsWith("Finished");
    if (!isKept) {
      this.#messages = before.messages;
      this.#log.replaceChildren(...before.nodes);
      this.#scrollToEnd();
      if (failure) this.#errors.show(`Could not get an answer: ${explain(failure)}.`, failure);
    } else if (failure) {
      const mark = element("p", { class: "problem" }, `The answer broke off here: ${explain(failure)}.`);
      this.#keepingEndInView(() => this.#log.append(mark));
    }
    write(byId("chat-status"), isKept ? ending : IDLE);
    this.#running = this.#writer = null;
    this.#drawButtons();
    return isKept;
  }

  #noteWriter(legs) {
    this.#writer = legs.findLast((leg) => leg.stage !== "encode")?.worker;
    if (this.#writer) write(byId("chat-status"), `${this.#writer} is answering`);
    if (!this.#overview.passthrough) this.#drawShares(legs.filter((leg) => leg.output_tokens));
    this.#drawButtons();
  }

  /** Names the answer's workers in a fixed line, since their marks soon scroll out of view. */
  #drawShares(legs) {
    const items = legs.map((leg, index) => ({ ...leg, key: `${index} ${leg.worker}` }));
    list(byId("shares"), items, (leg) => leg.key, ({ worker }) => {
      const tokens = element("span");
      return {
        node: element("li", {}, tag(worker), tokens),
        update: (leg) => write(tokens, ` ${plural(leg.output_tokens, "token")}`),
      };
    });
  }

  #keepingEndInView(change) {
    const log = this.#log;
    // The box shrinks with the timeline beside it, which hides the end though nobody has scrolled.
    const follows = log.scrollTop >= this.#end || log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    change();
    if (follows) this.#scrollToEnd();
  }

  #scrollToEnd() {
    this.#log.scrollTop = this.#log.scrollHeight;
    this.#end = this.#log.scrollTop;
  }
}
