"""An OTLP receiver on loopback, which decodes what the official exporter sends."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from tests.storage.postgres_server import postgres_server, postgres_url  # noqa: F401


def _value(value):
    kind = value.WhichOneof("value")
    inner = getattr(value, kind)
    return [_value(each) for each in inner.values] if kind == "array_value" else inner


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status = self.server.status if self.path == "/v1/traces" else 404
        if status == 200:
            self.server.take(body)
        self.send_response(status)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


class Receiver(HTTPServer):
    status = 200

    def __init__(self, request_type):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.bodies, self.arrived = [], [], threading.Condition()
        self._decode = request_type.FromString

    def take(self, body):
        with self.arrived:
            self.bodies.append(body)
            for resource in self._decode(body).resource_spans:
                for raw in (span for scope in resource.scope_spans for span in scope.spans):
                    about = {each.key: _value(each.value) for each in raw.attributes}
                    self.spans.append(SimpleNamespace(name=raw.name, about=about, raw=raw))
            self.arrived.notify_all()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def wait_for(self, name, number=1):
        with self.arrived:
            assert self.arrived.wait_for(lambda: len(self.named(name)) >= number, 60), name

    def paths(self):
        """Each span's name after those around it, in which it must lie."""
        by_id = {span.raw.span_id: span.raw for span in self.spans}
        assert len(by_id) == len(self.spans)

        def path(span):
            assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano
            if not span.parent_span_id:
                return span.name
            parent = by_id[span.parent_span_id]
            assert parent.trace_id == span.trace_id
            assert parent.start_time_unix_nano <= span.start_time_unix_nano
            assert span.end_time_unix_nano <= parent.end_time_unix_nano
            return f"{path(parent)} > {span.name}"

        return [path(span.raw) for span in self.spans]


@pytest.fixture
def receiver(monkeypatch):
    service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Receiver(service.ExportTraceServiceRequest) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
