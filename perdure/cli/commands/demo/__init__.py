"""`perdure demo`: `walkthrough` kills the worker of `agent`, and `web` that of `shop`."""
