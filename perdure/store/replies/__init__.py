"""The transactions of a reply, from its opening to its end."""
