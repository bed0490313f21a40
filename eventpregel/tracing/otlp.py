"""Hands finished spans to the OpenTelemetry SDK, with the ids and times that they already have.

The SDK's own batching drops spans when its queue is full, and only logs a failed export. A reader
of the log can simply wait, so batches are exported in line, and a failure is an error.
"""

from importlib.metadata import version
from typing import Any, Final
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from eventpregel.core.errors import TraceExportError
from eventpregel.core.values.plain import counted
from eventpregel.tracing.spans import Span

_BATCH_SPANS: Final = 512
_BATCH_CHARACTERS: Final = 500_000
"""Receivers commonly refuse a request of more than 4 MB."""


def exporter_to(endpoint: str | None) -> SpanExporter:
    """With no endpoint, the standard `OTEL_EXPORTER_OTLP_*` variables decide."""
    if endpoint is not None:
        url = urlsplit(endpoint)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("Give the endpoint as an HTTP URL, such as http://localhost:4318.")
        endpoint = url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()
    return OTLPSpanExporter(endpoint)


class Sender(SpanProcessor, IdGenerator):
    """It is its tracer's source of ids, and the processor that gets each span back."""

    _span: Span

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self._batch: list[ReadableSpan] = []
        self._size = self.sent = 0
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "eventpregel"}))
        provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self)
        provider.add_span_processor(self)
        self._tracer = provider.get_tracer("eventpregel", version("eventpregel"))

    def generate_trace_id(self) -> int:
        return self._span.trace_id

    def generate_span_id(self) -> int:
        return self._span.id

    def on_end(self, span: ReadableSpan) -> None:
        self._batch.append(span)

    def send(self, span: Span) -> None:
        self._span, context = span, Context()  # empty, so that the caller's span is no parent
        if span.parent is not None:
            sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            parent = trace.SpanContext(span.trace_id, span.parent.id, False, sampled)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        kind = trace.SpanKind.CLIENT if span.is_client else trace.SpanKind.INTERNAL
        made = self._tracer.start_span(
            span.name, context, kind, self._given(span.attributes), start_time=span.start
        )
        for name, at, attributes in span.events:
            made.add_event(name, self._given(attributes), at)
        if span.error is not None:
            made.set_status(trace.StatusCode.ERROR, span.error or None)
            self._size += len(span.error)
        made.end(span.end)
        if len(self._batch) >= _BATCH_SPANS or self._size >= _BATCH_CHARACTERS:
            self.flush()

    def _given(self, attributes: dict[str, Any]) -> dict[str, Any]:
        self._size += sum(len(value) for value in attributes.values() if type(value) is str)
        return {name: value for name, value in attributes.items() if value is not None}

    def flush(self) -> None:
        batch, self._batch, self._size = self._batch, [], 0
        if batch and self._exporter.export(batch) is not SpanExportResult.SUCCESS:
            raise TraceExportError(
                f"The receiver did not take a batch, after {counted(self.sent, 'span')} had been"
                " sent. Check that it is running and speaks OTLP over HTTP, usually on port 4318,"
                " and check the endpoint and OTEL_EXPORTER_OTLP_HEADERS. Then send again: each"
                " span keeps its id."
            )
        self.sent += len(batch)
