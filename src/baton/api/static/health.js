// A model's figures, each with its last two minutes. The page keeps that history, and the server none.

import { byId, element, list, write } from "./dom.js";
import { NONE, count, duration, percent } from "./format.js";
import { generates, modelNamed, shortName } from "./models.js";
import { follows, rates } from "./rates.js";
import uPlot from "./uplot/uPlot.esm.js";

const HISTORY_SECONDS = 120;
const SHORTEST_SECONDS = 30; // that a chart spans
const WINDOW_SECONDS = 5; // that a point covers
const BREAK_SECONDS = 10; // a longer silence breaks the line
const HEIGHT = 64;

const short = (value) => value.toLocaleString("en", { notation: "compact" });
const GENERATING = [
  { name: "ttft", title: "Time to first token", lines: ["mean", "p95"], show: duration, target: "ttft_ms" },
  { name: "gap", title: "Gap between tokens", lines: ["mean", "p95"], show: duration, target: "gap_ms" },
  { name: "throughput", title: "Tokens a second", lines: ["output", "prompt"], show: count, tick: short },
  { name: "drafts", title: "Drafts a second", lines: ["accepted", "drafted"], show: count, tick: short },
  { name: "cache", title: "Cache hits", lines: ["of prompt tokens"], show: percent, top: 100 },
];
const POOLING = [
  { name: "latency", title: "Time to a result", lines: ["mean", "p95"], show: duration, target: "ttft_ms" },
  { name: "texts", title: "Texts a second", lines: ["finished"], show: count, tick: short },
  { name: "reading", title: "Tokens a second", lines: ["read"], show: count, tick: short },
];
const ERRORS = { name: "errors", title: "Errors a second", lines: ["failed or shed", "invalid"], show: count };

class Tile {
  #target = null;

  constructor(kind) {
    this.kind = kind;
    this.value = element("strong");
    this.second = element("span", { class: "second" });
    this.verdict = element("span", { class: "verdict" });
    this.canvas = element("div", { class: "chart", "aria-hidden": true });
    const first = element("span", { class: "quiet" }, kind.lines[0]);
    this.node = element(
      "div",
      { class: "panel tile", id: kind.name },
      element("h2", {}, kind.title),
      element("p", {}, this.value, first),
      element("p", { class: "more" }, this.second, this.verdict),
      this.canvas,
    );
    byId("health").append(this.node);
    this.chart = new uPlot(this.#options(), [[], ...kind.lines.map(() => []), []], this.canvas);
    const fit = () => this.chart.setSize({ width: this.canvas.clientWidth, height: HEIGHT });
    new ResizeObserver(() => this.canvas.clientWidth && fit()).observe(this.canvas);
  }

  #options() {
    // A canvas cannot read the theme's variables, so read the colours from computed styles.
    const colour = (property) => () => getComputedStyle(this.canvas)[property];
    const [main, other, grid, goal] = ["color", "outlineColor", "borderTopColor", "caretColor"].map(colour);
    const points = { show: true, size: 4, width: 0, filter: (chart, line) => alone(chart.data[line]) };
    const tick = this.kind.tick ?? this.kind.show;
    const top = (most) => this.kind.top ?? (most ? uPlot.rangeNum(0, most, 0.1, true)[1] : 1);
    return {
      width: 200,
      height: HEIGHT,
      padding: [6, 2, 6, 0],
      legend: { show: false },
      cursor: { show: false },
      scales: {
        x: { time: false, range: (_, from, to) => [Math.min(from, to - SHORTEST_SECONDS), to] },
        y: { range: (_, least, most) => [0, top(most)] },
      },
      axes: [
        { show: false },
        {
          size: 46,
          gap: 4,
          font: "10px Inter, system-ui, sans-serif",
          stroke: other,
          ticks: { show: false },
          grid: { stroke: grid, width: 1 },
          splits: (chart, axis, least, most) => [0, most],
          values: (_, splits) => splits.map(tick),
        },
      ],
      series: [
        {},
        ...this.kind.lines.map((_, index) => {
          const stroke = index ? other : main;
          return { stroke, width: index ? 1 : 2, points: { ...points, fill: stroke } };
        }),
        { stroke: goal, dash: [4, 4], points: { show: false } },
      ],
    };
  }

  update(history, targets) {
    const { name, lines, show, target } = this.kind;
    this.#target = targets[target] ?? null;
    const columns = lines.map((_, line) => history.map((point) => point.rates?.[name][line] ?? null));
    this.chart.setData([history.map((p) => p.time), ...columns, history.map(() => this.#target)]);
    const [first, second] = columns.map((column) => column.at(-1));
    write(this.value, first == null ? NONE : show(first));
    write(this.second, second == null ? "" : `${lines[1]} ${show(second)}`);
    const missed = this.#target !== null && second > this.#target;
    const goal = this.#target === null ? "" : `${missed ? "p95 over" : "target"} ${show(this.#target)}`;
    write(this.verdict, goal);
    this.node.classList.toggle("missed", missed);
    this.node.classList.toggle("failing", name === "errors" && first > 0);
  }
}

/** The isolated points, which a line chart would not show. */
function alone(values) {
  const isAlone = (i) => values[i] != null && values[i - 1] == null && values[i + 1] == null;
  return [...values.keys()].filter(isAlone);
}

/** One model's recent rates. */
class History {
  #readings = [];
  points = [];

  add(totals) {
    const time = Date.now() / 1000;
    const last = this.#readings.at(-1);
    if (last && (time - last.time > BREAK_SECONDS || !follows(last.totals, totals))) this.#readings = [];
    const first = this.#readings.find((each) => time - each.time <= WINDOW_SECONDS) ?? this.#readings.at(-1);
    this.#readings = [...this.#readings.filter((each) => each.time >= first.time), { time, totals }];
    this.points = this.points.filter((point) => time - point.time <= HISTORY_SECONDS);
    this.points.push({ time, rates: first && rates(first.totals, totals, time - first.time) });
  }
}

export class Health {
  #tiles = [...GENERATING, ...POOLING, ERRORS].map((kind) => new Tile(kind));
  #histories = new Map(); // of every model, so that a chart is full as soon as it is chosen
  #overview = null;
  #chosen = null;

  update(overview) {
    const { models } = (this.#overview = overview);
    this.#histories = new Map(models.map(({ model }) => [model, this.#histories.get(model) ?? new History()]));
    for (const each of models) this.#histories.get(each.model).add(each);
    this.#draw();
  }

  repaint() {
    if (this.#overview) for (const tile of this.#tiles) if (!tile.node.hidden) tile.chart.redraw(true, true);
  }

  #draw() {
    const { models } = this.#overview;
    const shown = modelNamed(this.#overview, this.#chosen) ?? models[0];
    const items = models.map(({ model }) => ({ model, isShown: model === shown.model }));
    list(byId("health-models"), items, ({ model }) => model, ({ model }) => this.#button(model));
    byId("health-models").hidden = items.length < 2;
    const kinds = [...(generates(shown) ? GENERATING : POOLING), ERRORS];
    for (const tile of this.#tiles) {
      tile.node.hidden = !kinds.includes(tile.kind);
      if (!tile.node.hidden) tile.update(this.#histories.get(shown.model).points, shown.targets);
    }
  }

  #button(model) {
    const node = element("button", { class: "names", title: model }, shortName(this.#overview, model));
    node.addEventListener("click", () => {
      this.#chosen = model;
      this.#draw();
    });
    return { node, update: ({ isShown }) => node.setAttribute("aria-pressed", isShown) };
  }
}
