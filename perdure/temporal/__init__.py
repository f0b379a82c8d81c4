"""All that speaks to Temporal's API."""
