"""Values that users give and read."""
