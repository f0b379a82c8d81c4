"""Exporting traces, where the standard OpenTelemetry variables ask for it."""

import os

from perdure.observability import tracing
from perdure.observability.log import log

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def export_traces() -> None:
    """Send spans by OTLP over HTTP, unless the app has set tracing up itself."""
    if not any(map(os.environ.get, _ENDPOINTS)) or tracing.is_on():
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace import set_tracer_provider
    except ImportError:
        log().warning("No traces are exported. Install Perdure with its extra `otel`.")
        return
    if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "perdure")
    provider = TracerProvider()  # it flushes when the program exits
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    set_tracer_provider(provider)
