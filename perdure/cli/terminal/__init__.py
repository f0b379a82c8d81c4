"""What draws on a terminal, and asks at it."""
