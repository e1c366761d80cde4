"""A reverse proxy on loopback."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/proxy/9747"


class _Forwarder(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(PREFIX):
            return self.send_error(404)
        connection = http.client.HTTPConnection("127.0.0.1", self.server.sidecar.port)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            connection.request("GET", "/" + self.path.removeprefix(PREFIX).lstrip("/"))
            reply = connection.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while (chunk := reply.read1()) and not self.server.is_closed:
                if not (self.server.drops_events and "/v1/events" in self.path):
                    self.wfile.write(chunk)
        return None


class Proxy(ThreadingHTTPServer):
    """Serves the sidecar under a prefix, which it strips, as a cluster's proxy does."""

    request_queue_size = 128  # A page asks for more at once than the default backlog holds.

    def __init__(self, sidecar):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.sidecar = sidecar
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.drops_events = False  # The stream then stays open, but nothing comes through.
        self.is_closed = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_closed = True
        self.shutdown()
        self.server_close()
