"""A real Alertmanager on loopback, and a server that records what is posted to it."""

import json
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.needs import program
from tests.support.server import Server

Post = namedtuple("Post", "path headers body at")


class Inbox:
    """Gives each of `answers`, a status and headers, once, and then 200. Use it in `with`."""

    def __init__(self, *answers, port=0):
        posts = self.posts = []
        answering = self.answering = threading.Event()
        answering.set()
        answers = list(answers)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                posts.append(Post(self.path, self.headers, body, time.monotonic()))
                answering.wait()
                status, headers = answers.pop(0) if answers else (200, {})
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def bodies(self):
        return [post.body for post in self.posts]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()


class Alertmanager(Server):
    """Passes alerts on to a webhook after a `group_wait` of a second."""

    def __init__(self, folder, webhook):
        route = {"receiver": "a", "group_by": ["..."], "group_wait": "1s", "group_interval": "1s"}
        receiver = {"name": "a", "webhook_configs": [{"url": webhook}]}
        config = folder / "alertmanager.yml"
        config.write_text(json.dumps({"route": route, "receivers": [receiver]}))
        command = [
            program("prometheus-alertmanager", "alertmanager"),
            f"--config.file={config}",
            f"--storage.path={folder / 'alertmanager'}",
            "--cluster.listen-address=",
        ]
        super().__init__(command, folder / "alertmanager.log")
