"""Formats the results as tables and as JSON."""

from collections.abc import Iterator

import msgspec
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from baton.bench.figures import Series, Spread, Targets
from baton.bench.loads import Texts

FORMAT_VERSION = 1
LABELS = {
    "output_tokens_per_s": "output tokens/s",
    "decode_tokens_per_s": "tokens/s after the first",
    "prompt_tokens_per_s": "prompt tokens/s",
    "goodput_per_s": "good requests/s",
    **{f"ttft_{rank}_ms": f"TTFT {rank}, ms" for rank in ("mean", "p50", "p99", "max")},
    "second_ttft_p50_ms": "second question, ms",
    **{f"gap_{rank}_ms": f"token gap {rank}, ms" for rank in ("p50", "p99", "max")},
    "quiet_gap_p99_ms": "gap p99, no pictures, ms",
}
_MAX_ERRORS = 3
_FLATTERED = (
    "speculates, so these figures may be far too good: a model repeats itself after a random "
    "prompt. Serve with --no-speculate, or use --workload edit,document,chat,json."
)


def tables(results: list[list[Series]]) -> Iterator[RenderableType]:
    for row in results:
        base = row[0]
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column(base.scenario.name)
        for series in row:
            table.add_column(Text(series.server.label), justify="right", overflow="fold")
        for figure, label in LABELS.items():
            spreads = [series.spread(figure) for series in row]
            headline = figure in base.scenario.headlines
            if any(spreads):
                cells = [number(spread.median) if spread else "-" for spread in spreads]
                table.add_row(label, *cells, style="bold" if headline else None)
            if headline and len(row) > 1 and any(spreads):
                ratios = [_ratio(series.ratio(figure, base)) for series in row[1:]]
                table.add_row("  ratio (range)", "1", *ratios)
        table.add_row("failures", *(_failures(series) for series in row))
        if base.answers and len(row) > 1:
            same = [f"{series.same_answers(base)} of {len(base.answers)}" for series in row[1:]]
            table.add_row("identical answers", "-", *same)
        yield table
        for series in row:
            if series.speculates and not isinstance(series.scenario.load, Texts):
                yield Text(f"  {series.server.label} {_FLATTERED}")
            for error, count in series.errors.most_common(_MAX_ERRORS):
                yield Text(f"  {series.server.label}: {count} x {error[:200]!r}")


def to_json(results: list[list[Series]], targets: Targets) -> bytes:
    entries = [
        {
            "scenario": series.scenario.name,
            "server": series.server.label,
            "url": series.server.url,
            "figures": {figure: series.spread(figure) for figure in series.rounds[0]},
            "ratios": {figure: series.ratio(figure, row[0]) for figure in LABELS},
            "rounds": series.rounds,
            "errors": dict(series.errors),
            "speculates": series.speculates,
            "identical_answers": series.same_answers(row[0]) if series.answers else None,
        }
        for row in results
        for series in row
    ]
    report = {"format": FORMAT_VERSION, "targets": targets, "results": entries}
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _ratio(spread: Spread | None) -> str:
    return f"{spread.median:.2f} ({spread.low:.2f}-{spread.high:.2f})" if spread else "-"


def _failures(series: Series) -> str:
    requests = sum(figures["requests"] or 0 for figures in series.rounds)
    return f"{series.errors.total()} of {requests:.0f}"
