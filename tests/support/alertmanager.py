"""A real Alertmanager on loopback, and a server that records what is posted to it."""

import json
import subprocess
import threading
import time
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

from tests.support.needs import eventually, free_port, program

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


class Alertmanager:
    """Passes alerts on to a webhook after a `group_wait` of a second. Use it in `with`."""

    def __init__(self, folder, webhook):
        self._address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._address}"
        self._folder = folder
        self._webhook = webhook

    def __enter__(self):
        route = {"receiver": "a", "group_by": ["..."], "group_wait": "1s", "group_interval": "1s"}
        receiver = {"name": "a", "webhook_configs": [{"url": self._webhook}]}
        config = self._folder / "alertmanager.yml"
        config.write_text(json.dumps({"route": route, "receivers": [receiver]}))
        command = [
            program("prometheus-alertmanager", "alertmanager"),
            f"--config.file={config}",
            f"--storage.path={self._folder / 'alertmanager'}",
            f"--web.listen-address={self._address}",
            "--cluster.listen-address=",
        ]
        self._log = self._folder / "alertmanager.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            eventually(self._is_ready, timeout=60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        assert self._process.poll() is None, self._log.read_text()
        try:
            return urllib3.request("GET", f"{self.url}/-/ready", retries=False).status == 200
        except urllib3.exceptions.HTTPError:
            return False
