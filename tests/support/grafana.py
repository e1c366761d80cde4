"""The committed dashboards, and a mock of the routes of Grafana that install them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.needs import ROOT

FILES = sorted(ROOT.glob("dashboards/*.json"))


def boards():
    return {path.stem.removeprefix("rlvitals-"): json.loads(path.read_bytes()) for path in FILES}


class Grafana:
    """Keeps folders and dashboards, or gives `answer`, a status and a body. Use it in `with`."""

    def __init__(self, authorization="Bearer hush", prefix="", answer=None):
        self.folders, self.dashboards = {}, {}
        mock = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                given = self.headers["Authorization"]
                if given != authorization:
                    status, body = 401, {"message": f"Invalid: {given}"}
                else:
                    path = self.path.removeprefix(f"{prefix}/api")
                    status, body = answer or mock._route(
                        self.command, path, json.loads(sent or "0")
                    )
                self.send_response(status)
                self.send_header("Location", "/login")
                self.end_headers()
                self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}{prefix}"

    def _route(self, method, path, body):
        if method == "GET" and (folder := self.folders.get(path.removeprefix("/folders/"))):
            return 200, folder
        if (method, path) == ("POST", "/folders"):
            if body["uid"] in self.folders:
                return 412, {"message": "It exists."}
            return 200, self.folders.setdefault(body["uid"], body)
        if (method, path) == ("POST", "/dashboards/db") and body["folderUid"] in self.folders:
            uid = body["dashboard"]["uid"]
            if uid in self.dashboards and not body.get("overwrite"):
                return 409, {"message": "It exists."}
            self.dashboards[uid] = body["dashboard"]
            return 200, {"uid": uid, "status": "success"}
        return 404, {"message": "Not found"}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
