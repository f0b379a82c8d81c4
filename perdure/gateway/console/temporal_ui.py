"""Where Temporal's web UI is."""

import os
from urllib.parse import quote

from perdure import settings
from perdure.client import Client
from perdure.embedded.server_record import read_record


def workflows_url(client: Client) -> str | None:
    """The page of the client's namespace, under `PERDURE_TEMPORAL_UI` or the embedded server."""
    embedded = read_record(settings.home())
    is_embedded = embedded and embedded.address == client.temporal.service_client.config.target_host
    ui = os.environ.get("PERDURE_TEMPORAL_UI") or (embedded.ui if embedded and is_embedded else "")
    namespace = quote(client.temporal.namespace, safe="")
    return f"{ui.rstrip('/')}/namespaces/{namespace}/workflows" if ui else None
