"""Tools that come with Perdure. They know nothing of the store or of Temporal."""

MB = 1024 * 1024
