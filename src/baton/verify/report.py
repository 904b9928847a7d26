"""Formats the findings as text."""

import json
from collections.abc import Iterator

from baton.verify.faults import KINDS
from baton.verify.findings import Findings

_MB = 1e6


def lines(findings: Findings, command: str) -> Iterator[str]:
    """Yields the report's lines. `command` is the command line that repeats the run."""
    yield f"{'requests':15}{', '.join(findings.cases)}"
    for name, reason in findings.skipped.items():
        yield f"{'skipped':15}{name} ({reason})"
    yield from _faults(findings)
    yield from _memory(findings)
    yield ""
    yield from (f"{label:15}{text}" for label, text in _totals(findings))
    yield ""
    if findings.failure is None:
        yield "PASSED"
        return
    if findings.is_broken:
        yield from ("The server's last lines:", *(f"  {line}" for line in findings.log), "")
    if found := findings.difference:
        yield f"First difference: {found.case.name}, choice {found.choice}, event {found.position}"
        yield f"  {'request':10}POST {found.case.route} {json.dumps(found.case.body)}"
        yield f"  {'field':10}{found.field}"
        yield f"  {'recorded':10}{json.dumps(found.recorded)[:500]}"
        yield f"  {'replayed':10}{json.dumps(found.replayed)[:500]}"
        yield f"  {'after':10}{findings.latest_fault or 'no fault'}"
        yield ""
    yield f"FAILED: {findings.failure}"
    yield f"To repeat it: {command}"


def _faults(findings: Findings) -> Iterator[str]:
    yield "\nFAULT     COUNT  LONGEST PAUSE"
    for kind in KINDS:
        pause = f"{1000 * findings.pauses[kind]:,.0f} ms" if kind in findings.pauses else "-"
        yield f"{kind:8}{findings.faults[kind]:7}{pause:>15}"


def _memory(findings: Findings) -> Iterator[str]:
    yield "\nSECONDS  ANSWERS  FRONTEND MB  DESCRIPTORS  LARGEST WORKER MB  ITS AGE"
    for s in findings.samples:
        frontend = f"{s.frontend_bytes / _MB:13.1f}{s.descriptors:13}"
        worker = f"{s.worker_bytes / _MB:19.1f}{s.worker_seconds:7.0f} s"
        yield f"{s.seconds:7.0f}{s.answers:9}{frontend}{worker}"


def _totals(findings: Findings) -> Iterator[tuple[str, str]]:
    yield "identical", f"{findings.identical} of {findings.answers} answers"
    yield "disconnected", f"{findings.abandoned} more, identical as far as they were read"
    causes = f"{findings.cuts} cuts and {findings.breaks} losses of a frontend"
    routes = "".join(f"; {count} on {route}" for route, count in sorted(findings.resumed.items()))
    yield "resumed", f"{findings.resumed.total()} of the identical answers, after {causes}{routes}"
    yield "compared", f"{findings.events:,} events"
    yield "drafts", f"{findings.accepted:,} tokens accepted, of {findings.drafted:,} checked"
    kinds = f"{len(findings.interrupted)} of the {len(findings.cases)} kinds"
    yield "changed hands", f"{findings.interrupted.total()} answers after their prefill, of {kinds}"
    if findings.pauses:
        seconds, kind = max((seconds, kind) for kind, seconds in findings.pauses.items())
        yield "longest pause", f"{1000 * seconds:,.0f} ms, after a {kind}"
    leaks = ", ".join(f"{count} {name}" for name, count in findings.leaks.items())
    yield "leaked", leaks or "not checked"
