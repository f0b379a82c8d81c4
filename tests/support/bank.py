"""A bank on loopback that takes a payment, and may then fail to say so."""

import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def closed_port():
    """Connecting to it is refused. The system gives out no port this low by itself."""
    return "http://127.0.0.1:9"


class Bank(ThreadingHTTPServer):
    """`fate(path)` says what becomes of each request: a status, `silence`, `close` or `reset`."""

    def __init__(self, fate=lambda path: path.strip("/")):
        super().__init__(("127.0.0.1", 0), _Teller)
        self.fate, self.closing = fate, threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Its clients hang up, and are killed."""


class _Teller(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        match self.server.fate(self.path):
            case "silence":
                self.server.closing.wait(60)
            case "close":
                pass
            case "reset":
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.rfile.close()
                self.connection.close()
            case "half":
                self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 100\r\n\r\npaid")
            case status:
                self.send_response(int(status))
                self.send_header("content-length", "0")
                self.end_headers()

    def log_message(self, *_):
        pass
