"""Traces, as a real collector's two protocols receive them."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.server import SPLIT, Server

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector(request):
    """Its endpoint, and the exports that it has had."""
    exports, pool = [], ThreadPoolExecutor(1)

    class Http(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    class Grpc(service.TraceServiceServicer):
        def Export(self, export, _):
            exports.append(export)
            return otlp.ExportTraceServiceResponse()

    if request.param == "http":
        with HTTPServer(("127.0.0.1", 0), Http) as server:
            pool.submit(server.serve_forever, 0.05)
            yield f"http://127.0.0.1:{server.server_port}/v1/traces", exports
            server.shutdown()
    else:
        server = grpc.server(pool)
        service.add_TraceServiceServicer_to_server(Grpc(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"grpc://127.0.0.1:{port}", exports
        server.stop(0).wait()


def facts(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


@pytest.mark.parametrize(
    "collector", ["http", pytest.param("grpc", marks=pytest.mark.slow)], indirect=True
)
def test_each_leg_is_a_span_in_the_callers_trace(tiny, collector):
    endpoint, exports = collector
    body, began = {"prompt": "a secret " * 40, "max_tokens": 6, "ignore_eos": True}, time.time_ns()
    with Server(tiny, *SPLIT, "--otlp-traces-endpoint", endpoint) as server:
        traced, _, untraced = (
            server.call("/v1/completions", body, headers={"traceparent": parent})
            for parent in (f"00-{TRACE}-{PARENT}-01", f"00-{'1' * 32}-{PARENT}-00", "nonsense")
        )
        server.refusal("/v1/completions", {"prompt": 1.5})
        legs = server.legs(traced)

    assert b"secret" not in b"".join(export.SerializeToString() for export in exports)
    spans = [s for e in exports for r in e.resource_spans for c in r.scope_spans for s in c.spans]
    ours, other, refused = (span for span in spans if span.name == "llm_request")
    assert (ours.trace_id.hex(), ours.parent_span_id.hex()) == (TRACE, PARENT)
    assert facts(ours)["gen_ai.response.id"] == traced["id"]
    assert facts(ours)["gen_ai.usage.input_tokens"] == traced["usage"]["prompt_tokens"]
    assert (facts(other)["gen_ai.response.id"], other.parent_span_id) == (untraced["id"], b"")
    assert facts(refused)["http.response.status_code"] == 400

    within = [span for span in spans if span.parent_span_id == ours.span_id]
    assert [span.name for span in within] == ["prefill", "decode"]
    for span, leg in zip(within, legs, strict=True):
        for name in ("worker", "fetched_tokens", "output_tokens"):
            assert facts(span)[f"baton.{name}"] == leg[name]
        inner = [span.start_time_unix_nano, span.end_time_unix_nano]
        times = [began, ours.start_time_unix_nano, *inner, ours.end_time_unix_nano, time.time_ns()]
        assert times == sorted(times)


@pytest.mark.slow
@pytest.mark.parametrize("collector", ["http"], indirect=True)
def test_every_frontend_sends_its_spans_before_it_exits(tiny, collector):
    endpoint, exports = collector
    with Server(tiny, "--api-server-count", 2, "--otlp-traces-endpoint", endpoint) as server:
        ids = [server.complete("a", max_tokens=1)["id"] for _ in range(24)]
    spans = [s for e in exports for r in e.resource_spans for c in r.scope_spans for s in c.spans]
    found = [facts(span)["gen_ai.response.id"] for span in spans if span.name == "llm_request"]
    assert sorted(found) == sorted(ids)


@pytest.mark.slow
@pytest.mark.parametrize("collector", ["http"], indirect=True)
def test_a_collector_that_speaks_another_protocol_costs_no_request(tiny, collector):
    environment = os.environ | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}
    with Server(tiny, "--otlp-traces-endpoint", collector[0], env=environment) as server:
        assert server.complete("a", max_tokens=3)["usage"]["completion_tokens"] == 3
    assert not collector[1]
