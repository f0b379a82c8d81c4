"""Replies that no client starts: a batch's items, a schedule's firings and queued messages."""
