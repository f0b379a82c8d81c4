"""AG-UI, which CopilotKit speaks. A run is one request, so a reply may span several."""
