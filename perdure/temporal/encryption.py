"""Encrypting all that goes to Temporal: payloads, summaries, memos, headers and failures."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.client import Client, ClientConfig, Plugin
from temporalio.common import HeaderCodecBehavior
from temporalio.converter import (
    DataConverter,
    FailureConverter,
    PayloadCodec,
    PayloadConverter,
    SerializationContext,
    WithSerializationContext,
)
from temporalio.service import ConnectConfig, ServiceClient

from perdure.core.errors import ConfigurationError, InputRefused
from perdure.plumbing.keys import VARIABLE
from perdure.store.keys.vault import Vault

_ENCODING = b"binary/perdure-encrypted"
# Temporal's own tools know a failure by this message, and then show its decoded attributes.
_ENCODED_FAILURE = "Encoded failure"
# A schedule's input is encrypted once, and each run has the schedule's id and then its time.
_TIME = re.compile(rb"-\d{4}-\d\d-\d\dT[\d:.]+Z")
_WORKFLOWS_BOUND = 1024


class Codec(PayloadCodec, WithSerializationContext):
    """A payload is bound to its workflow's id, which it names for the web UI's sake.

    One in the clear is let through, since it comes from a bare client or from before the keys.

    Args:
        inner: The codec of a user's own client, whose output is encrypted in turn.
    """

    def __init__(self, vault: Vault, inner: PayloadCodec | None, workflow: bytes = b"") -> None:
        self.vault, self.inner, self._workflow = vault, inner, workflow

    def with_context(self, context: SerializationContext) -> "Codec":
        inner = self.inner
        if isinstance(inner, WithSerializationContext):
            inner = inner.with_context(context)
        return Codec(self.vault, inner, _workflow_of(context))

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        key, workflow = self.vault.current, self._workflow
        metadata = {"encoding": _ENCODING, "key": key.id.encode(), "workflow": workflow}
        return [
            Payload(metadata=metadata, data=key.encrypt(one.SerializeToString(), _place(workflow)))
            for one in (await self.inner.encode(payloads) if self.inner else payloads)
        ]

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        opened = list(map(self._open, payloads))
        return await self.inner.decode(opened) if self.inner else opened

    def _open(self, payload: Payload) -> Payload:
        if (metadata := payload.metadata).get("encoding") != _ENCODING:
            return payload
        id, workflow = metadata.get("key", b""), metadata.get("workflow", b"")
        if (key := self.vault.keys.get(name := id[:8].decode(errors="replace"))) is None:
            raise InputRefused(
                f"A payload needs the key {name}, which {VARIABLE} lacks. Add it there.",
                code="key_missing",
            )
        try:
            if not self._belongs_here(workflow):
                raise ValueError
            return Payload.FromString(key.decrypt(payload.data, _place(workflow)))
        except ValueError:
            raise InputRefused(
                "A payload was altered, or moved from another workflow, and is refused."
            ) from None

    def _belongs_here(self, workflow: bytes) -> bool:
        if not (workflow and self._workflow) or workflow == self._workflow:
            return True
        is_scheduled = _TIME.fullmatch(self._workflow, len(workflow)) is not None
        return is_scheduled and self._workflow.startswith(workflow)


def encrypting(temporal: Client, vault: Vault | None) -> Client:
    """The same connection, with the same settings, but encrypting if there are keys."""
    if vault is None:
        return temporal
    config = temporal.config()
    others = [one for one in config["plugins"] if not isinstance(one, _Encrypting)]
    config["plugins"] = [*others, _Encrypting(vault)]
    return Client(**config)


def is_of_retired_key(payloads: Sequence[Payload], vault: Vault | None) -> bool:
    """Whether one needs a key that the store has let go, and that this process has dropped."""
    dropped = {id.encode() for id in vault.state.retired if id not in vault.keys} if vault else ()
    return any(payload.metadata.get("key") in dropped for payload in payloads)


async def decrypt_within(message: Message, temporal: Client) -> None:
    """Decode all its payloads in place. One whose key has been dropped stays as it is."""
    if not isinstance(codec := temporal.data_converter.payload_codec, Codec):
        return
    if isinstance(message, Payload):
        with suppress(InputRefused):
            message.CopyFrom((await codec.decode([message]))[0])
        return
    for field, value in message.ListFields():
        if field.message_type:
            some = value.values() if isinstance(value, Mapping) else value
            for part in [value] if isinstance(value, Message) else some:
                if isinstance(part, Message):
                    await decrypt_within(part, temporal)


def check_encrypts(temporal: Client, vault: Vault | None) -> None:
    if vault and not any(isinstance(one, _Encrypting) for one in temporal.config()["plugins"]):
        raise ConfigurationError(
            f"{VARIABLE} is set, and this worker's Temporal client would write clear text. "
            "Give the worker `client.temporal`, which is your own client with the keys added."
        )


class _Encrypting(Plugin):
    """As the last plugin, it wraps whatever converter the others have set."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    def name(self) -> str:
        return "perdure-keys"

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        theirs = config["data_converter"]
        ours = replace(
            theirs,
            payload_codec=Codec(self._vault, theirs.payload_codec),
            failure_converter_class=_hiding_texts(theirs.failure_converter_class),
        )
        is_default = theirs is DataConverter.default
        config["data_converter"] = _bound_once(ours, self._vault) if is_default else ours
        config["header_codec_behavior"] = HeaderCodecBehavior.CODEC
        return config

    async def connect_service_client(
        self, config: ConnectConfig, next: Callable[[ConnectConfig], Awaitable[ServiceClient]]
    ) -> ServiceClient:
        return await next(config)


def _bound_once(converter: DataConverter, vault: Vault) -> DataConverter:
    """The SDK builds its converters anew several times for each step, once there is a codec.

    Its default converters keep no state and need no context, so all workflows share them here, and
    each workflow has one codec.
    """
    shared: Any = cache(converter.payload_converter_class)

    @lru_cache(_WORKFLOWS_BOUND)
    def bound_to(workflow: bytes) -> DataConverter:
        return BoundOnce(shared, Codec(vault, None, workflow), converter.failure_converter_class)

    class BoundOnce(DataConverter):
        def with_context(self, context: SerializationContext) -> Any:
            return bound_to(_workflow_of(context))

    return bound_to(b"")


@cache
def _hiding_texts(base: Any) -> type[FailureConverter]:
    """A codec sees only payloads, so the message and the traceback of each failure go into one."""

    class HidingTexts(base):  # type: ignore[misc]
        def to_failure(
            self, exception: BaseException, payload_converter: PayloadConverter, failure: Failure
        ) -> None:
            super().to_failure(exception, payload_converter, failure)
            while True:
                if failure.message != _ENCODED_FAILURE or failure.stack_trace:
                    texts = {"message": failure.message, "stack_trace": failure.stack_trace}
                    failure.encoded_attributes.CopyFrom(payload_converter.to_payloads([texts])[0])
                    failure.message, failure.stack_trace = _ENCODED_FAILURE, ""
                if not failure.HasField("cause"):
                    return
                failure = failure.cause

    return HidingTexts


def _workflow_of(context: SerializationContext) -> bytes:
    return (getattr(context, "workflow_id", None) or "").encode()


def _place(workflow: bytes) -> bytes:
    return b"temporal " + workflow
