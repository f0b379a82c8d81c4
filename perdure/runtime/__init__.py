"""What lives as long as a worker: its running steps, its limits, its lease and the sweeper."""
