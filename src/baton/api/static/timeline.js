// One request's legs against time. The address names the request, so a timeline can be linked to.

import { byId, element, list, note, tag, write } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { choices, generates, modelNamed, shortName } from "./models.js";
import { phases } from "./phases.js";
import { describe, explain } from "./server.js";

const MOST_LEGS = 64;

export const link = (id) => `#${new URLSearchParams({ request: id })}`;

export class Timeline {
  #changed;
  #settled = null; // the request that is shown, once it can no longer change

  constructor(changed) {
    this.#changed = changed;
    addEventListener("hashchange", () => {
      byId("timeline-title").focus();
      changed();
    });
  }

  get id() {
    return new URLSearchParams(location.hash.slice(1)).get("request");
  }

  /** Leaves the focus where it is. */
  open(id) {
    history.replaceState(null, "", link(id));
    this.#changed();
  }

  async refresh(overview) {
    const id = this.id;
    if (id && id === this.#settled) return;
    this.#settled = null;
    if (!id) return draw(null, null, "Open a request below, or send one, to see where its time went.");
    try {
      const request = await describe(id);
      draw(id, request, remark(request), overview);
      if (request.summary.outcome !== "running") this.#settled = id;
    } catch (error) {
      draw(id, null, `This request cannot be shown: ${explain(error)}.`);
      if (error.status === 404) this.#settled = id;
    }
  }
}

function remark({ legs, summary }) {
  if (summary.reason) return `${summary.outcome === "failed" ? "It failed" : "It was refused"}: ${summary.reason}`;
  if (legs.length > MOST_LEGS) return `These are the first ${MOST_LEGS} of its ${count(legs.length)} legs.`;
  if (legs.length) return "";
  return summary.outcome === "running" ? "It is waiting for a worker." : "It never reached a worker.";
}

function draw(id, request, text, overview) {
  const { legs = [], summary } = request ?? {};
  note(byId("timeline-id"), id ?? "");
  byId("timeline-id").href = link(id ?? "");
  note(byId("timeline-note"), text);
  const outcome = summary && [summary.outcome, summary.status].filter(Boolean).join(" ");
  const writes = summary && generates(modelNamed(overview, summary.model));
  const first = summary?.first_token_ms != null && `first ${writes ? "token" : "result"} in ${duration(summary.first_token_ms)}`;
  const name = summary && choices(overview).length > 1 && shortName(overview, summary.adapter ?? summary.model);
  write(byId("timeline-summary"), [name, outcome, first].filter(Boolean).join(", "));

  const total = summary?.elapsed_ms;
  const several = legs.some((leg) => leg.choice);
  const rows = legs.slice(0, MOST_LEGS).map((leg, index) => {
    const isFirst = legs[index - 1]?.choice !== leg.choice;
    return { key: `${id} ${index} ${leg.worker}`, leg, total, several, writes, phases: phases(leg, isFirst, total) };
  });
  list(byId("legs"), rows, (row) => row.key, lane);
  const ticks = legs.length ? [0, 1, 2, 3, 4] : [];
  byId("axis").replaceChildren(...ticks.map((n) => element("span", {}, duration((n * total) / 4))));
}

function lane({ leg: { worker } }) {
  const [track, times, work, reason] = ["track", "times", "work quiet", "reason"].map((name) =>
    element("div", { class: name }),
  );

  function update({ leg, total, several, writes, phases }) {
    const keyed = phases.map((phase, index) => ({ ...phase, total, key: index + phase.name }));
    list(track, keyed, (phase) => phase.key, ({ name }) => {
      const node = element("i", { "data-phase": name });
      function place({ start, end, total }) {
        node.style.left = `${(100 * start) / total}%`;
        node.style.width = `${(100 * (end - start)) / total}%`;
      }
      return { node, update: place };
    });
    list(times, keyed, (phase) => phase.key, ({ name }) => {
      const node = element("span", { "data-phase": name });
      return { node, update: ({ start, end }) => write(node, `${name} ${duration(end - start)}`) };
    });
    const unit = leg.stage === "encode" ? "row" : "token";
    const done = [
      several && `choice ${leg.choice}`,
      leg.cached_tokens && `${plural(leg.cached_tokens, unit)} cached`,
      leg.fetched_tokens && `${plural(leg.fetched_tokens, unit)} fetched`,
      leg.computed_prompt_tokens && `${plural(leg.computed_prompt_tokens, unit)} computed`,
      writes && leg.output_tokens && `${plural(leg.output_tokens, unit)} written`,
      leg.drafted_tokens && `${count(leg.accepted_tokens)} of ${count(leg.drafted_tokens)} drafted tokens accepted`,
    ];
    write(work, done.filter(Boolean).join(", "));
    write(reason, `Why here: ${leg.reason}`);
  }
  const facts = element("div", { class: "facts" }, times, work);
  return { node: element("li", { "data-worker": worker }, tag(worker), track, facts, reason), update };
}
