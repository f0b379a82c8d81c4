"""Tools that come with Perdure. They know nothing of the store or of Temporal."""
