// The pools, with a card for each worker.

import { byId, element, enable, hue, list, note, write } from "./dom.js";
import { Flows } from "./flows.js";
import { ago, count, percent, plural } from "./format.js";

const POOLS = { encode: "Encode", prefill: "Prefill", decode: "Decode", both: "Both" };
const ROLES = ["prefill", "decode", "both"];
// The states of a worker that has left, in words.
const DEPARTURES = {
  gone: "It left as planned",
  lost: "It crashed, froze or lost its connection",
  stopped: "It ended before it was ready",
};
const LOST_SECONDS = 300; // how long a crash stays listed, so that someone who looked away sees it
const MANY = 8; // more than this get small cards, and a filter

export class Workers {
  #controls;
  #flows = new Flows();
  #known = new Map(); // the workers that are listed, and those that have lately left
  #overview;
  #errors;

  constructor(controls, errors) {
    this.#controls = controls;
    this.#errors = errors;
    byId("worker-filter").addEventListener("input", () => this.#draw());
    byId("grow").addEventListener("submit", (event) => {
      event.preventDefault();
      controls.resize(byId("grow-role").value, 1, this.#errors);
    });
  }

  update(overview, workers) {
    const current = new Map(workers.map((worker) => [worker.id, worker]));
    for (const worker of this.#departures(overview)) {
      const seconds = worker.state === "lost" ? LOST_SECONDS : overview.flow_seconds;
      if (!current.has(worker.id) && worker.seconds_ago <= seconds) current.set(worker.id, worker);
    }
    // A card keeps its place when its worker leaves, so that no button moves under the pointer.
    const ids = [...this.#known.keys(), ...current.keys()].filter((id) => current.has(id));
    this.#known = new Map(ids.map((id) => [id, current.get(id)]));
    this.#overview = overview;
    const ready = workers.filter((worker) => worker.state === "ready").length;
    const lost = [...current.values()].filter((worker) => worker.state === "lost").length;
    const losses = lost ? `, ${count(lost)} lost in the last ${LOST_SECONDS / 60} minutes` : "";
    write(byId("worker-count"), `${ready} of ${plural(workers.length, "worker")} ready${losses}`);
    this.#draw();
  }

  /** The workers that may have left. Of two entries for one worker, the first counts. */
  *#departures(overview) {
    for (const { worker: id, role, planned, seconds_ago } of overview.departures) {
      yield { id, role, host: "", state: planned ? "gone" : "lost", seconds_ago };
    }
    // The server reports no departure for a worker that never became ready.
    for (const worker of this.#known.values()) {
      if (!["starting", "stopped"].includes(worker.state)) continue;
      const ended = worker.ended ?? Date.now();
      yield { ...worker, state: "stopped", ended, seconds_ago: (Date.now() - ended) / 1000 };
    }
  }

  #draw() {
    const filter = byId("worker-filter");
    const many = this.#known.size > MANY;
    filter.hidden = !many && !filter.value && document.activeElement !== filter;
    byId("map").classList.toggle("many", many);
    const matches = (worker) => [worker.id, worker.host, worker.state].some((s) => s.includes(filter.value));
    const shown = [...this.#known.values()].filter(matches);
    const pools = Object.keys(POOLS)
      .map((role) => ({ role, workers: shown.filter((worker) => worker.role === role) }))
      .filter((pool) => pool.workers.length);
    const none = filter.value ? "No worker matches." : "No workers. Add one, or join one with baton worker.";
    byId("map").classList.toggle("crowded", pools.length > 2);
    note(byId("no-workers"), shown.length ? "" : none);

    const focused = byId("pools").contains(document.activeElement) && document.activeElement;
    list(byId("pools"), pools, (pool) => pool.role, (pool) => this.#pool(pool.role));
    if (focused && !focused.isConnected) refocus(focused);
    this.#flows.update(this.#overview);
  }

  #pool(role) {
    const button = (by, sign, label) => {
      const made = element("button", { class: "step", "aria-label": label, title: label }, sign);
      made.addEventListener("click", () => this.#controls.resize(role, by, this.#errors));
      return made;
    };
    const fewer = button(-1, "−", `One ${role} worker fewer`);
    const more = button(1, "+", `One ${role} worker more`);
    const size = element("span", { class: "quiet" });
    const cards = element("ul", { class: "cards" });
    const header = element("header", {}, element("h3", {}, POOLS[role]), size, fewer, more);
    return {
      node: element("div", { class: "pool", "data-role": role }, header, cards),
      update: ({ workers }) => {
        write(size, count(workers.filter((worker) => !(worker.state in DEPARTURES)).length));
        enable(fewer, this.#controls.size(role) > 0);
        list(cards, workers, (worker) => worker.id, (worker) => this.#card(worker));
      },
    };
  }

  #card({ id, role }) {
    const options = (role === "encode" ? [role] : ROLES).map((each) => element("option", {}, each));
    const select = element("select", { "aria-label": `Role of ${id}` }, ...options);
    const apply = element("button", { class: "primary", "aria-label": `Apply to ${id}`, hidden: "" }, "Apply");
    const drain = element("button", { "aria-label": `Drain ${id}` }, "Drain");
    const [state, load, use, kept, where] = ["state", "load", "use", "kept", "where quiet"].map((name) =>
      element("span", { class: name }),
    );
    const [pinned, cached] = ["pinned", "cached"].map((name) => element("i", { class: name }));
    const meter = element("span", { class: "meter" }, pinned, cached);
    const node = element(
      "li",
      { class: "card", "data-worker": id, "data-hue": hue(id) },
      element("div", { class: "name" }, element("b", { title: id }, id), state),
      element("div", { class: "actions" }, select, apply, drain),
      load,
      where,
      element("div", { class: "memory" }, meter, element("span", {}, use, kept)),
    );
    const stays = () => ["ready", "starting"].includes(node.dataset.state);
    // An arrow key, a letter or a stray touch changes a list, so only Apply changes the worker.
    function choose(choice) {
      select.value = stays() ? choice : role;
      apply.hidden = select.value === role;
      drain.hidden = !apply.hidden; // a card has room for only one button
    }
    choose(role);
    select.addEventListener("change", () => choose(select.value));
    select.addEventListener("keydown", (event) => event.key === "Escape" && choose(role));
    apply.addEventListener("click", async () => {
      select.focus();
      // If it works, the worker gets a new card in its new pool.
      if (!(await this.#controls.setRole(id, select.value, this.#errors))) choose(role);
    });
    drain.addEventListener("click", () => stays() && this.#controls.drain(id, this.#errors));

    function update(worker) {
      node.dataset.state = worker.state;
      write(state, worker.state);
      for (const control of [select, drain]) enable(control, stays());
      if (!stays()) choose(role);
      node.classList.toggle("departed", worker.state in DEPARTURES);
      if (worker.state in DEPARTURES) return write(load, `${DEPARTURES[worker.state]} ${ago(worker.seconds_ago)}`);
      write(load, `${worker.running} running, ${worker.waiting} waiting`);
      const power = worker.devices.length ? plural(worker.devices.length, "device") : plural(worker.threads, "thread");
      write(where, `${worker.backend}, ${power}`);
      where.title = `${worker.host}, pid ${worker.pid}`;
      const [name, pages] = role === "encode" ? ["Cache", worker.embeddings] : ["KV", worker.pages];
      const share = (part) => (pages.total ? (100 * part) / pages.total : 0);
      pinned.style.width = `${share(pages.pinned)}%`;
      cached.style.width = `${share(pages.cached)}%`;
      write(use, `${name} ${percent(share(pages.pinned))} in use`);
      write(kept, `, ${percent(share(pages.cached))} cached`);
    }
    return { node, update };
  }
}

/** A card that changes pools is made anew, so the focus goes to the control of the same name. */
function refocus(lost) {
  const label = lost.getAttribute("aria-label");
  const controls = [...byId("pools").querySelectorAll("[aria-label]")];
  const heir = controls.find((each) => each.getAttribute("aria-label") === label);
  (heir ?? byId("workers-title")).focus({ preventScroll: !heir });
}
