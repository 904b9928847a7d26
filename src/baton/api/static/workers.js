// The pools, with a card for each worker.

import { byId, element, enable, hue, list, note, write } from "./dom.js";
import { Flows } from "./flows.js";
import { count, percent, plural } from "./format.js";

const POOLS = { encode: "Encode", prefill: "Prefill", decode: "Decode", both: "Both" };
const ROLES = ["prefill", "decode", "both"];
const MANY = 8; // more than this get small cards, and a filter

export class Workers {
  #controls;
  #flows = new Flows();
  #known = new Map(); // with when each was last listed, so that one that has left lingers
  #overview;
  #errors = byId("control-error");

  constructor(controls) {
    this.#controls = controls;
    byId("worker-filter").addEventListener("input", () => this.#draw());
    byId("grow").addEventListener("submit", (event) => {
      event.preventDefault();
      controls.resize(byId("grow-role").value, 1, this.#errors);
    });
  }

  update(overview, workers) {
    const now = Date.now();
    for (const [id, worker] of this.#known) {
      if (now - worker.seen > 1000 * overview.flow_seconds) this.#known.delete(id);
      else worker.state = "gone";
    }
    for (const worker of workers) this.#known.set(worker.id, { ...worker, seen: now });
    this.#overview = overview;
    const ready = workers.filter((worker) => worker.state === "ready").length;
    write(byId("worker-count"), `${ready} of ${plural(workers.length, "worker")} ready`);
    this.#draw();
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
        write(size, count(workers.filter((worker) => worker.state !== "gone").length));
        enable(fewer, this.#controls.size(role) > 0);
        list(cards, workers, (worker) => worker.id, (worker) => this.#card(worker));
      },
    };
  }

  #card({ id, role }) {
    const options = (role === "encode" ? [role] : ROLES).map((each) => element("option", {}, each));
    const select = element("select", { "aria-label": `Role of ${id}` }, ...options);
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
      element("div", { class: "actions" }, select, drain),
      load,
      where,
      element("div", { class: "memory" }, meter, element("span", {}, use, kept)),
    );
    const stays = () => ["ready", "starting"].includes(node.dataset.state);
    select.value = role;
    select.addEventListener("change", async () => {
      const changed = stays() && (await this.#controls.setRole(id, select.value, this.#errors));
      if (!changed) select.value = role;
    });
    drain.addEventListener("click", () => stays() && this.#controls.drain(id, this.#errors));

    function update(worker) {
      const gone = worker.state === "gone";
      node.dataset.state = worker.state;
      write(state, worker.state);
      write(load, gone ? "It has left the cluster" : `${worker.running} running, ${worker.waiting} waiting`);
      const power = worker.devices.length ? plural(worker.devices.length, "device") : plural(worker.threads, "thread");
      write(where, gone ? "" : `${worker.backend}, ${power}`);
      where.title = `${worker.host}, pid ${worker.pid}`;
      const [name, pages] = role === "encode" ? ["Cache", worker.embeddings] : ["KV", worker.pages];
      const share = (part) => (gone || !pages.total ? 0 : (100 * part) / pages.total);
      pinned.style.width = `${share(pages.pinned)}%`;
      cached.style.width = `${share(pages.cached)}%`;
      write(use, `${name} ${percent(share(pages.pinned))} in use`);
      write(kept, `, ${percent(share(pages.cached))} cached`);
      for (const control of [select, drain]) enable(control, stays());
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
