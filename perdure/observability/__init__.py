"""Logs and traces, and keeping secrets out of both. `perdure.metrics` has the metrics."""
