"""Tool calls. Start at `act.py`."""
