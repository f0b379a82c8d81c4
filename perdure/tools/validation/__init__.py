"""Checking, repairing and converting a call's input."""
