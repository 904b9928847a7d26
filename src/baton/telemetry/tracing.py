"""OpenTelemetry traces: a span for each request, with a child span for each leg.

Spans are written when the request ends, from times that the router records anyway, so tracing adds
no cost per token. They contain no prompt or output.
"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton.errors import SetupError
from baton.router.handoff import RoutedSequence
from baton.router.worker_state import Leg

_PROTOCOLS = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_HTTP_PORT, _HTTP_PATH = 4318, "/v1/traces"
# An unreachable collector must not delay a shutdown for long.
_EXPORT_SECONDS = 3
# Spans are written on the event loop, and a request may have thousands of sequences.
_MAX_SEQUENCES = 128
# Converts monotonic seconds to Unix nanoseconds. None means now.
_Clock = Callable[[float | None], int]
_NAMES = {
    "model": "gen_ai.request.model",
    "status": "http.response.status_code",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class Traces:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({SERVICE_NAME: "baton"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("baton")

    def close(self) -> None:
        self._provider.shutdown()

    def write(
        self,
        name: str,
        headers: Mapping[str, str],
        arrived: float,
        seqs: Sequence[RoutedSequence],
        details: Mapping[str, object],
    ) -> None:
        now, monotonic = time.time_ns(), time.monotonic()

        def clock(moment: float | None) -> int:
            return now - (0 if moment is None else round(1e9 * (monotonic - moment)))

        parent = TraceContextTextMapPropagator().extract(headers, Context())
        span = self._tracer.start_span(
            "llm_request", parent, SpanKind.SERVER, start_time=clock(arrived)
        )
        if span.is_recording():
            span.set_attribute("gen_ai.response.id", name)
            for key, value in details.items():
                if isinstance(value, str | int):
                    span.set_attribute(_NAMES.get(key, f"baton.{key}"), value)
            if details["outcome"] == "failed":
                span.set_status(StatusCode.ERROR)
            for choice, seq in enumerate(seqs[:_MAX_SEQUENCES]):
                for leg in seq.legs:
                    self._write_leg(choice, leg, set_span_in_context(span), clock)
        span.end(clock(None))

    def _write_leg(self, choice: int, leg: Leg, parent: Context, clock: _Clock) -> None:
        attributes: dict[str, str | float] = {
            "baton.worker": leg.worker.info.id,
            "baton.choice": choice,
            "baton.cause": leg.reason.cause,
            "baton.reason": leg.reason.text,
            "baton.cached_tokens": leg.counts.cached,
            "baton.fetched_tokens": leg.counts.fetched,
            "baton.computed_prompt_tokens": leg.counts.computed_prompt,
            "baton.output_tokens": leg.tokens,
            "baton.drafted_tokens": leg.counts.drafted,
            "baton.accepted_tokens": leg.counts.accepted,
            "baton.transfer_seconds": leg.counts.pull_seconds,
        }
        span = self._tracer.start_span(
            leg.stage, parent, attributes=attributes, start_time=clock(leg.opened)
        )
        for event, moment in [("started", leg.started), ("first_token", leg.first_token)]:
            if moment is not None:
                span.add_event(event, timestamp=clock(moment))
        span.end(clock(leg.closed))


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    is_http = url.scheme != "grpc" and (url.port == _HTTP_PORT or bool(url.path.strip("/")))
    given = next(filter(None, map(os.environ.get, _PROTOCOLS)), None)
    match given or ("http/protobuf" if is_http else "grpc"):
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

            path = url.path.rstrip("/") or _HTTP_PATH
            return http.OTLPSpanExporter(url._replace(path=path).geturl(), timeout=_EXPORT_SECONDS)
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

            # gRPC's fork handlers would log at every fork, though Baton's children exec at once.
            os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
            return grpc.OTLPSpanExporter(
                url.netloc, insecure=url.scheme != "https", timeout=_EXPORT_SECONDS
            )
        case other:
            raise SetupError(f"{_PROTOCOLS[0]} takes grpc or http/protobuf, not {other!r}")
