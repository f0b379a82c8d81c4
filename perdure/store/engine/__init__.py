"""Connections, statements, migrating and the clock, on both databases."""
