"""What each command does. `arguments` declares them."""
