"""The measures. In each module `measure` directs, and the jobs that it sends run in a client."""
