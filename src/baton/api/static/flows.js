// Recent hand-offs, as arrows between the workers' cards and as a list.

import { byId, element, hue, list, tag, write } from "./dom.js";
import { count } from "./format.js";

const ARROWS = 16;
const LISTED = 5;
// The causes that are not routine, in words.
const MOVES = {
  drain: "drained",
  role: "role",
  memory: "short of memory",
  balance: "balance",
  resumed: "recovered",
};

const key = (flow) => JSON.stringify([flow.source, flow.target, flow.move]);

export class Flows {
  #flows = [];

  constructor() {
    new ResizeObserver(() => this.#drawArrows()).observe(byId("map"));
    byId("map").addEventListener("scroll", () => this.#drawArrows(), { capture: true });
  }

  update({ flows, flow_seconds }) {
    const merged = new Map();
    for (const { source, target, cause, count } of flows) {
      const flow = { source, target, move: MOVES[cause] ?? "", count };
      flow.count += merged.get(key(flow))?.count ?? 0;
      merged.set(key(flow), flow);
    }
    this.#flows = [...merged.values()].sort((a, b) => !a.move - !b.move || b.count - a.count);
    const title = `${flows.length ? "Hand-offs" : "No hand-offs"} in the last ${flow_seconds} s`;
    const rest = this.#flows.length > LISTED ? ` (${LISTED} of ${this.#flows.length} ways)` : "";
    write(byId("flows-title"), title + rest);
    list(byId("flows"), this.#flows.slice(0, LISTED), key, ({ source, target, move }) => {
      const times = element("span");
      return {
        node: element("li", {}, tag(source), " → ", tag(target), times),
        update: (flow) => write(times, ` ×${count(flow.count)}${move && `, ${move}`}`),
      };
    });
    this.#drawArrows();
  }

  #drawArrows() {
    const origin = byId("map").getBoundingClientRect();
    const boxes = new Map();
    for (const card of byId("models").querySelectorAll(".card")) {
      const { left, right, top, bottom } = card.getBoundingClientRect();
      const [pool, middle] = [card.parentElement.getBoundingClientRect(), (top + bottom) / 2];
      if (middle < pool.top || middle > pool.bottom) continue; // scrolled out of view
      const box = { left: left - origin.left, right: right - origin.left, y: middle - origin.top };
      boxes.set(card.dataset.worker, box);
    }
    const shown = this.#flows.filter((flow) => boxes.has(flow.source) && boxes.has(flow.target));
    const arrows = shown.slice(0, ARROWS).map((flow) => ({
      ...flow,
      path: curve(boxes.get(flow.source), boxes.get(flow.target), flow.move ? 12 : -6),
    }));
    list(byId("arrow-list"), arrows, key, ({ source }) => {
      const node = document.createElementNS(byId("arrows").namespaceURI, "path");
      node.dataset.hue = hue(source);
      function update(flow) {
        node.setAttribute("d", flow.path);
        node.setAttribute("stroke-width", Math.min(3.5, 1.5 + Math.log10(flow.count)));
      }
      return { node, update };
    });
  }
}

/** `shift` keeps apart two arrows between the same cards. */
function curve(from, to, shift) {
  const [y1, y2] = [from.y + shift, to.y + shift];
  if (Math.abs(from.left - to.left) < 1) {
    const [x, out] = [from.right, from.right + 30];
    return `M${x} ${y1} C${out} ${y1} ${out} ${y2} ${x + 1} ${y2}`;
  }
  const [x1, x2] = from.left < to.left ? [from.right, to.left - 1] : [from.left, to.right + 1];
  return `M${x1} ${y1} C${(x1 + x2) / 2} ${y1} ${(x1 + x2) / 2} ${y2} ${x2} ${y2}`;
}
