"""Starting, following and answering replies."""

from perdure.client.client import Client
from perdure.client.reply import Reply

__all__ = ["Client", "Reply"]
