// The list of recent requests.

import { byId, element, list, note, tag, write } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { choices, generates, modelNamed, shortName } from "./models.js";
import { get } from "./server.js";
import { link } from "./timeline.js";

export class Requests {
  #rows = byId("request-rows");
  #shown = [];
  #search = "";
  // Only the person changes this. `:hover` would also change when a panel above grows or shrinks,
  // and a touch screen leaves it on whatever was tapped last.
  #isPointedAt = false;

  constructor(changed) {
    byId("search").addEventListener("input", changed);
    const point = ({ pointerType, target }) => (this.#isPointedAt = pointerType !== "touch" && this.#rows.contains(target));
    for (const kind of ["pointerdown", "pointermove", "wheel"]) document.addEventListener(kind, point, { passive: true });
    document.documentElement.addEventListener("pointerleave", point);
  }

  async fetch() {
    const search = byId("search").value.trim();
    return { search, ...(await get(`cluster/requests?${new URLSearchParams({ search })}`)) };
  }

  update({ search, requests }, overview, open) {
    // On a busy server, a row would be gone before it could be opened.
    const held = search === this.#search && (this.#isPointedAt || this.#rows.matches(":has(:focus-visible)"));
    const fresh = new Map(requests.map((request) => [request.id, request]));
    this.#shown = held ? this.#shown.map((request) => fresh.get(request.id) ?? request) : requests;
    this.#search = search;
    byId("requests-held").hidden = !held;
    const none = search ? "No recent request has this in its id." : "No requests yet. Send one from Try it.";
    note(byId("no-requests"), this.#shown.length ? "" : none);
    const named = choices(overview).length > 1 || this.#shown.some((request) => request.adapter);
    byId("request-table").classList.toggle("named", named);
    const items = this.#shown.flatMap((request) => {
      const [model, name] = [modelNamed(overview, request.model), shortName(overview, request.adapter ?? request.model)];
      const item = { key: `request ${request.id}`, make: row, request, model, name, open };
      return request.reason ? [item, { ...item, key: `reason ${request.id}`, make: reasonRow }] : [item];
    });
    list(this.#rows, items, (item) => item.key, (item) => item.make(item));
  }
}

/** Why a request was refused or failed, under its row. */
function reasonRow({ request: { id, reason } }) {
  const text = element("p", { class: "reason" }, reason);
  const node = element("tr", {}, element("td", { colspan: 9 }, text));
  return { node, update: ({ open }) => node.setAttribute("aria-current", id === open) };
}

function row({ request: { id, arrived, model, adapter }, name }) {
  const outcome = element("span", { class: "state" });
  const path = element("td", { class: "path" });
  const numbers = [0, 1, 2, 3].map(() => element("td", { class: "number" }));
  const node = element(
    "tr",
    {},
    element("td", {}, element("a", { class: "id", href: link(id) }, id)),
    element("td", {}, clock(arrived)),
    element("td", {}, outcome),
    element("td", { class: "model", title: adapter ? `${adapter}, an adapter of ${model}` : model }, name),
    path,
    ...numbers,
  );

  function update({ request, model, open }) {
    node.dataset.state = request.outcome;
    node.setAttribute("aria-current", id === open);
    write(outcome, [request.outcome, request.status].filter(Boolean).join(" "));
    list(path, [...request.workers.entries()], String, ([, worker]) => ({ node: tag(worker) }));
    const late = request.first_token_ms > (model.targets.ttft_ms ?? Infinity);
    write(numbers[0], count(request.prompt_tokens));
    write(numbers[1], count(generates(model) ? request.output_tokens : null));
    write(numbers[2], (late ? "late: " : "") + duration(request.first_token_ms));
    write(numbers[3], duration(request.elapsed_ms));
    numbers[2].classList.toggle("late", late);
  }
  return { node, update };
}
