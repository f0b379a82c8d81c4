"""Fetching a server's list of tools."""

from typing import Any

import mcp_types as wire
from mcp import Client
from mcp.client import MCPMessage, SendNext
from mcp.client.session import ClientSession
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from perdure import Json, PerdureError
from perdure.extending import explain, log

_MOST_PAGES = 1000


async def list_tools(client: Client) -> list[wire.Tool]:
    tools: list[wire.Tool] = []
    cursor = None
    for _ in range(_MOST_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return sorted(tools, key=lambda tool: tool.name)
    raise PerdureError(f"its list of tools has over {_MOST_PAGES} pages")


async def drop_malformed(message: MCPMessage[ClientSession], call_next: SendNext) -> Json:
    """Client middleware. Without it, the SDK rejects a whole page over one malformed tool."""
    page = await call_next(message)
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page
    version = message.context.protocol_version or ""
    validate_server_result("tools/list", version, page | {"tools": []})
    return page | {"tools": [tool for tool in page["tools"] if _conforms(tool, page, version)]}


def _conforms(tool: Any, page: Json, version: str) -> bool:
    try:
        validate_server_result("tools/list", version, page | {"tools": [tool]})
    except ValidationError as error:
        name = tool.get("name") if isinstance(tool, dict) else None
        log().warning("MCP tool skipped", tool=name, cause=explain(error))
        return False
    return True
