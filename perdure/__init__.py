"""A runtime for AI agents that cannot lose their place."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.agent import Agent as Agent
    from perdure.client import Client as Client
    from perdure.client import Reply as Reply
    from perdure.contracts import PendingCall as PendingCall
    from perdure.contracts import Status as Status
    from perdure.core.answers import Confirmation as Confirmation
    from perdure.core.answers import ExternalResult as ExternalResult
    from perdure.core.chunks import ToolChunk as ToolChunk
    from perdure.core.draft import Draft as Draft
    from perdure.core.errors import ConfigurationError as ConfigurationError
    from perdure.core.errors import InputRefused as InputRefused
    from perdure.core.errors import LimitExceeded as LimitExceeded
    from perdure.core.errors import ModelError as ModelError
    from perdure.core.errors import NotFound as NotFound
    from perdure.core.errors import OutcomeUnknown as OutcomeUnknown
    from perdure.core.errors import PerdureError as PerdureError
    from perdure.core.errors import ReplyCancelled as ReplyCancelled
    from perdure.core.errors import ReplyFailed as ReplyFailed
    from perdure.core.errors import ServerUnavailable as ServerUnavailable
    from perdure.core.errors import SessionBusy as SessionBusy
    from perdure.core.errors import StoreError as StoreError
    from perdure.core.errors import UnknownAgent as UnknownAgent
    from perdure.core.events import Event as Event
    from perdure.core.limits import Limits as Limits
    from perdure.core.messages import CallState as CallState
    from perdure.core.messages import DataBlock as DataBlock
    from perdure.core.messages import Msg as Msg
    from perdure.core.messages import ResultState as ResultState
    from perdure.core.messages import TextBlock as TextBlock
    from perdure.core.messages import ThinkingBlock as ThinkingBlock
    from perdure.core.messages import ToolCallBlock as ToolCallBlock
    from perdure.core.messages import ToolResultBlock as ToolResultBlock
    from perdure.core.messages import Usage as Usage
    from perdure.core.permissions import PermissionContext as PermissionContext
    from perdure.core.permissions import PermissionDecision as PermissionDecision
    from perdure.core.permissions import PermissionRule as PermissionRule
    from perdure.core.results import FinishedReason as FinishedReason
    from perdure.core.results import Result as Result
    from perdure.middleware import CompressionRequest as CompressionRequest
    from perdure.middleware import Middleware as Middleware
    from perdure.middleware import Offloader as Offloader
    from perdure.middleware import ReplyContext as ReplyContext
    from perdure.middleware import ToolRequest as ToolRequest
    from perdure.standalone import local as local
    from perdure.tools.base import Tool as Tool
    from perdure.tools.base import ToolContext as ToolContext
    from perdure.tools.function import tool as tool
    from perdure.tools.mcp import MCPServer as MCPServer
    from perdure.tools.workspace import workspace_tools as workspace_tools
    from perdure.worker import PerdurePlugin as PerdurePlugin
    from perdure.worker import Worker as Worker

# Each name is imported when it is first used, so that a program pays only for what it needs.
_EXPORTS = {
    "agent": "Agent",
    "client": "Client Reply",
    "contracts": "PendingCall Status",
    "core.answers": "Confirmation ExternalResult",
    "core.chunks": "ToolChunk",
    "core.draft": "Draft",
    "core.errors": "ConfigurationError InputRefused LimitExceeded ModelError NotFound "
    "OutcomeUnknown PerdureError ReplyCancelled ReplyFailed ServerUnavailable SessionBusy "
    "StoreError UnknownAgent",
    "core.events": "Event",
    "core.limits": "Limits",
    "core.messages": "CallState DataBlock Msg ResultState TextBlock "
    "ThinkingBlock ToolCallBlock ToolResultBlock Usage",
    "core.permissions": "PermissionContext PermissionDecision PermissionRule",
    "core.results": "FinishedReason Result",
    "standalone": "local",
    "middleware": "CompressionRequest Middleware Offloader ReplyContext ToolRequest",
    "tools.base": "Tool ToolContext",
    "tools.function": "tool",
    "tools.mcp": "MCPServer",
    "tools.workspace": "workspace_tools",
    "worker": "PerdurePlugin Worker",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES.keys() - {"MCPServer"})  # that one needs an extra

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'perdure' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"perdure.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
