"""Writing and following events and news."""
