"""Tools: the base class, `@tool`, MCP servers and the workspace tools."""
