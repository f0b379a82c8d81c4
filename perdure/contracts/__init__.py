"""Names and payloads on the wire. Histories hold these, so they only ever gain optional fields."""
