"""Making a tool of a Python callable."""
