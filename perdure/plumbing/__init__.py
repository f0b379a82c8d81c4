"""Tasks, threads and bytes. Nothing here knows of agents."""
