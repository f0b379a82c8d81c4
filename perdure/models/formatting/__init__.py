"""Turning the context and the tools into what every provider accepts."""
