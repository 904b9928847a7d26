// Drain, role and scale. Each action returns whether it was done, and shows a failure in `errors`.
//
// The page may be out of date, and a dialog may stay open for minutes. So an action reads the
// cluster afresh before it decides what to send, and again after each dialog.

import { byId, write } from "./dom.js";
import { explain, post, survey } from "./server.js";

const path = (id, action) => `cluster/workers/${encodeURIComponent(id)}/${action}`;

export class Controls {
  #changed;
  #sizes = {};
  #workers = [];
  #underWay = new Set();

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
  drain(id, errors, { sure = false } = {}) {
    return this.#act(`drain ${id}`, errors, () => {
      const worker = this.#staying.find((each) => each.id === id);
      if (!worker) return null;
      if (worker === this.#lastWorker) return { last: worker };
      const empties = !sure && !this.#staying.some((each) => each !== worker && each.role === worker.role);
      const warning = `${id} is the last worker of the ${worker.role} pool. It will exit, and the other pools will do its work.`;
      return { route: path(id, "drain"), warning: empties && warning };
    });
  }

  setRole(id, role, errors) {
    return this.#act(`change the role of ${id}`, errors, () => ({ route: path(id, "role"), body: { role } }));
  }

  resize(role, by, errors) {
    return this.#act(`scale the ${role} pool`, errors, () => this.#planResize(role, by));
  }

  #planResize(role, by) {
    const size = this.size(role) + by;
    if (size < 0) return null;
    if (size === 0 && this.#lastWorker?.role === role) return { last: this.#lastWorker };
    const warning = size === 0 && `This drains the last ${role} worker that this server started.`;
    return { route: "cluster/scale", body: { [role]: size }, warning };
  }

  get #staying() {
    return this.#workers.filter((each) => each.state !== "draining");
  }

  /** The worker that can write answers, if there is only one. */
  get #lastWorker() {
    const writers = this.#staying.filter((each) => each.role !== "encode");
    return writers.length === 1 ? writers[0] : null;
  }

  /** A press is ignored while the same action is still under way. */
  async #act(what, errors, plan) {
    if (this.#underWay.has(what)) return false;
    this.#underWay.add(what);
    errors.clear();
    try {
      return await this.#carryOut(plan);
    } catch (error) {
      errors.show(`Could not ${what}: ${explain(error)}.`, error);
      return false;
    } finally {
      this.#underWay.delete(what);
      this.#changed();
    }
  }

  /**
   * `plan()` returns the `route` and `body` to send, with any `warning` to accept first; or the
   * `last` worker, if the action would take that away; or null if there is nothing left to do.
   */
  async #carryOut(plan, accepted = null) {
    const { overview, workers } = await survey();
    this.update(overview, workers);
    const { route, body, warning, last } = plan() ?? {};
    if (last) {
      const text = `${last.id} is the last worker, so its answers would have nowhere to go. Add another, and then drain it.`;
      const role = last.role === "prefill" ? "decode" : last.role;
      if (await warn(text, "Add a worker")) await this.#carryOut(() => this.#planResize(role, 1));
      return false;
    }
    if (warning && warning !== accepted) return (await warn(warning, "Drain it")) && this.#carryOut(plan, warning);
    if (route) await post(route, body);
    return Boolean(route);
  }
}

function warn(text, action) {
  const dialog = byId("warning");
  if (dialog.open) return false; // one answer must not accept two warnings
  write(byId("warning-text"), text);
  write(byId("warning-yes"), action);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
