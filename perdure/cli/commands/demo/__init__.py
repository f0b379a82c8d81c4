"""`perdure demo`: `walkthrough` runs it, and `agent` is the worker that it kills."""
