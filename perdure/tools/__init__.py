"""Tools: the base class, `@tool`, and how a call is checked and run."""
