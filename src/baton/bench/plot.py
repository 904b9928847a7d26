"""Plots the results: a row of panels for each workload, and one for each sweep."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

from baton.bench.figures import Series
from baton.bench.loads import Mixed
from baton.bench.report import LABELS, number

Row = list[Series]


def draw(results: list[Row], path: Path) -> None:
    sweeps: dict[str, list[Row]] = {}
    for row in results:
        if sweep := row[0].scenario.sweep:
            sweeps.setdefault(sweep[0], []).append(row)
    plain = [row for row in results if not row[0].scenario.sweep]
    timelines = [row for row in plain if isinstance(row[0].scenario.load, Mixed)]
    bars = 1.1 + 0.3 * len(results[0])
    heights = [bars] * len(plain) + [3.2] * (len(timelines) + len(sweeps))

    with rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure(figsize=(9, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat
        for row in plain:
            _bars(next(parts), row)
        for row in timelines:
            _timeline(next(parts).add_subplot(), row)
        for axis, rows in sweeps.items():
            _sweep(next(parts), axis, rows)
        figure.savefig(path, dpi=110)


def _bars(part: SubFigure, row: Row) -> None:
    scenario = row[0].scenario
    panels = part.subplots(1, len(scenario.headlines), sharey=True, squeeze=False)[0]
    for axes, figure in zip(panels, scenario.headlines, strict=True):
        for index, series in enumerate(row):
            if spread := series.spread(figure):
                error = [[spread.median - spread.low], [spread.high - spread.median]]
                bar = axes.barh(-index, spread.median, xerr=error, color=f"C{index}")
                axes.bar_label(bar, [number(spread.median)], padding=4)
        axes.set_yticks([-i for i in range(len(row))], [series.server.label for series in row])
        axes.set_title(f"{scenario.name}: {LABELS[figure]}")
        axes.margins(x=0.15)


def _timeline(axes: Axes, row: Row) -> None:
    for index, series in enumerate(row):
        ends = [end for end, _ in series.last_gaps]
        lengths = [1000 * length for _, length in series.last_gaps]
        axes.scatter(ends, lengths, s=6, color=f"C{index}", label=series.server.label)
    axes.set(xlabel="seconds since the first long prompt", ylabel="ms", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title("Every token gap of the streaming users, in the last round")
    axes.legend(markerscale=2, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _sweep(part: SubFigure, axis: str, rows: list[Row]) -> None:
    headlines = rows[0][0].scenario.headlines
    panels = part.subplots(1, len(headlines), squeeze=False)[0]
    for axes, figure in zip(panels, headlines, strict=True):
        for column in zip(*rows, strict=True):
            points = sorted(
                (series.scenario.sweep[1], spread.median)
                for series in column
                if series.scenario.sweep and (spread := series.spread(figure))
            )
            xs, ys = [x for x, _ in points], [y for _, y in points]
            axes.plot(xs, ys, marker="o", label=column[0].server.label)
        axes.set(xlabel=axis, title=LABELS[figure], ylim=(0, None))
    panels[0].legend(frameon=False)
