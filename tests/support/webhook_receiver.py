"""A loopback server that checks each post with the `standardwebhooks` library."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from standardwebhooks import Webhook

SECRET = f"whsec_{base64.b64encode(b'a key that both sides know').decode()}"


class Receiver:
    """It refuses connections until `listen`. Then it answers with `statuses`, and then with 204.

    Every answer has the `headers`.
    """

    def __init__(self, statuses=(), headers=None, secret=SECRET):
        self.ids, self.posted, self.taken = [], [], []
        receiver, statuses = self, list(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                payload = Webhook(secret).verify(body, dict(self.headers))
                receiver.ids.append(self.headers["webhook-id"])
                receiver.posted.append(payload)
                if (status := statuses.pop(0) if statuses else 204) == 204:
                    receiver.taken.append(payload)
                self.send_response(status)
                for name, value in (headers or {}).items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = HTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self._server.server_bind()
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.02])
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._thread.is_alive():
            self._server.shutdown()
        self._server.server_close()

    def listen(self):
        self._server.server_activate()
        self._thread.start()
