"""TLS in front of the embedded server, which has none of its own."""

import asyncio
import ssl
from contextlib import suppress

import trustme


class TlsGateway:
    def __init__(self, target, folder):
        self.target, self.certificate = target, folder / "ca.pem"
        self.connections = []

    async def __aenter__(self):
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.cert_pem.write_to_path(self.certificate)
        authority.issue_cert("localhost").configure_cert(context)
        context.set_alpn_protocols(["h2"])
        self.server = await asyncio.start_server(self.relay, "127.0.0.1", 0, ssl=context)
        self.address = f"127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self.server.close()
        for connection in self.connections:
            connection.transport.abort()

    async def relay(self, reader, writer):
        self.connections.append(writer)
        far_reader, far_writer = await asyncio.open_connection(*self.target.split(":"))
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()
