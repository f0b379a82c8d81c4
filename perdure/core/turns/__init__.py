"""A model's turn as it streams."""
