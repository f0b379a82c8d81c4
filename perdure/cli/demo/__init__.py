"""`perdure demo`: `story` tells it, and `shop` is the worker that it kills."""
