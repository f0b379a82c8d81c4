"""A Temporal runtime that serves Prometheus metrics, for `--metrics HOST:PORT`."""

import socket

from temporalio.runtime import LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig

from perdure.core.errors import ConfigurationError
from perdure.metrics import BUCKETS

_EXAMPLE = "such as 127.0.0.1:9464, or 0.0.0.0:9464 for every interface"


def serving_metrics(address: str, logging: LoggingConfig) -> Runtime:
    prometheus = PrometheusConfig(
        _numeric(address),
        counters_total_suffix=True,
        unit_suffix=True,
        durations_as_seconds=True,
        histogram_bucket_overrides=BUCKETS,
    )
    try:
        return Runtime(telemetry=TelemetryConfig(logging=logging, metrics=prometheus))
    except ValueError as error:
        raise _cannot_serve(address, str(error).rpartition(": ")[2]) from None


def _cannot_serve(address: str, cause: object) -> ConfigurationError:
    return ConfigurationError(
        f"Cannot serve metrics at {address} ({cause}). "
        f"Give --metrics a free port on an address of this machine, {_EXAMPLE}."
    )


def _numeric(address: str) -> str:
    """Temporal's runtime takes no host names."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ConfigurationError(f"--metrics is {address!r}. Give HOST:PORT, {_EXAMPLE}.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _cannot_serve(address, error) from None
    family, *_, (ip, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return f"{ip}:{int(port)}" if family == socket.AF_INET else f"[{ip}]:{int(port)}"
