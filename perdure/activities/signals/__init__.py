"""What a workflow hears from outside: signals, and how related runs stand."""
