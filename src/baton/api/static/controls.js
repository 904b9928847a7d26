// Drain, role and scale. Each says whether it worked, and writes a refusal into `errors`.

import { byId, write } from "./dom.js";
import { explain, post } from "./server.js";

const path = (id, action) => `cluster/workers/${encodeURIComponent(id)}/${action}`;

export class Controls {
  #changed;
  #sizes = {};
  #workers = [];

  constructor(changed) {
    this.#changed = changed;
  }

  update(overview, workers) {
    this.#sizes = overview.pools;
    this.#workers = workers;
  }

  find = (id) => this.#workers.find((worker) => worker.id === id);

  /** The workers that this server keeps in a pool. Those that have joined it are not counted. */
  size = (role) => this.#sizes[role] ?? 0;

  /** With `sure`, it does not ask before it empties a pool. */
  async drain(id, errors, { sure = false } = {}) {
    const role = this.find(id)?.role;
    const others = this.#workers.filter((each) => each.id !== id && each.state !== "draining");
    if (role && role !== "encode" && others.every((each) => each.role === "encode")) {
      const text = `${id} is the last worker, so its answers would have nowhere to go. Add another, and then drain it.`;
      if (await warn(text, "Add a worker")) await this.resize(role === "prefill" ? "decode" : role, 1, errors);
      return false;
    }
    if (role && !sure && !others.some((each) => each.role === role)) {
      const text = `${id} is the last worker of the ${role} pool. It will exit, and the other pools will do its work.`;
      if (!(await warn(text, "Drain it"))) return false;
    }
    return this.#send(`drain ${id}`, errors, path(id, "drain"));
  }

  setRole(id, role, errors) {
    return this.#send(`change the role of ${id}`, errors, path(id, "role"), { role });
  }

  async resize(role, by, errors) {
    const size = this.size(role) + by;
    if (size < 0) return false;
    const staying = this.#workers.filter((each) => each.role !== "encode" && each.state !== "draining");
    const isLast = size === 0 && staying.length === 1 && staying[0].role === role;
    if (isLast) return this.drain(staying[0].id, errors); // which explains why not
    if (size === 0) {
      const text = `This drains the last ${role} worker that this server started.`;
      if (!(await warn(text, "Drain it"))) return false;
    }
    const done = await this.#send(`scale the ${role} pool`, errors, "cluster/scale", { [role]: size });
    if (done) this.#sizes[role] = size;
    return done;
  }

  async #send(what, errors, route, body) {
    write(errors, "");
    try {
      await post(route, body);
      return true;
    } catch (error) {
      write(errors, `Could not ${what}: ${explain(error)}.`);
      return false;
    } finally {
      this.#changed();
    }
  }
}

function warn(text, action) {
  const dialog = byId("warning");
  write(byId("warning-text"), text);
  write(byId("warning-yes"), action);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
