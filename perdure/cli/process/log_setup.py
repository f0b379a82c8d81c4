"""One log on stderr: Perdure's, the app's, the standard library's and the Temporal SDK's."""

import logging
import os
import sys
from textwrap import indent
from typing import Any

import structlog
from structlog.typing import EventDict, Processor
from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    Runtime,
    TelemetryConfig,
    TelemetryFilter,
)

from perdure.core.text import visible
from perdure.observability.redaction import redact

# At `info`, these report every request or migration.
_CHATTY = ("alembic", "httpx", "httpx2", "mcp")
_ENRICH: list[Processor] = [
    structlog.contextvars.merge_contextvars,
    structlog.stdlib.add_log_level,
    structlog.stdlib.add_logger_name,
    structlog.processors.format_exc_info,
]


def configure(level: str | None, metrics: str | None = None) -> None:
    """Keep a log from `level` up; or, with none, show only warnings, as plain hints."""
    formatter = structlog.stdlib.ProcessorFormatter
    structlog.configure(
        processors=[structlog.stdlib.filter_by_level, *_ENRICH, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    render = [_as_hint] if level is None else _for_people() if sys.stderr.isatty() else _as_json()
    handler = _Stderr()
    handler.setFormatter(
        formatter(
            foreign_pre_chain=[*_ENRICH, structlog.stdlib.ExtraAdder()],
            processors=[formatter.remove_processors_meta, _redacted, *render],
        )
    )
    logging.basicConfig(handlers=[handler], level=(level or "warning").upper(), force=True)
    logging.captureWarnings(True)
    if level == "info":
        for name in _CHATTY:
            logging.getLogger(name).setLevel(logging.WARNING)
    _set_temporal_runtime("WARN" if level else "ERROR", metrics)


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, since a live display or a prompt stands in for it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)


def _set_temporal_runtime(level: str, metrics: str | None) -> None:
    """Left alone, the SDK's Rust core writes to the console in a format of its own.

    The same runtime serves the metrics, and takes both settings only as it is made.
    """
    forwarding = LogForwardingConfig(logging.getLogger("temporalio"), append_target_to_name=False)
    config = LoggingConfig(TelemetryFilter(level, "ERROR"), forwarding)
    if metrics is None:
        runtime = Runtime(telemetry=TelemetryConfig(logging=config))
    else:
        from perdure.cli.process.metrics_export import serving_metrics

        runtime = serving_metrics(metrics, config)
    Runtime.set_default(runtime, error_if_already_set=False)


def _redacted(_logger: object, _method: str, event: EventDict) -> EventDict:
    event.pop("temporal_log", None)  # the message again, as an object
    return {key: _redact(value) for key, value in event.items()}


def _redact(value: Any) -> Any:
    """Redact before rendering, since escaping could change a secret beyond recognition."""
    match value:
        case None | int() | float():
            return value
        case dict():
            return {redact(str(key)): _redact(item) for key, item in value.items()}
        case list() | tuple():
            return [_redact(item) for item in value]
        case _:
            return redact(str(value))


def _as_json() -> list[Processor]:
    return [structlog.processors.TimeStamper("iso"), structlog.processors.JSONRenderer()]


def _for_people() -> list[Processor]:
    columns = structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR"), sort_keys=False)

    def render(logger: object, method: str, event: EventDict) -> str:
        traces = [event.pop(key) for key in ("traceback", "exception") if event.get(key)]
        if event["logger"] == "perdure":
            del event["logger"]
        fields = {visible(k): visible(v) if isinstance(v, str) else v for k, v in event.items()}
        below = (indent(visible(str(trace).rstrip(), keep="\n"), "    ") for trace in traces)
        return "\n".join([columns(logger, method, fields), *below])

    return [structlog.processors.TimeStamper("%H:%M:%S", utc=False), render]


def _as_hint(_logger: object, _method: str, event: EventDict) -> str:
    keys = ("server", "tool", "tools", "why", "cause", "error")
    details = (str(event[key]) for key in keys if key in event)
    return visible(": ".join(["warning", str(event["event"]), *details]))
