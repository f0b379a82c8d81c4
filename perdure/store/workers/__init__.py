"""Which workers there are, and which steps, sessions and permits each has."""
