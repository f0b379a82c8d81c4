"""What clients read and list."""
