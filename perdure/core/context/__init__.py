"""Fitting a conversation to a model, and cutting it."""
