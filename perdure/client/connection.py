"""Finding and reaching Temporal."""

import asyncio
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.service import RPCError, RPCStatusCode

from perdure import settings
from perdure.core.errors import ConfigurationError
from perdure.embedded.server import is_running
from perdure.embedded.server_record import read_record
from perdure.observability.redaction import keep_secret, redact
from perdure.temporal.errors import explain_fork, unreachable
from perdure.temporal.pacing import is_throttled

_DEFAULT_ADDRESS = "localhost:7233"
_CONNECT_SECONDS = 5


def temporal_settings() -> dict[str, Any]:
    """Temporal's own settings, from its environment variables and its configuration file."""
    try:
        config = dict(ClientConfig.load_client_connect_config())
    except (RuntimeError, OSError) as error:
        raise ConfigurationError(
            f"Temporal's settings cannot be read ({redact(str(error))}). "
            "Correct the TEMPORAL_* variables, or the profile that they name."
        ) from None
    keep_secret(config.get("api_key"))
    return config


async def connect_temporal(
    address: str | None, home: settings.Directory | None, *, lazy: bool
) -> Client:
    config = temporal_settings()
    configured = config.pop("target_host", None)
    embedded = read_record(settings.home(home))
    namespace = config.setdefault("namespace", "default")
    if embedded and not (address or configured or lazy or is_running(settings.home(home))):
        # Whatever has its port by now is another project's.
        raise unreachable(embedded.address, namespace, RuntimeError("it is not running"))
    address = address or configured or (embedded.address if embedded else _DEFAULT_ADDRESS)
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            client = await Client.connect(address, lazy=lazy, **config)
            if not lazy:
                await _check_namespace(client)
            return client
    except AssertionError as error:
        raise explain_fork(error) from None
    except TimeoutError:
        raise unreachable(address, namespace, RuntimeError("it does not answer")) from None
    except (RuntimeError, RPCError, ValueError) as error:
        raise unreachable(address, namespace, error) from None


async def _check_namespace(client: Client) -> None:
    try:
        request = DescribeNamespaceRequest(namespace=client.namespace)
        await client.workflow_service.describe_namespace(request)
    except RPCError as error:
        # A client that may not ask, or not just now, may still run workflows there.
        if error.status != RPCStatusCode.PERMISSION_DENIED and not is_throttled(error):
            raise
