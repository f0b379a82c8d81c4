"""Whether a call may run: its permissions, and what earlier calls may have done."""
