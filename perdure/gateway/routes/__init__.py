"""The routes. Each reads a request, acts through `Access`, and writes the answer."""
