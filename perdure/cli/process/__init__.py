"""Setting the process up: its app, clients, logs and exit codes."""
