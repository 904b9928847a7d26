// Each model's pools, with a card for each worker.

import { byId, element, enable, hue, list, note, offer, write } from "./dom.js";
import { Flows } from "./flows.js";
import { ago, count, percent, plural } from "./format.js";
import { generates, isOutgoing, modelNamed, shortName } from "./models.js";

const POOLS = { encode: "Encode", prefill: "Prefill", decode: "Decode", both: "Both" };
const ROLES = ["prefill", "decode", "both"];
// The states of a worker that has left, in words.
const DEPARTURES = {
  gone: "It left as planned",
  lost: "It crashed, froze or lost its connection",
  stopped: "It ended before it was ready",
};
const SWAPS = {
  loading: (path) => `Loading new weights from ${path}. The old ones serve until they are ready.`,
  holding: (path) => `Changing to the weights in ${path}. Memory holds only one copy, so new requests wait.`,
  finishing: (path) => `New requests get the weights in ${path}. Running answers finish on the old ones.`,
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
    byId("grow-model").addEventListener("change", () => this.#draw());
    byId("grow").addEventListener("submit", (event) => {
      event.preventDefault();
      const role = byId("grow-role");
      controls.resize(byId("grow-model").value, role.hidden ? "both" : role.value, 1, this.#errors);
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
    offer(byId("grow-model"), overview.models.map(({ model }) => model), (name) => shortName(overview, name));
    const ready = workers.filter((worker) => worker.state === "ready").length;
    const lost = [...current.values()].filter((worker) => worker.state === "lost").length;
    const losses = lost ? `, ${count(lost)} lost in the last ${LOST_SECONDS / 60} minutes` : "";
    write(byId("worker-count"), `${ready} of ${plural(workers.length, "worker")} ready${losses}`);
    this.#draw();
  }

  /** The workers that may have left. Of two entries for one worker, the first counts. */
  *#departures(overview) {
    for (const { worker: id, model, role, planned, seconds_ago } of overview.departures) {
      yield { id, model, role, host: "", state: planned ? "gone" : "lost", seconds_ago };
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
    byId("grow-role").hidden = !this.#hasRoles(byId("grow-model").value);
    const many = this.#known.size > MANY;
    filter.hidden = !many && !filter.value && document.activeElement !== filter;
    byId("map").classList.toggle("many", many);
    const matches = (worker) => [worker.id, worker.model, worker.host, worker.state].some((s) => s.includes(filter.value));
    const shown = [...this.#known.values()].filter(matches);
    const models = this.#overview.models.map((each) => ({ ...each, workers: shown.filter(({ model }) => model === each.model) }));
    const none = filter.value ? "No worker matches." : "No workers. Add one, or join one with baton worker.";
    note(byId("no-workers"), shown.length ? "" : none);

    const focused = byId("models").contains(document.activeElement) && document.activeElement;
    list(byId("models"), models, ({ model }) => model, ({ model }) => this.#model(model));
    if (focused && !focused.isConnected) refocus(focused);
    this.#flows.update(this.#overview);
  }

  /** A model that writes no text has no decoding to hand over. */
  #hasRoles = (model) => generates(modelNamed(this.#overview, model));

  #model(name) {
    const facts = element("span", { class: "quiet" });
    const header = element("header", {}, element("h3", {}, name), facts);
    const swapping = element("p", { class: "swap", role: "status" });
    const grid = element("div", { class: "pools" });
    const update = ({ task, adapters, system_fingerprint, swap, workers }) => {
      header.hidden = this.#overview.models.length < 2 && !adapters.length && !swap;
      const words = [task, adapters.length && plural(adapters.length, "adapter"), system_fingerprint ?? "no worker is ready"];
      write(facts, words.filter(Boolean).join(", "));
      note(swapping, swap ? SWAPS[swap.stage](swap.path) : "");
      const pools = Object.keys(POOLS)
        .map((role) => ({ role, workers: workers.filter((worker) => worker.role === role) }))
        .filter((pool) => pool.workers.length);
      grid.classList.toggle("crowded", pools.length > 2);
      list(grid, pools, ({ role }) => role, ({ role }) => this.#pool(name, role));
    };
    return { node: element("div", { class: "model", "data-model": name }, header, swapping, grid), update };
  }

  #pool(model, role) {
    const button = (by, sign, label) => {
      const made = element("button", { class: "step", "aria-label": label, title: label }, sign);
      made.addEventListener("click", () => this.#controls.resize(model, role, by, this.#errors));
      return made;
    };
    const fewer = button(-1, "−", `One ${role} worker${this.#controls.of(model)} fewer`);
    const more = button(1, "+", `One ${role} worker${this.#controls.of(model)} more`);
    const size = element("span", { class: "quiet" });
    const cards = element("ul", { class: "cards" });
    const header = element("header", {}, element("h4", {}, POOLS[role]), size, fewer, more);
    return {
      node: element("div", { class: "pool", "data-role": role }, header, cards),
      update: ({ workers }) => {
        write(size, count(workers.filter((worker) => !(worker.state in DEPARTURES)).length));
        enable(fewer, this.#controls.size(model, role) > 0);
        list(cards, workers, (worker) => worker.id, (worker) => this.#card(worker));
      },
    };
  }

  #card({ id, model, role }) {
    const options = (role === "encode" ? [role] : ROLES).map((each) => element("option", {}, each));
    const select = element("select", { "aria-label": `Role of ${id}` }, ...options);
    select.hidden = role === "both" && !this.#hasRoles(model);
    const apply = element("button", { class: "primary", "aria-label": `Apply to ${id}`, hidden: "" }, "Apply");
    const drain = element("button", { "aria-label": `Drain ${id}` }, "Drain");
    const [state, load, use, kept, where] = ["state", "load", "use", "kept", "where quiet"].map((name) =>
      element("span", { class: name }),
    );
    const [pinned, cached] = ["pinned", "cached"].map((name) => element("i", { class: name }));
    const meter = element("span", { class: "meter" }, pinned, cached);
    const memory = element("div", { class: "memory" }, meter, element("span", {}, use, kept));
    const node = element(
      "li",
      { class: "card", "data-worker": id, "data-hue": hue(id) },
      element("div", { class: "name" }, element("b", { title: id }, id), state),
      element("div", { class: "actions" }, select, apply, drain),
      load,
      where,
      memory,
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

    const update = (worker) => {
      node.dataset.state = worker.state;
      write(state, worker.state);
      for (const control of [select, drain]) enable(control, stays());
      if (!stays()) choose(role);
      node.classList.toggle("departed", worker.state in DEPARTURES);
      if (worker.state in DEPARTURES) return write(load, `${DEPARTURES[worker.state]} ${ago(worker.seconds_ago)}`);
      write(load, `${worker.running} running, ${worker.waiting} waiting`);
      const power = worker.devices.length ? plural(worker.devices.length, "device") : plural(worker.threads, "thread");
      const isSwapping = modelNamed(this.#overview, worker.model).swap;
      const weights = `${isOutgoing(this.#overview, worker) ? "old" : "new"} weights`;
      write(where, isSwapping ? weights : `${worker.backend}, ${power}`);
      where.title = `${worker.host}, pid ${worker.pid}`;
      const [name, pages] = role === "encode" ? ["Cache", worker.embeddings] : ["KV", worker.pages];
      memory.hidden = !pages.total && worker.state !== "starting"; // a bidirectional model keeps no KV
      const share = (part) => (pages.total ? (100 * part) / pages.total : 0);
      pinned.style.width = `${share(pages.pinned)}%`;
      cached.style.width = `${share(pages.cached)}%`;
      write(use, `${name} ${percent(share(pages.pinned))} in use`);
      write(kept, `, ${percent(share(pages.cached))} cached`);
    };
    return { node, update };
  }
}

/** A card that changes pools is made anew, so the focus goes to the control of the same name. */
function refocus(lost) {
  const label = lost.getAttribute("aria-label");
  const controls = [...byId("models").querySelectorAll("[aria-label]")];
  const heir = controls.find((each) => each.getAttribute("aria-label") === label);
  (heir ?? byId("workers-title")).focus({ preventScroll: !heir });
}
