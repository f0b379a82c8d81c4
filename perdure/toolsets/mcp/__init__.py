"""The tools of an MCP server."""

from importlib.util import find_spec

from perdure import ConfigurationError

if find_spec("mcp") is None:
    raise ConfigurationError(
        "MCP servers need the mcp extra. In Perdure's source folder, run: pip install '.[mcp]'"
    )

from perdure.toolsets.mcp.server import MCPServer, ServerOptions

__all__ = ["MCPServer", "ServerOptions"]
