// Six figures, each with its last two minutes. The page keeps that history, and the server none.

import { byId, element, write } from "./dom.js";
import { NONE, count, duration, percent } from "./format.js";
import { follows, rates } from "./rates.js";
import uPlot from "./uplot/uPlot.esm.js";

const HISTORY_SECONDS = 120;
const SHORTEST_SECONDS = 30; // that a chart spans
const WINDOW_SECONDS = 5; // that a point covers
const BREAK_SECONDS = 10; // a longer silence breaks the line
const HEIGHT = 64;

const short = (value) => value.toLocaleString("en", { notation: "compact" });
const TILES = [
  { name: "ttft", title: "Time to first token", lines: ["mean", "p95"], show: duration, target: "ttft_ms" },
  { name: "gap", title: "Gap between tokens", lines: ["mean", "p95"], show: duration, target: "gap_ms" },
  { name: "throughput", title: "Tokens a second", lines: ["output", "prompt"], show: count, tick: short },
  { name: "drafts", title: "Drafts a second", lines: ["accepted", "drafted"], show: count, tick: short },
  { name: "cache", title: "Cache hits", lines: ["of prompt tokens"], show: percent, top: 100 },
  { name: "errors", title: "Errors a second", lines: ["failed or shed", "invalid"], show: count },
];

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
      element("header", {}, element("h2", {}, kind.title), this.verdict),
      element("p", {}, this.value, first, this.second),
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

export class Health {
  #tiles = TILES.map((kind) => new Tile(kind));
  #readings = [];
  #history = [];

  update(overview) {
    const time = Date.now() / 1000;
    const last = this.#readings.at(-1);
    if (last && (time - last.time > BREAK_SECONDS || !follows(last.overview, overview))) {
      this.#readings = [];
    }
    const first = this.#readings.find((each) => time - each.time <= WINDOW_SECONDS) ?? this.#readings.at(-1);
    this.#readings = [...this.#readings.filter((each) => each.time >= first.time), { time, overview }];
    this.#history = this.#history.filter((point) => time - point.time <= HISTORY_SECONDS);
    this.#history.push({ time, rates: first && rates(first.overview, overview, time - first.time) });
    for (const tile of this.#tiles) tile.update(this.#history, overview.targets);
  }

  repaint() {
    if (this.#history.length) for (const tile of this.#tiles) tile.chart.redraw(true, true);
  }
}
