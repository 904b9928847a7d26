// The list of recent requests.

import { byId, element, list, note, tag, write } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { get } from "./server.js";
import { link } from "./timeline.js";

export class Requests {
  #rows = byId("request-rows");
  #shown = [];
  #search = "";
  #isTouch = false; // a touch screen leaves `:hover` on whatever was tapped last

  constructor(changed) {
    byId("search").addEventListener("input", changed);
    for (const kind of ["pointerdown", "pointermove"]) {
      document.addEventListener(kind, (event) => (this.#isTouch = event.pointerType === "touch"));
    }
  }

  async fetch() {
    const search = byId("search").value.trim();
    return { search, ...(await get(`cluster/requests?${new URLSearchParams({ search })}`)) };
  }

  update({ search, requests }, targets, open) {
    // On a busy server, a row would be gone before it could be opened.
    const isPointedAt = !this.#isTouch && this.#rows.matches(":hover");
    const held = search === this.#search && (isPointedAt || this.#rows.matches(":has(:focus-visible)"));
    const fresh = new Map(requests.map((request) => [request.id, request]));
    this.#shown = held ? this.#shown.map((request) => fresh.get(request.id) ?? request) : requests;
    this.#search = search;
    byId("requests-held").hidden = !held;
    const none = search ? "No recent request has this in its id." : "No requests yet. Send one from Try it.";
    note(byId("no-requests"), this.#shown.length ? "" : none);
    const items = this.#shown.flatMap((request) => {
      const item = { key: `request ${request.id}`, make: row, request, targets, open };
      return request.reason ? [item, { ...item, key: `reason ${request.id}`, make: reasonRow }] : [item];
    });
    list(this.#rows, items, (item) => item.key, (item) => item.make(item));
  }
}

/** Why a request was refused or failed, under its row. */
function reasonRow({ request: { id, reason } }) {
  const text = element("p", { class: "reason" }, reason);
  const node = element("tr", {}, element("td", { colspan: 8 }, text));
  return { node, update: ({ open }) => node.setAttribute("aria-current", id === open) };
}

function row({ request: { id, arrived } }) {
  const outcome = element("span", { class: "state" });
  const path = element("td", { class: "path" });
  const numbers = [0, 1, 2, 3].map(() => element("td", { class: "number" }));
  const node = element(
    "tr",
    {},
    element("td", {}, element("a", { class: "id", href: link(id) }, id)),
    element("td", {}, clock(arrived)),
    element("td", {}, outcome),
    path,
    ...numbers,
  );

  function update({ request, targets, open }) {
    node.dataset.state = request.outcome;
    node.setAttribute("aria-current", id === open);
    write(outcome, [request.outcome, request.status].filter(Boolean).join(" "));
    list(path, [...request.workers.entries()], String, ([, worker]) => ({ node: tag(worker) }));
    const late = targets.ttft_ms !== null && request.first_token_ms > targets.ttft_ms;
    write(numbers[0], count(request.prompt_tokens));
    write(numbers[1], count(request.output_tokens));
    write(numbers[2], (late ? "late: " : "") + duration(request.first_token_ms));
    write(numbers[3], duration(request.elapsed_ms));
    numbers[2].classList.toggle("late", late);
  }
  return { node, update };
}
