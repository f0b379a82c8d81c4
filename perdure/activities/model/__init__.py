"""Model turns and compressions. Start at `reason.py`."""
