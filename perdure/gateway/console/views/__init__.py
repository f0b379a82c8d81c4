"""What the pages show, as pure functions of the client's records."""
