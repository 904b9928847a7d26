// Drain, role and scale. Each action returns whether it was done, and shows a failure in `errors`.
//
// The page may be out of date, and a dialog may stay open for minutes. So an action reads the
// cluster afresh before it decides what to send, and again after each dialog.

import { byId, write } from "./dom.js";
import { isOutgoing, modelNamed } from "./models.js";
import { explain, post, survey } from "./server.js";

const path = (id, action) => `cluster/workers/${encodeURIComponent(id)}/${action}`;

export class Controls {
  #changed;
  #overview;
  #workers = [];
  #underWay = new Set();

  constructor(changed) {
    this.#changed = changed;
  }

  update(overview, workers) {
    this.#overview = overview;
    this.#workers = workers;
  }

  find = (id) => this.#workers.find((worker) => worker.id === id);

  /** The workers that this server keeps in a pool. Those that have joined it are not counted. */
  size = (model, role) => modelNamed(this.#overview, model)?.pools[role] ?? 0;

  /** Ends a phrase about a pool or a worker, if the server has several models. */
  of = (model) => (this.#overview.models.length > 1 ? ` of ${model}` : "");

  /** With `sure`, it does not ask before it empties a pool. */
  drain(id, errors, { sure = false } = {}) {
    return this.#act(`drain ${id}`, errors, () => {
      const worker = this.find(id);
      if (!worker || worker.state === "draining") return null;
      const peers = this.#staying(worker.model, isOutgoing(this.#overview, worker));
      if (worker === lastWriter(peers)) return { last: worker };
      const empties = !sure && !peers.some((each) => each !== worker && each.role === worker.role);
      const warning = `${id} is the last worker of the ${worker.role} pool${this.of(worker.model)}. It will exit, and the other pools will do its work.`;
      return { route: path(id, "drain"), warning: empties && warning };
    });
  }

  setRole(id, role, errors) {
    return this.#act(`change the role of ${id}`, errors, () => ({ route: path(id, "role"), body: { role } }));
  }

  resize(model, role, by, errors) {
    return this.#act(`scale the ${role} pool${this.of(model)}`, errors, () => this.#planResize(model, role, by));
  }

  #planResize(model, role, by) {
    const size = this.size(model, role) + by;
    if (size < 0) return null;
    const last = lastWriter(this.#staying(model, false));
    if (size === 0 && last?.role === role) return { last };
    const warning = size === 0 && `This drains the last ${role} worker${this.of(model)} that this server started.`;
    return { route: "cluster/scale", body: { [role]: size, ...(this.of(model) && { model }) }, warning };
  }

  /** The workers that can take each other's answers: those of one model, on the same weights. */
  #staying(model, outgoing) {
    const isPeer = (each) => each.model === model && isOutgoing(this.#overview, each) === outgoing;
    return this.#workers.filter((each) => each.state !== "draining" && isPeer(each));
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
      const text = `${last.id} is the last worker${this.of(last.model)}, so its answers would have nowhere to go. Add another, and then drain it.`;
      const role = last.role === "prefill" ? "decode" : last.role;
      if (await warn(text, "Add a worker")) await this.#carryOut(() => this.#planResize(last.model, role, 1));
      return false;
    }
    if (warning && warning !== accepted) return (await warn(warning, "Drain it")) && this.#carryOut(plan, warning);
    if (route) await post(route, body);
    return Boolean(route);
  }
}

/** The worker that can write answers, if there is only one. */
function lastWriter(workers) {
  const writers = workers.filter((each) => each.role !== "encode");
  return writers.length === 1 ? writers[0] : null;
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
