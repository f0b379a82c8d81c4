"""The client as one caller may use it."""
